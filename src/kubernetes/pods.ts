// Reads this node's pods, with no more than the Node authorizer grants a kubelet.
import { hostname } from "node:os";
import type { V1Pod } from "@kubernetes/client-node";
import type { FsGroupPolicy, KubernetesConfig } from "../config/csi.ts";
import { quote } from "../util/escape.ts";

type Library = typeof import("@kubernetes/client-node");

export class PodUnreadable extends Error {
  override readonly name = "PodUnreadable";
}

export interface PodReference {
  uid?: string;
  /** With the namespace, a hint that saves listing the node's pods. The UID decides. */
  name?: string;
  namespace?: string;
}

export interface PodReader {
  /** Throws `PodUnreadable`, whose message holds no credential. */
  read(reference: PodReference, signal: AbortSignal): Promise<V1Pod>;
  fsGroupPolicyOf(driver: string, signal: AbortSignal): Promise<FsGroupPolicy>;
  probe(signal: AbortSignal): Promise<void>;
}

const refuse = () => Promise.reject(new PodUnreadable("the configuration has no kubernetes section"));
export const noPodReader: PodReader = { read: refuse, fsGroupPolicyOf: refuse, probe: refuse };

/** A static pod's volumes lie under the UID that its mirror pod holds in an annotation. */
const hasUid = ({ metadata }: V1Pod, uid: string): boolean =>
  (metadata?.annotations?.["kubernetes.io/config.mirror"] ?? metadata?.uid) === uid;

export function createPodReader(config: KubernetesConfig): PodReader {
  const load = () => import("@kubernetes/client-node");
  const file = config.kubeconfig ?? "/var/lib/kubelet/kubeconfig";
  const nodeName = config.nodeName ?? hostname().toLowerCase();

  async function find(uid: string, { name, namespace }: PodReference, signal: AbortSignal) {
    const library = await load();
    const api = new library.CoreV1Api(openApi(library, file, signal));
    if (name && namespace) {
      const named = await api.readNamespacedPod({ name, namespace }).catch(() => undefined);
      if (named && hasUid(named, uid)) return named;
    }
    // Version 0 is served from the API server's cache, which may not have a new pod yet.
    for (const resourceVersion of ["0", undefined]) {
      const fieldSelector = `spec.nodeName=${nodeName}`;
      const { items } = await api.listPodForAllNamespaces({ fieldSelector, resourceVersion });
      const listed = items.find((pod) => hasUid(pod, uid));
      if (listed) return listed;
    }
    throw new PodUnreadable(
      `node ${quote(nodeName)} has no pod ${quote(uid)}; is kubernetes.nodeName right?`,
    );
  }

  return {
    async fsGroupPolicyOf(name, signal) {
      const library = await load();
      try {
        const { spec } = await new library.StorageV1Api(openApi(library, file, signal)).readCSIDriver({
          name,
        });
        return (spec.fsGroupPolicy ?? "ReadWriteOnceWithFSType") as FsGroupPolicy;
      } catch (error) {
        if (error instanceof library.ApiException && error.code === 404) return "ReadWriteOnceWithFSType";
        throw new PodUnreadable(`the request to the API server failed (${codeOf(error)})`);
      }
    },
    async probe(signal) {
      const library = await load();
      await new library.CoreV1Api(openApi(library, file, signal))
        .listPodForAllNamespaces({ fieldSelector: `spec.nodeName=${nodeName}`, limit: 1 })
        .catch((error) => {
          throw new PodUnreadable(`the request to the API server failed (${codeOf(error)})`);
        });
    },
    async read(reference, signal) {
      const library = await load();
      if (!reference.uid) throw new PodUnreadable("the target path holds no pod UID");
      try {
        return await find(reference.uid, reference, signal);
      } catch (error) {
        if (error instanceof PodUnreadable) throw error;
        if (signal.aborted) throw new PodUnreadable("the API server did not answer in time");
        if (error instanceof library.ApiException) {
          throw new PodUnreadable(`the API server answered ${error.code} for node ${quote(nodeName)}`);
        }
        throw new PodUnreadable(`the request to the API server failed (${codeOf(error)})`);
      }
    },
  };
}

/** The file is read for each look-up: it appears only once the node has joined, and its certificate rotates. */
function openApi(library: Library, path: string, signal: AbortSignal) {
  const kubeconfig = new library.KubeConfig();
  try {
    kubeconfig.loadFromFile(path);
  } catch (error) {
    throw new PodUnreadable(`the kubeconfig ${quote(path)} cannot be used (${codeOf(error)})`);
  }
  const server = kubeconfig.getCurrentCluster()?.server;
  if (!server) throw new PodUnreadable(`the kubeconfig ${quote(path)} has no current cluster`);
  return library.createConfiguration({
    baseServer: new library.ServerConfiguration(server, {}),
    authMethods: { default: kubeconfig },
    promiseMiddleware: [
      {
        pre: async (request) => {
          request.setSignal(signal);
          return request;
        },
        post: async (response) => response,
      },
    ],
  });
}

/** Never the message: a parser's quotes the kubeconfig, and a credential plugin's holds its output. */
function codeOf(error: unknown): string {
  const { code, name } = (error ?? {}) as { code?: unknown; name?: unknown };
  return String([code, name].find((word) => typeof word === "string" && /^\w+$/.test(word)) ?? "unknown");
}
