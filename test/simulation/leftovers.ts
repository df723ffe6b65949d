// volready promises more than kubelet does for an entry that a walk could not change: it gets its due at the next
// start. The twin is held to that for the volume's first walk, which surely meets every entry while its pod waits.
import type { Entry } from "./edges/disk.ts";
import { groupOf, type Pod } from "./pod.ts";
import type { Scene } from "./scene.ts";
import { sparing, type Twin, walkFor } from "./twin.ts";

export class Leftovers {
  readonly #scene: Scene;
  readonly #twin: Twin;
  /** Until the first start: the entries that were immutable before any pod came. */
  #immutable: Set<Entry> | undefined = new Set();
  #left: { group: number; entries: Entry[] } | undefined;

  constructor(scene: Scene, twin: Twin) {
    this.#scene = scene;
    this.#twin = twin;
  }

  flagged(entry: Entry): void {
    if (entry.isImmutable && this.#scene.pods.length === 0) this.#immutable?.add(entry);
    else this.#immutable?.delete(entry);
  }

  /** A leftover that has changed or moved is the pod's own work. */
  forget(): void {
    this.#left = undefined;
  }

  /** `isServed` says that volready served the pod, with no other pod on the node. */
  started({ kind }: Pod, isServed: boolean): void {
    const { setting } = this.#scene;
    const group = groupOf(kind);
    if (group === undefined) return;
    const due = isServed && this.#left?.group === group ? this.#left.entries : [];
    const walk = walkFor({ ...kind, policy: "Always" }, setting);
    if (due.length > 0) this.#twin.apply(sparing(walk, (_, id) => !due.some((entry) => entry.id === id)));
    const isFirstWalk = isServed && this.#immutable && group !== 0 && !this.#scene.kernel.isStateFull;
    this.#left = isFirstWalk ? { group, entries: [...this.#immutable] } : undefined;
    this.#immutable = undefined;
  }
}
