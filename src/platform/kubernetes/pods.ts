// This node's unfinished pods, read with no more than the Node authorizer grants a kubelet.
//
// A list fills the cache, and a watch from the list's resource version keeps it current. The two never run at
// once, so the cache never goes back in time. The watch only saves requests: a pod that is not in the cache is
// asked for, so pods can still be read where a watch is forbidden, late or silently dead.
import type { V1Pod, V1PodList } from "@kubernetes/client-node";
import type { Logger } from "pino";
import { Condition, repeat } from "../util/async.ts";
import { quote } from "../util/escape.ts";
import { type ApiClient, apiPath, requestLimitMs } from "./client.ts";
import type { NodeName } from "./node-name.ts";
import { hasFinished, type Pod, summarize, uidOf } from "./pod-spec.ts";
import { SharedCall, timeUp, untilAborted } from "./shared-call.ts";
import { AnswerTooLarge, isDenied, NoSuchPod, PodUnreadable } from "./unreadable.ts";

const unfinished = "status.phase!=Succeeded,status.phase!=Failed";
const podsEachPage = 128;
/** kubelet hears of a pod through a watch too, so ours is seldom more than this behind. */
const watchLagMs = 200;
/** A request that takes longer goes on, but counts as a failure until it is answered. */
const slowAnswerMs = 3000;
/** A watch says nothing of a lost permission or a dead connection, so an idle cache probes this often. */
const probeSeconds = 10;
const watchSeconds = 300;
const retryMs = { least: 500, mostAfterList: 5000, mostAfterWatch: 60_000 };

export interface PodReference {
  uid?: string;
  /** With the namespace, a hint that saves listing the node's pods. The UID decides. */
  name?: string;
  namespace?: string;
}

/** The object of an `ERROR` is a Status, and that of a `BOOKMARK` has only a resource version. */
interface WatchEvent {
  type: "ADDED" | "MODIFIED" | "DELETED" | "BOOKMARK" | "ERROR";
  object: V1Pod & { code?: number };
}

/** From one to two times `value`, so that a cluster's nodes do not all ask at once. */
const jittered = (value: number): number => Math.round(value * (1 + Math.random()));

export class PodCache {
  readonly #client: ApiClient;
  readonly #nodeName: NodeName;
  readonly #log: Pick<Logger, "warn">;
  readonly #closing = new AbortController();
  readonly #changed = new Condition();
  /** Ends the pause between two watches, so that a failure is soon followed by a list. */
  readonly #troubled = new Condition();
  readonly #listing = new SharedCall((signal) => this.#list(signal), requestLimitMs);
  readonly #probing = new SharedCall((signal) => this.#probe(signal), requestLimitMs);
  #byUid = new Map<string, Pod>();
  /** Where a watch would go on. Undefined while a list is needed. */
  #version: string | undefined;
  #watching: AbortController | undefined;
  #stopProbing: (() => void) | undefined;
  #pageSize = podsEachPage;
  #hasListed = false;
  #listStartedAt = 0;
  #probeStartedAt = 0;
  /** Whether a list has begun, or the watch has spoken, since the latest probe began. */
  #isProbeOutdone = false;
  #listPatienceMs = slowAnswerMs;
  #usedAt = 0;
  #failure: PodUnreadable | undefined;

  constructor(client: ApiClient, nodeName: NodeName, log: Pick<Logger, "warn">) {
    this.#client = client;
    this.#nodeName = nodeName;
    this.#log = log;
  }

