// Reads this node's pods, with no more than the Node authorizer grants a kubelet.
import type { V1Pod, V1PodList } from "@kubernetes/client-node";
import { quote } from "../util/escape.ts";
import { type ApiClient, apiPath, requestLimitMs } from "./client.ts";
import type { NodeName } from "./node-name.ts";
import { type Pod, summarize } from "./pod-spec.ts";
import { SharedCall } from "./shared-call.ts";
import { PodUnreadable } from "./unreadable.ts";

export { PodUnreadable };

const maxPodsKept = 2048;

export interface PodReference {
  uid?: string;
  /** With the namespace, a hint that saves listing the node's pods. The UID decides. */
  name?: string;
  namespace?: string;
}

/** What is kept of a pod cannot change while it has its UID, so each is read once. */
export class PodReader {
  readonly #client: ApiClient;
  readonly #nodeName: NodeName;
  readonly #byUid = new Map<string, Pod>();
  /** Version 0 is served from the API server's cache, which may not have a new pod yet. */
  readonly #cachedList = new SharedCall((signal) => this.#list("&resourceVersion=0", signal), requestLimitMs);
  readonly #currentList = new SharedCall((signal) => this.#list("", signal), requestLimitMs);
  readonly #shortList = new SharedCall((signal) => this.#list("&limit=1", signal), requestLimitMs);

  constructor(client: ApiClient, nodeName: NodeName) {
    this.#client = client;
    this.#nodeName = nodeName;
  }

  async read({ uid, name, namespace }: PodReference, signal: AbortSignal): Promise<Pod> {
    if (!uid) throw new PodUnreadable("the target path holds no pod UID");
    const missing = (): boolean => !this.#byUid.has(uid);
    if (missing() && name && namespace) await this.#get(namespace, name, signal);
    if (missing()) await this.#cachedList.join(signal);
    // A list that is under way may be older than the pod.
    if (missing() && this.#currentList.running) await this.#currentList.join(signal);
    if (missing()) await this.#currentList.join(signal);
    const pod = this.#byUid.get(uid);
    if (pod) return pod;
    const node = quote(await this.#nodeName(signal));
    throw new PodUnreadable(`node ${node} has no pod ${quote(uid)}; is kubernetes.nodeName right?`);
  }

  /** With those read earlier, which may have gone since. */
  async all(signal: AbortSignal): Promise<Pod[]> {
    await this.#cachedList.join(signal);
    return [...this.#byUid.values()];
  }

  probe(signal: AbortSignal): Promise<void> {
    return this.#shortList.join(signal);
  }

  async #get(namespace: string, name: string, signal: AbortSignal): Promise<void> {
    const request = {
      path: apiPath`/api/v1/namespaces/${namespace}/pods/${name}`,
      what: `pod ${quote(name)}`,
    };
    try {
      this.#keep(await this.#client.request<V1Pod>(request, signal));
    } catch (error) {
      // A wrong hint is made up for by the list. A server that did not answer would not answer that either.
      if (error instanceof PodUnreadable && error.status === undefined) throw error;
    }
  }

  async #list(query: string, signal: AbortSignal): Promise<void> {
    const node = await this.#nodeName(signal);
    const path = apiPath`/api/v1/pods?fieldSelector=${`spec.nodeName=${node}`}` + query;
    const what = `the pods of node ${quote(node)}`;
    const list = await this.#client.request<V1PodList | null>({ path, what }, signal);
    // Pods that have ended go first, so that they are the ones to be dropped.
    const hasEnded = ({ status }: V1Pod) =>
      Number(status?.phase === "Succeeded" || status?.phase === "Failed");
    for (const pod of (list?.items ?? []).sort((a, b) => hasEnded(b) - hasEnded(a))) this.#keep(pod);
  }

  #keep(object: V1Pod): void {
    const pod = summarize(object);
    this.#byUid.delete(pod.uid);
    this.#byUid.set(pod.uid, pod);
    const [oldest = ""] = this.#byUid.keys();
    if (this.#byUid.size > maxPodsKept) this.#byUid.delete(oldest);
  }
}
