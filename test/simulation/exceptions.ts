// Every difference from the twin that the oracle accepts. Each is one that kubelet has too, or that no design avoids.
// This file holds their reasons, and decides those that concern a pod. waivers.ts decides those that concern an entry.

import type { Entry } from "./edges/disk.ts";
import { groupOf, type Pod, type Start } from "./pod.ts";
import type { Scene } from "./scene.ts";
import type { Twin } from "./twin.ts";

export type Exception =
  // With any settings.
  /** kubelet's own walks for two pods can overlap too, and then leave the tree mixed. */
  | "two walks at once"
  /** kubelet and the runtime go by the root, and so skip after their own interrupted walks too. */
  | "an interrupted walk passes for done"
  /** kubelet only logs an entry that it cannot change. Giving it its due at the next start is a promised addition. */
  | "a leftover is mended later"
  /** Only times tell an interrupted walk's entries from a pod's later work, and a clock that was set back hides that. */
  | "the clock was set back"
  /** A pod that came and went while the daemon was away leaves no trace of its user, and a ctime names nobody. */
  | "the daemon never saw the pod"
  // With fast starts.
  /** The setting asks for this: what lacked its bits or group before the start lacks them until the sweep comes. */
  | "ahead of the sweep"
  /** The pod may have seen that such an entry is private, and have come to rely on that. */
  | "a sweep leaves private entries private"
  /** A ctime does not say what has changed. A relabel moves it too, and a private entry must not be widened on a guess. */
  | "a sweep spares what has changed"
  /** What it has inherited looks like the pod's own choice. */
  | "made in a directory that the sweep had not reached"
  /** A sweep cannot tell root's new entry from an old one that was only renamed or relabelled, and owes those. */
  | "root wrote behind a sweep"
  // With a mapping or a context.
  /** A running container's mount cannot be replaced, so it cannot follow a later change of the volume's group. */
  | "a running pod keeps its view"
  /**
   * A walk must stand in for such a mapping. It needs the daemon, and a mapped pod beside it would see the owners
   * swapped twice. It also changes owners one way only, since an interrupted swap could not be taken up again.
   */
  | "owners are swapped only by a mapping"
  /** A view is a property of the mount, so a pod that kubelet starts alone gets whichever one is there. */
  | "a view outlives the daemon"
  /** kubelet alone goes by the group on disk, so it walks or skips for another group than the last pod saw. */
  | "a mapping needs the daemon"
  /** The runtime maps its mount itself, or the kernel refuses, and no walk can go through a read-only mount. */
  | "a read-only pod cannot have the mapping"
  /** Only the pod's spec tells of `hostUsers: false`, and waiting for it would hold every such pod in an outage. */
  | "a pod that sets no group does not wait for the API server"
  /** A pod that sets no group is then left alone, as the config asks, and sees the group on disk. */
  | "idmap has been turned off"
  /** A mount does not say who gave it its context, and one from the driver must never be changed. */
  | "a full state directory forgets whose the context is"
  /** The mounts do not show which of several pods came last, and so whose group the volume has. */
  | "a full state directory forgets the last pod"
  /** When the view goes, a walk must put on disk what it showed. */
  | "an immutable entry cannot get what a view showed";

/** What has been seen of a pod between its arrival and its start. */
interface Wait {
  /** No other pod has been on the node meanwhile, nor a walk for one. */
  isAlone: boolean;
  /** Those that have. */
  company: Pod[];
  /** A fault of the API server, the state directory or the disk was in force. */
  isTroubled: boolean;
  wasWatchStale?: boolean;
  /** When kubelet first asked for its volume, by `Clock.elapsed`. */
  askedAt?: number;
  /** Where kubelet's publishes for it have gone. */
  routes: Set<object>;
  endedAt?: number;
  by?: Start["by"];
}

export class PodExceptions {
  /** A mount of the volume has had an ID mapping. */
  wasMapped = false;
  wasOwnerMapped = false;
  /** Who has made each entry since then. A mount that swaps that user otherwise shows another owner. */
  readonly makers = new Map<Entry, Pod>();
  wasStateFull = false;
  readonly #scene: Scene;
  readonly #twin: Twin;
  readonly #waits = new Map<Pod, Wait>();
  readonly #unjudged = new Map<Pod, Exception>();
  /** Those that the twin has, at some time, denied the volume's group. */
  readonly #lockedOut = new Set<Pod>();

  constructor(scene: Scene, twin: Twin) {
    this.#scene = scene;
    this.#twin = twin;
  }

  waitOf(pod: Pod): Wait {
    return this.#waits.get(pod);
  }