  /** Keeps the cache current from now on, until `close`. A second call does nothing. */
  follow(): void {
    if (this.#stopProbing || this.#closing.signal.aborted) return;
    const probeIfIdle = async (): Promise<void> => {
      const isIdle = performance.now() - this.#usedAt > probeSeconds * 1000;
      if (isIdle && !this.#failure) await this.probe(this.#closing.signal);
    };
    this.#stopProbing = repeat(probeSeconds, probeIfIdle, () => {});
    void this.#listAndWatch();
  }

  close(): void {
    this.#closing.abort();
    this.#stopProbing?.();
    this.#watching?.abort();
  }

  /** Why pods cannot be read, if the latest list or probe has failed or is overdue. */
  get problem(): PodUnreadable | undefined {
    const isSlow = (startedAt: number): boolean => performance.now() - startedAt > slowAnswerMs;
    const isOverdue =
      (this.#listing.running && isSlow(this.#listStartedAt)) ||
      (this.#probing.running && !this.#isProbeOutdone && isSlow(this.#probeStartedAt));
    return this.#failure ?? (isOverdue ? timeUp() : undefined);
  }

  /** What is in the cache now. It asks nothing, and is empty until the first list has ended. */
  cached(): Pod[] {
    return [...this.#byUid.values()];
  }

  async read({ uid, name, namespace }: PodReference, signal: AbortSignal): Promise<Pod> {
    if (!uid) throw new PodUnreadable("the target path holds no pod UID");
    const pod =
      (await this.#fromWatch(uid, signal)) ??
      (name && namespace ? await this.#byName(uid, namespace, name, signal) : undefined) ??
      (await this.find(uid, signal));
    this.#usedAt = performance.now();
    if (pod) return pod;
    const node = quote(await this.#nodeName(signal));
    throw new NoSuchPod(`node ${node} has no pod ${quote(uid)}; is kubernetes.nodeName right?`);
  }

  /** Undefined only if a current list, begun after this call, has no unfinished pod with that UID. */
  async find(uid: string, signal: AbortSignal): Promise<Pod | undefined> {
    if (!this.#byUid.has(uid)) this.#abandonHungList();
    // The first list, and one that is under way, may be older than the pod.
    if (!this.#byUid.has(uid) && (!this.#hasListed || this.#listing.running))
      await this.#listing.join(signal);
    if (!this.#byUid.has(uid)) await this.#listing.join(signal);
    return this.#byUid.get(uid);
  }

  /** Lists the pods, unless a watch keeps the cache current. */
  async all(signal: AbortSignal): Promise<Pod[]> {
    if (!this.#watching) await this.#listing.join(signal);
    return this.cached();
  }

  /** Throws unless pods can be listed. After a failure only a whole list shows that they can. */
  async probe(signal: AbortSignal): Promise<void> {
    // The request outlives an impatient caller, so that a server that is only slow is not asked for a new list.
    await untilAborted((this.#failure ? this.#listing : this.#probing).join(this.#closing.signal), signal);
  }

  /** Its connection may be dead while a new one would work. Patience doubles, in case the server is only slow. */
  #abandonHungList(): void {
    if (!this.#listing.running || performance.now() - this.#listStartedAt < this.#listPatienceMs) return;
    this.#listPatienceMs *= 2;
    this.#listing.abort();
  }

  async #fromWatch(uid: string, signal: AbortSignal): Promise<Pod | undefined> {
    const deadline = performance.now() + watchLagMs;
    while (!this.#byUid.has(uid) && this.#watching && !signal.aborted && performance.now() < deadline) {
      await this.#changed.wait(deadline - performance.now(), signal);
    }
    return this.#byUid.get(uid);
  }

  /** The pod is not kept, since the watch may already have told of its end. A list makes up for any failure. */
  async #byName(uid: string, namespace: string, name: string, signal: AbortSignal): Promise<Pod | undefined> {
    const request = {
      path: apiPath`/api/v1/namespaces/${namespace}/pods/${name}`,
      what: `pod ${quote(name)}`,
    };
    const get = new SharedCall((soon) => this.#client.request<V1Pod>(request, soon), slowAnswerMs);
    const pod = await get.join(signal).catch(() => undefined);
    return pod && uidOf(pod) === uid ? summarize(pod) : undefined;
  }

  async #request(selector: string, query: string, signal: AbortSignal) {
    const node = await this.#nodeName(signal);
    const path = apiPath`/api/v1/pods?fieldSelector=${`spec.nodeName=${node},${selector}`}` + query;
    return { path, what: `the pods of node ${quote(node)}` };
  }

  /** It selects no pod and is served from the API server's cache, so it costs next to nothing. */
  async #probe(signal: AbortSignal): Promise<void> {
    this.#probeStartedAt = performance.now();
    this.#isProbeOutdone = false;
    try {
      const query = "&resourceVersion=0&limit=1";
      await this.#client.request(await this.#request("metadata.name=volready-probe", query, signal), signal);
    } catch (error) {
      // A watch outlives its permission, so a denial counts even then.
      if (this.#isProbeOutdone && !isDenied(error)) throw error;
      this.#version = undefined;
      this.#watching?.abort();
      throw this.#fail(error);
    }
  }

  #fail(error: unknown): PodUnreadable {
    if (!this.#failure) this.#troubled.notify();
    this.#failure =
      error instanceof PodUnreadable ? error : new PodUnreadable("the list of pods is malformed");
    return this.#failure;
  }

  async #list(signal: AbortSignal): Promise<void> {
    this.#listStartedAt = performance.now();
    this.#isProbeOutdone = true;
    this.#version = undefined;
    this.#watching?.abort();
    try {
      const { pods, version } = await this.#readPages(signal);
      this.#byUid = pods;
      this.#version = version;
      this.#hasListed = true;
      this.#listPatienceMs = slowAnswerMs;
      this.#failure = undefined;
    } catch (error) {
      throw this.#fail(error);
    }
  }

  async #readPages(signal: AbortSignal): Promise<{ pods: Map<string, Pod>; version: string }> {
    const pods = new Map<string, Pod>();
    // Version 0 spares etcd, but may be stale, and the server may then ignore the limit.
    let position = this.#hasListed || this.#pageSize < podsEachPage ? "" : "&resourceVersion=0";
    try {
      for (;;) {
        const request = await this.#request(unfinished, `&limit=${this.#pageSize}${position}`, signal);
        const { items, metadata } = await this.#client.request<V1PodList>(request, signal);
        for (const pod of items ?? []) if (!hasFinished(pod)) pods.set(uidOf(pod), summarize(pod));
        const { continue: next, resourceVersion = "" } = (metadata ?? {}) as Record<
          string,
          string | undefined
        >;
        if (!next) return { pods, version: resourceVersion };
        position = apiPath`&continue=${next}`;
      }
    } catch (error) {
      const tokenExpired = pods.size > 0 && error instanceof PodUnreadable && error.status === 410;
      if (error instanceof AnswerTooLarge && this.#pageSize > 1)
        this.#pageSize = Math.ceil(this.#pageSize / 8);
      else if (!tokenExpired) throw error;
      return this.#readPages(signal);
    }
  }

  async #listAndWatch(): Promise<void> {
    const { signal } = this.#closing;
    let denials = 0;
    for (let failures = 0; !signal.aborted; failures++) {
      const startedAt = performance.now();
      try {
        while (this.#version === undefined) await this.#listing.join(signal);
        await this.#watch(this.#version);
        // A watch that the server ends at once counts as a failure, so that it is not repeated without pause.
        if (this.#listStartedAt > startedAt || performance.now() - startedAt > requestLimitMs) failures = 0;
      } catch (error) {
        if (performance.now() - startedAt > retryMs.mostAfterWatch) failures = 0;
        // One dropped connection loses nothing. After any other failure, only a list shows that pods can be read.
        if (failures > 1 || (error instanceof PodUnreadable && error.status)) this.#version = undefined;
        if (!this.#failure && isDenied(error) && ++denials === 2) {
          this.#log.warn(
            "pods may be listed but not watched, so each new pod costs a request; allow watch on pods",
          );
        }
      }
      const mostMs = this.#failure ? retryMs.mostAfterList : retryMs.mostAfterWatch;
      await this.#troubled.wait(jittered(Math.min(retryMs.least * 2 ** failures, mostMs) / 2), signal);
    }
  }

  /** Resolves when the server ends the watch, or when a list takes over. */
  async #watch(version: string): Promise<void> {
    const watching = new AbortController();
    const seconds = jittered(watchSeconds);
    const overdue = setTimeout(() => watching.abort(), seconds * 1000 + requestLimitMs).unref();
    const query = apiPath`&watch=true&allowWatchBookmarks=true&resourceVersion=${version}&timeoutSeconds=${`${seconds}`}`;
    this.#watching = watching;
    try {
      const request = await this.#request(unfinished, query, watching.signal);
      await this.#client.watch<WatchEvent>(request, (event) => this.#apply(event), watching.signal);
    } catch (error) {
      if (!watching.signal.aborted) throw error;
    } finally {
      clearTimeout(overdue);
      this.#watching = undefined;
    }
  }

  #apply({ type, object }: WatchEvent): void {
    if (type === "ERROR") throw new PodUnreadable("the API server ended the watch", object.code ?? 500);
    this.#version = object.metadata?.resourceVersion ?? this.#version;
    this.#isProbeOutdone = true;
    if (type === "BOOKMARK") return;
    const uid = uidOf(object);
    if (type === "DELETED" || hasFinished(object)) {
      this.#byUid.delete(uid);
    } else {
      this.#byUid.set(uid, summarize(object));
      this.#changed.notify();
    }
  }
}
