// All that volready reads from the API server, and writes to it.
import type {
  V1CSIDriver,
  V1PersistentVolume,
  V1PersistentVolumeClaim,
  V1PersistentVolumeSpec,
  V1StorageClass,
} from "@kubernetes/client-node";
import type { Logger } from "pino";
import * as z from "zod/mini";
import {
  type CsiSettings,
  type FsGroupPolicy,
  fsGroupPolicySchema,
  kubernetesOf,
  withDefaultKubeconfig,
} from "../config/csi.ts";
import { quote } from "../util/escape.ts";
import { readAccess, type Surroundings } from "./access.ts";
import { ApiClient, apiPath } from "./client.ts";
import { EventPoster, type PodIdentity } from "./events.ts";
import { findNodeName } from "./node-name.ts";
import { PodCache } from "./pods.ts";
import { removeTaint } from "./taints.ts";
import { PodUnreadable } from "./unreadable.ts";

export type { PodIdentity };

export interface Claim {
  name: string;
  volumeName?: string;
  storageClass?: string;
  /** The size that it asks for, as a quantity. */
  request?: string;
  annotations: Map<string, string>;
}

/** Each read throws `PodUnreadable`. */
export type Cluster = ReturnType<typeof connectCluster>;

/** Reads nothing yet: a node that has still to join has no credentials. */
export function connectCluster(
  config: CsiSettings & { kubeletDir: string },
  log: Pick<Logger, "warn">,
  surroundings: Surroundings = { env: process.env, root: "" },
) {
  const kubernetes = kubernetesOf(config);
  const { kubeletDir } = config;
  const client = new ApiClient(async () => {
    if (!kubernetes) throw new PodUnreadable("the configuration has no kubernetes section");
    return readAccess(
      { ...withDefaultKubeconfig(kubernetes, kubeletDir, surroundings.env), kubeletDir },
      surroundings,
    );
  }, surroundings.env);
  const nodeName = findNodeName(
    kubernetes?.nodeName ?? (surroundings.env.NODE_NAME?.trim() || undefined),
    client,
  );
  const pods = new PodCache(client, nodeName, log);
  const podEvents: Pick<EventPoster, "post"> = kubernetes
    ? new EventPoster(client, nodeName, log)
    : { post() {} };

  /** Never cached, since a volume may be expanded. */
  async function persistentVolume(name: string, signal: AbortSignal): Promise<V1PersistentVolumeSpec> {
    const request = {
      path: apiPath`/api/v1/persistentvolumes/${name}`,
      what: `PersistentVolume ${quote(name)}`,
    };
    return (await client.request<V1PersistentVolume>(request, signal)).spec ?? {};
  }

  return {
    /** False without a `kubernetes` section: then every read fails, and events go nowhere. */
    configured: kubernetes !== undefined,
    pods,
    nodeName,
    podEvents,

    async claim(namespace: string, name: string, signal: AbortSignal): Promise<Claim> {
      const path = apiPath`/api/v1/namespaces/${namespace}/persistentvolumeclaims/${name}`;
      const request = { path, what: `claim ${quote(name)}` };
      const { metadata, spec } = await client.request<V1PersistentVolumeClaim>(request, signal);
      const annotations = new Map(Object.entries(metadata?.annotations ?? {}));
      const storageClass =
        annotations.get("volume.beta.kubernetes.io/storage-class") ?? spec?.storageClassName;
      return {
        name,
        volumeName: spec?.volumeName,
        storageClass,
        request: spec?.resources?.requests?.storage,
        annotations,
      };
    },

    persistentVolume,
    accessModesOf: async (name: string, signal: AbortSignal) =>
      (await persistentVolume(name, signal)).accessModes ?? [],

    storageClass(name: string, signal: AbortSignal): Promise<V1StorageClass> {
      const path = apiPath`/apis/storage.k8s.io/v1/storageclasses/${name}`;
      return client.request({ path, what: `StorageClass ${quote(name)}` }, signal);
    },

    /** What kubelet assumes, also for a driver with no CSIDriver object. */
    async fsGroupPolicyOf(name: string, signal: AbortSignal): Promise<FsGroupPolicy> {
      const request = {
        path: apiPath`/apis/storage.k8s.io/v1/csidrivers/${name}`,
        what: `CSIDriver ${quote(name)}`,
      };
      const driver = await client.request<V1CSIDriver>(request, signal).catch((error: PodUnreadable) => {
        if (error.status !== 404) throw error;
      });
      const given = driver?.spec?.fsGroupPolicy || "ReadWriteOnceWithFSType";
      const policy = z.safeParse(fsGroupPolicySchema, given).data;
      if (!policy) throw new PodUnreadable(`${request.what} has the unknown fsGroupPolicy ${quote(given)}`);
      return policy;
    },

    /** From this node. */
    removeTaint: async (key: string, signal: AbortSignal) =>
      removeTaint(client, await nodeName(signal), key, signal),
    /** Shows that this node's pods can be listed. */
    probe: (signal: AbortSignal) => pods.probe(signal),
    close() {
      pods.close();
      client.close();
    },
  };
}
