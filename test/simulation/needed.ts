// `modes: needed` changes an entry only if a pod could not otherwise use it, so kubelet's walk is no yardstick for it.
// These are its own promises, from the manual.
import { type Entry, pathOf } from "./edges/disk.ts";
import type { Seen } from "./edges/kernel.ts";
import type { PodExceptions } from "./exceptions.ts";
import { accessOf, groupOf, type Pod } from "./pod.ts";
import type { Scene } from "./scene.ts";

const isPrivate = ({ mode }: Seen): boolean => (mode & 7) === 0;

/** What a pod needs of an entry that is not its own. Root shares a key as a private file that a group may read. */
const useOf = ({ isDirectory }: Entry, seen: Seen): number =>
  isDirectory ? 7 : seen.uid === 0 && isPrivate(seen) ? 4 : 6;

function canUse({ kind }: Pod, entry: Entry, seen: Seen): boolean {
  return seen.uid === kind.user || (useOf(entry, seen) & ~accessOf(kind, seen)) === 0;
}

export class NeededModes {
  readonly #scene: Scene;
  readonly #exceptions: PodExceptions;
  /** For every pod so far, since the runtime does not wait for its plugin to let go of one. */
  readonly #arrivals = new Map<Pod, { rootGroup: number; entries: Entry[] }>();

  constructor(scene: Scene, exceptions: PodExceptions) {
    this.#scene = scene;
    this.#exceptions = exceptions;
  }

  arrived(pod: Pod): void {
    const { root, entries } = this.#scene.kernel.volume;
    this.#arrivals.set(pod, { rootGroup: root.gid, entries: [...entries] });
  }

  /** A pod that has the volume to itself can use the root, and after a walk every entry. */
  whyUnusable(pod: Pod): string | undefined {
    const { kernel } = this.#scene;
    const { kind } = pod;
    const { isAlone, isTroubled } = this.#exceptions.waitOf(pod);
    if (groupOf(kind) === undefined || !kind.namesUser || !isAlone || isTroubled) return undefined;
    const { rootGroup, entries } = this.#arrivals.get(pod);
    const wasServed = [...this.#arrivals.keys()].some(
      (other) => other !== pod && groupOf(other.kind) === kind.fsGroup,
    );
    // A root that is the pod's own keeps its group, and the next start of that group skips all the same.
    const matches = rootGroup === kind.fsGroup || (wasServed && kernel.volume.root.uid === kind.user);
    const due = kind.policy === "Always" || !matches ? entries : [kernel.volume.root];
    const entry = due.find((each) => !canUse(pod, each, kernel.seen(pod.mount, each)));
    return entry && `for ${pod.name}, ${pathOf(entry)} is unusable`;
  }

  /** The daemon has just changed an entry. No running pod may lose by that, and some pod must need it. */
  whyHarmful(entry: Entry, before: Entry): string | undefined {
    const { kernel, pods, setting } = this.#scene;
    if (entry.uid !== before.uid || (entry.gid === before.gid && entry.mode === before.mode))
      return undefined;
    const loser = pods.find((pod) => {
      const { by, isTroubled } = this.#exceptions.waitOf(pod);
      const isKnown = pod.kind.namesUser && !isTroubled && (by === "volready" || setting.source === "nri");
      if (pod.phase !== "running" || !isKnown) return false;
      const [had, has] = [before, entry].map((state) => accessOf(pod.kind, kernel.seen(pod.mount, state)));
      return (had & ~has & (pod.kind.readOnly ? 5 : 7)) !== 0;
    });
    if (loser) return `${loser.name} loses access to ${pathOf(entry)}`;

    const needsIt = (pod: Pod): boolean => {
      const seen = kernel.seen(pod.mount ?? {}, before);
      // The daemon may not know the user's own group.
      const lacks = !canUse(pod, entry, { ...seen, gid: seen.gid === pod.kind.user ? -1 : seen.gid });
      return groupOf(pod.kind) !== undefined && lacks;
    };
    // A root that is open to all still gets the group, for new files to inherit.
    return !entry.parent || [...this.#arrivals.keys()].some(needsIt)
      ? undefined
      : `${pathOf(entry)} is changed, although no pod needs that`;
  }
}
