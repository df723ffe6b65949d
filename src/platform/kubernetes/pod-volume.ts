import type { V1Volume } from "@kubernetes/client-node";
import type { Claim, Cluster } from "./cluster.ts";
import { claimNameOf, claimsOf, type Pod, volumesThatMayBe } from "./pod-spec.ts";
import type { PodReference } from "./pods.ts";
import { isDenied } from "./unreadable.ts";

/** One pod's use of one volume. Each object is read when it is first asked for, and only once. */
export class PodVolume {
  readonly #cluster: Pick<Cluster, "pods" | "claim">;
  readonly #reference: PodReference;
  readonly #directory: string;
  readonly #signal: AbortSignal;
  #pod?: Promise<Pod>;
  #claim?: Promise<Claim | undefined>;

  /** `directory` is the volume's name in the pod's directory: that of an inline volume, or of a PersistentVolume. */
  constructor(
    cluster: Pick<Cluster, "pods" | "claim">,
    reference: PodReference,
    directory: string,
    signal: AbortSignal,
  ) {
    this.#cluster = cluster;
    this.#reference = reference;
    this.#directory = directory;
    this.#signal = signal;
  }

  pod(): Promise<Pod> {
    this.#pod ??= this.#cluster.pods.read(this.#reference, this.#signal);
    return this.#pod;
  }

  /** Undefined for an inline volume. */
  claim(): Promise<Claim | undefined> {
    this.#claim ??= this.#findClaim();
    return this.#claim;
  }

  /** The entries of the pod's `volumes` that are this volume. Where claims may not be read, all that may be. */
  async entries(): Promise<V1Volume[]> {
    const pod = await this.pod();
    const candidates = volumesThatMayBe(pod, this.#directory);
    if (candidates.length < 2) return candidates;
    try {
      const claim = await this.claim();
      const matches = candidates.filter((entry) => claimNameOf(pod, entry) === claim?.name);
      return matches.length > 0 ? matches : candidates;
    } catch (error) {
      if (isDenied(error)) return candidates;
      throw error;
    }
  }

  /** By way of the pod: to the Node authorizer, a PersistentVolume that does not exist is a forbidden one. */
  async #findClaim(): Promise<Claim | undefined> {
    const pod = await this.pod();
    const names = new Set(claimsOf([pod]).map(({ name }) => name));
    const reads = [...names].map((name) => this.#cluster.claim(pod.namespace, name, this.#signal));
    const results = await Promise.allSettled(reads);
    for (const result of results) {
      if (result.status === "fulfilled" && result.value.volumeName === this.#directory) return result.value;
    }
    // One that could not be read may be it.
    await Promise.all(reads);
    return undefined;
  }
}