  arrived(pod: Pod): void {
    const { pods, kernel } = this.#scene;
    const company = pods.filter((other) => other !== pod);
    for (const wait of this.#waits.values()) wait.isAlone = false;
    for (const other of company) if (other.phase === "waiting") this.#waits.get(other).company.push(pod);
    this.#waits.set(pod, {
      isAlone: company.length + kernel.walks.size === 0,
      company,
      routes: new Set(),
      isTroubled: false,
    });
  }

  /** Call it after each step, and with `true` for a fault that leaves no trace. */
  look(isTroubled = false): void {
    const { kernel, pods, isApiServerWell } = this.#scene;
    const hasFault =
      isTroubled ||
      !isApiServerWell ||
      kernel.isStateFull ||
      kernel.volume.entries.some(({ isImmutable }) => isImmutable);
    this.wasStateFull ||= kernel.isStateFull;
    for (const pod of pods) {
      const group = pod.kind.fsGroup ?? pod.kind.otherGroup;
      this.#waits.get(pod).isTroubled ||= hasFault;
      this.#waits.get(pod).wasWatchStale ||= this.#scene.isWatchStale;
      const hasMount = pod.phase === "running" || (!pod.kind.fsGroup && this.#waits.get(pod).askedAt);
      if (hasMount && this.#twin.possible.some(({ tree }) => tree[0].gid !== group)) this.#lockedOut.add(pod);
    }
  }

  started(pod: Pod): void {
    const { readOnly, inUserNamespace } = pod.kind;
    const cannotMap = inUserNamespace || this.#scene.kernel.refusesMappings;
    const isUnread = this.#waits.get(pod).isTroubled && groupOf(pod.kind) === undefined;
    if (inUserNamespace && pod.mount.mapping && isUnread)
      this.#unjudged.set(pod, "a pod that sets no group does not wait for the API server");
    const { setting, pods, kernel } = this.#scene;
    if (this.wasStateFull && kernel.context && kernel.context !== pod.label)
      this.#unjudged.set(pod, "a full state directory forgets whose the context is");
    const isLastOfMapping =
      setting.passthrough ||
      (!setting.idmap && !pods.some(({ mount, phase }) => phase === "running" && mount.mapping));
    if (this.wasMapped && isLastOfMapping && groupOf(pod.kind) === undefined)
      this.#unjudged.set(pod, "idmap has been turned off");
    if (this.wasMapped && readOnly && cannotMap)
      this.#unjudged.set(pod, "a read-only pod cannot have the mapping");
  }

  servedByKubelet(pod: Pod, { hasWalked }: Start): void {
    const { kernel, pods } = this.#scene;
    const groupFor = ({ mount }: Pod): number => kernel.seen(mount, kernel.volume.root).gid;
    if ((pod.mount.mapping && pod.kind.inUserNamespace) || (kernel.context && kernel.context !== pod.label))
      this.#unjudged.set(pod, "a view outlives the daemon");
    if (!this.wasMapped) return;
    const isMisled = (each: Pod): boolean =>
      (hasWalked && groupFor(each) !== groupFor(pod)) ||
      (groupOf(each.kind) === groupOf(pod.kind) &&
        this.#twin.possible.some(({ tree }) => tree[0].gid !== groupFor(each)));
    for (const each of pods)
      if (each.mount && isMisled(each)) this.#unjudged.set(each, "a mapping needs the daemon");
  }

  /** Whether the API server showed the pod as running when the daemon was attached. */
  hasSeen(pod: Pod): boolean {
    const { attachedAt } = this.#scene;
    const { isTroubled, wasWatchStale } = this.#waits.get(pod);
    return !isTroubled && !wasWatchStale && attachedAt > pod.startedAt + 20;
  }

  /** kubelet started it by itself just as the daemon was changing a mount. It keeps its own mount. */
  hasSlippedIn(pod: Pod): boolean {
    const { by, endedAt } = this.#waits.get(pod);
    return by === "kubelet" && this.#scene.kernel.clock.elapsed - endedAt < 500;
  }

  /** Why nothing is promised to the pod, if so. */
  whyUnjudged(pod: Pod): Exception | undefined {
    return this.#unjudged.get(pod);
  }

  /** Whether "a running pod keeps its view" holds, so that the pod is promised nothing through a group. */
  keepsOldView(pod: Pod): boolean {
    if (!this.wasMapped || !this.#lockedOut.has(pod)) return false;
    const { kernel } = this.#scene;
    const { gid } = kernel.seen(pod.mount, kernel.volume.root);
    const own = pod.kind.fsGroup ?? pod.kind.otherGroup;
    return this.#twin.possible.some(({ tree }) => tree[0].gid !== gid || tree[0].gid !== own);
  }

  mayLackOwnerView(pod: Pod, entry: Entry): boolean {
    const maker = this.makers.get(entry);
    const swapsMaker = ({ mount }: Pod): boolean => mount.mapping?.owner?.onDisk === maker.kind.user;
    const shownTo = (each: Pod) => swapsMaker(each) && each.mount.mapping.owner.shown;
    if (maker && shownTo(maker) !== shownTo(pod)) return true;
    const { by, company } = this.#waits.get(pod);
    const hadCompany = company.some(({ mount }) => mount?.mapping?.owner);
    return this.wasOwnerMapped && !pod.mount.mapping?.owner && (by === "kubelet" || hadCompany);
  }

  /** A superblock has one context, and a mount one mapping. kubelet makes a pod wait for another's context too. */
  mayWaitFor(pod: Pod, other: Pod): boolean {
    const { context, refusesMappings } = this.#scene.kernel;
    if (context && context !== pod.label) return true;
    return other.mount.mapping !== undefined && (pod.kind.inUserNamespace || refusesMappings);
  }

  /** The runtime then relabels as it does without volready. Only the time is lost. */
  mayLeaveLabelToRuntime(pod: Pod): boolean {
    const { isTroubled, company } = this.#waits.get(pod);
    return isTroubled || company.some((other) => other.label !== pod.label);
  }

  /** Without volready a hostPath pod would start as it is, so no fault may hold it. */
  mayStartUnprepared(pod: Pod): boolean {
    return this.#scene.setting.source === "nri" && this.#waits.get(pod).isTroubled;
  }

  /** A tree cannot be tagged behind a pod, whose renames would fail meanwhile. kubelet sets no limit at all. */
  mayLackLimit(pod: Pod): boolean {
    const { isAlone, isTroubled } = this.#waits.get(pod);
    return !isAlone || isTroubled;
  }

  /** Tags are written one by one, and cannot be taken off past a fault. Nothing holds a pod while the daemon is dead. */
  mayBeHalfTagged(pod: Pod): boolean {
    const { by, isTroubled } = this.#waits.get(pod);
    return by !== "volready" || isTroubled;
  }
}
