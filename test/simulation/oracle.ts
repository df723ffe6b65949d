// What kubelet alone would have made of the volume, written from pkg/volume/volume_linux.go. It shares no code with
// volready, and is told only what a bystander sees.
//
// kubelet walks at some moment between a pod's arrival and its start. So each entry has a floor, which it surely
// has, and a ceiling, which it may have. Every difference that volready is allowed is in this file, under a
// comment that begins with "Allowed".
import type { PodKind, Setting } from "./history.ts";

export interface Seen {
  id: number;
  isDirectory: boolean;
  uid: number;
  gid: number;
  mode: number;
}

interface Model {
  isDirectory: boolean;
  uid: number;
  /** Absent where nothing is promised. */
  floor?: { gid: number; mode: number };
  ceiling: number;
  /** A pod gave it this group, and no walk can have changed that since. */
  ownGroup?: number;
  /** It changed while a pod waited, so that pod's walk may have come before. */
  isNew?: boolean;
  /** Its ctime moved while a walk was owed behind pods. */
  isTouched?: boolean;
  isFrozen?: boolean;
  wasFrozen?: boolean;
  /** A walk could not change it, and left it with this mode. */
  leftAs?: number;
  isLeftoverDue?: boolean;
}

/** How a pod came to start. */
export interface Start {
  by: "volready" | "kubelet";
  /** volready said that a sweep goes on, or kubelet took over from a start that might have had one. */
  isEarly?: boolean;
  /** Allowed: a sweep that was owed, as one is from the moment of a new mapping, spares the same if the pod waits for it. */
  endsSweep?: boolean;
  /** kubelet did walk the real tree. */
  hasWalked?: boolean;
  /** A listing has failed for good since the pod arrived. */
  missedEntries?: boolean;
  /** Neither the root nor the state directory could hold a mark. */
  isUnmarked?: boolean;
  /** Fast starts are on or a listing has failed for good, so an earlier walk may have spared entries. */
  mayFollowSweep?: boolean;
  /** A walk took the place of a mapping, and did not succeed. */
  failedToUnmap?: boolean;
}

const bitsOf = ({ isDirectory }: { isDirectory: boolean }): number => (isDirectory ? 0o2770 : 0o660);
const groupOf = ({ fsGroup, readOnly }: PodKind): number | undefined => (readOnly ? undefined : fsGroup);
const octal = (mode: number): string => mode.toString(8);

/** The differences that depend on more than the oracle is told. `mark` is the text on the volume's root. */
export const allowed = {
  /** Allowed: a pod with hostUsers: false cannot use a mapping, and with no fsGroup it is not walked for either. */
  toLackMapping: (pod: PodKind): boolean => pod.inUserNamespace && groupOf(pod) === undefined,
  /** Allowed: a pod that sets no group is not held for the walk that takes a mapping's place. */
  toStartUnmapped: (pod: PodKind, wasEverMapped: boolean, mark = ""): boolean =>
    wasEverMapped && groupOf(pod) === undefined && mark.includes("unsettled"),
  /** Allowed: with fast starts, a root that volready has made right ahead of its sweep is trusted by kubelet too. */
  toTrustRoot: ({ idmap, headStart }: Setting, mark = ""): boolean =>
    (idmap || headStart) && allowed.toStillOwe(mark),
  /** Allowed: kubelet leaves no trace of a walk for the root's own group, so volready's is still owed after one. */
  toStillOwe: (mark = ""): boolean => /ownership(=sweep|[,@;]|$)/.test(mark),
  /** Allowed: without its record of a stage, volready must take a context for the driver's. */
  toKeepContext: (mayLackRecord: boolean): boolean => mayLackRecord,
  /** Allowed: nor can it tell what the stage's mapping is, so that mapping counts as lost. */
  toLoseMapping: (isMapped: boolean, isOnRecord: boolean): boolean => isMapped && !isOnRecord,
};

export class Oracle {
  /** The group that the root surely has, if it has been prepared. */
  group?: number;
  /** Allowed: until a walk behind pods has ended, or one that missed entries has been repeated, no floor holds. */
  isOwed = false;
  readonly #entries: Model[] = [
    { isDirectory: true, uid: 0, floor: { gid: 0, mode: 0o755 }, ceiling: 0o755 },
  ];
  /** The pods for which kubelet may be walking. */
  readonly #walking = new Set<PodKind>();
  readonly #waiting = new Set<PodKind>();
  /** The groups of walks that may have been done for a pod that never started, or may yet be finished. */
  readonly #loose = new Set<number>();
  /** Those of them that were for a pod that ran already. */
  readonly #looseBehindPods = new Set<number>();
  /** Each with whether volready knows of it. */
  readonly #running = new Map<PodKind, boolean>();
  /** The pods that went while another was waiting. */
  readonly #departed = new Set<PodKind>();
  /** The users of the pods that have run while a walk was owed. Absent for every user. */
  #users: Set<number> | undefined;
  /** Allowed: a mapping does not outlast a start without volready, which then walks once more than kubelet would. */
  #hasLostMapping = false;
  #hasClockStepped = false;

  /** Whether a pod of this group may be locked out by now, as it would be under kubelet. */
  mayHaveOtherGroup(group: number | undefined): boolean {
    return (
      group !== this.group ||
      [...this.#loose, ...Array.from(this.#walking, groupOf)].some((other) => other !== group)
    );
  }

  /** Allowed: a pod that sets no group may then see the group of the mapping, and not that of kubelet's last pod. */
  mayMisleadPod(pod: PodKind): boolean {
    return this.#hasLostMapping && groupOf(pod) === undefined;
  }

  arrive(pod: PodKind): void {
    const group = groupOf(pod);
    if (group === undefined) return;
    this.#waiting.add(pod);
    if (
      pod.policy === "OnRootMismatch" &&
      !this.mayHaveOtherGroup(group) &&
      this.#loose.size === 0 &&
      !this.#hasLostMapping
    )
      return;
    this.#mayWalk(pod);
  }

  /** Pods that arrived earlier, when no walk was due, may now have to undo this one. */
  #mayWalk(pod: PodKind): void {
    this.#walking.add(pod);
    for (const entry of this.#entries) this.#widen(entry);
  }

  /** For a pod that was deleted before it started, and for a second publish of one that runs. */
  abandon(pod: PodKind): void {
    this.#waiting.delete(pod);
    if (!this.#walking.delete(pod)) return;
    this.#loose.add(groupOf(pod));
    if (this.#running.has(pod)) this.#looseBehindPods.add(groupOf(pod));
  }

  start(pod: PodKind, how: Start, seen: (id: number) => Seen) {
    const group = groupOf(pod);
    this.#waiting.delete(pod);
    this.#running.set(pod, how.by === "volready");
    if (group === undefined) return this.#noteUsers();
    if (this.mayHaveOtherGroup(group)) this.#mayWalk(pod);
    const mayHaveWalked = this.#walking.delete(pod);
    const walks = pod.policy === "Always" || group !== this.group;
    const isComplete = how.by === "volready" ? !how.isEarly && !how.missedEntries : how.hasWalked;

    // Allowed: this pod may be served by a walk for another of its group, which never started or was published again.
    // If that was a sweep or went on behind a pod, it spared what such a walk spares.
    const followsSweep = this.#loose.has(group) && (how.mayFollowSweep || this.#looseBehindPods.has(group));
    const isBesideSweep =
      how.by === "volready" && [...this.#walking].some((other) => this.#running.has(other));
    if (how.isEarly || how.missedEntries || how.endsSweep || followsSweep || isBesideSweep)
      this.#beginOwing();
    if (how.missedEntries || followsSweep) this.suspectEveryone();
    this.#noteUsers();
    for (const [id, entry] of this.#entries.entries()) {
      if (walks || (entry.isLeftoverDue && how.by === "volready")) this.#walk(entry, group, how, walks);
      if (entry.wasFrozen && (mayHaveWalked || this.isOwed)) entry.leftAs ??= seen(id).mode;
      if (how.hasWalked || this.isOwed) entry.isLeftoverDue = false;
      // Allowed: an immutable entry keeps the group on disk once its mapping has gone.
      if (how.failedToUnmap && entry.wasFrozen) entry.floor = undefined;
      if (this.#waiting.size === 0) entry.wasFrozen = entry.isFrozen;
      if (this.#walking.size === 0) entry.isNew = false;
    }
    this.group = group;
    if (this.#waiting.size === 0) this.#departed.clear();
    if (isComplete && this.isOwed) this.endOwing(!walks || how.by === "volready");
    // Allowed: what a walk missed is forgotten if no mark can be written anywhere.
    if (how.isUnmarked && (how.missedEntries || followsSweep)) this.forgetFloors();
    if (how.failedToUnmap) this.unmapUnfinished();
    if (isComplete || (how.by === "volready" && walks)) this.#loose.clear();
    else for (const other of this.#loose) if (other !== group) this.#loose.add(group).delete(other);
    if (this.#loose.size === 0) this.#looseBehindPods.clear();
    if (how.by === "volready" && this.#hasLostMapping && pod.policy !== "Always") this.forgetFloors();
    if (how.by === "volready" && isComplete) this.#hasLostMapping = false;
  }

  stop(pod: PodKind): void {
    this.#running.delete(pod);
    if (this.#waiting.size > 0) this.#departed.add(pod);
  }

  #walk(entry: Model, group: number, how: Start, isWhole: boolean): void {
    if (entry.isNew || entry.wasFrozen) {
      entry.floor = undefined;
      // Allowed, and more than kubelet does: the next start gives a leftover what it could not be given.
      entry.isLeftoverDue =
        !entry.isNew &&
        how.by === "volready" &&
        !how.isEarly &&
        !how.missedEntries &&
        !how.isUnmarked &&
        (isWhole || entry.isLeftoverDue);
      return;
    }
    if (!isWhole && (how.isEarly || this.mayHaveOtherGroup(group))) entry.isLeftoverDue = false;
    else entry.floor = { gid: group, mode: (entry.floor?.mode ?? 0) | bitsOf(entry) };
    entry.isLeftoverDue = false;
    if (isWhole && !how.isEarly && !how.missedEntries && !how.endsSweep) entry.isTouched = false;
  }

  #beginOwing(): void {
    if (!this.isOwed) this.#users = new Set();
    this.isOwed = true;
  }

  #noteUsers(): void {
    for (const pod of [...this.#running.keys(), ...this.#walking, ...this.#departed]) {
      if (this.#running.get(pod) === false) this.suspectEveryone();
      if (pod.readOnly) continue;
      if (pod.namesUser) this.#users?.add(pod.user);
      else this.#users = undefined;
    }
  }

  /** The daemon has died with no record of this pod. */
  forget(pod: PodKind): void {
    if (this.#running.has(pod)) this.#running.set(pod, false);
  }

  /** A pod of which volready has no record counts as one of every user. */
  suspectEveryone(): void {
    this.#users = undefined;
  }

  /** volready has said that the walk that it owed has ended. */
  endOwing(spares = true, seen?: (id: number) => Seen): void {
    this.#noteUsers();
    for (const [id, entry] of this.#entries.entries()) {
      // Allowed: behind a pod, its entries get nothing if they have changed, and only the group if they are private.
      const isPods = spares && (this.#users?.has(entry.uid) ?? true);
      const isPrivate = entry.uid !== 0 && ((entry.floor?.mode ?? 0) & 7) === 0;
      if ((isPods && (entry.isTouched || isPrivate || this.#hasClockStepped)) || entry.wasFrozen)
        entry.floor = undefined;
      if (entry.wasFrozen && seen) entry.leftAs ??= seen(id).mode;
      entry.isTouched = false;
    }
    this.isOwed = false;
  }

  promiseNothing(id: number): void {
    this.#entries[id].floor = undefined;
  }

  /** Allowed: once the clock has been set back, old entries may look as if they had changed. */
  stepClock(): void {
    this.#hasClockStepped = true;
  }

  forgetFloors(): void {
    for (const entry of this.#entries) entry.floor = undefined;
  }

  loseMapping(): void {
    this.#hasLostMapping = true;
    this.forgetFloors();
    this.unmapUnfinished();
  }

  /** Allowed: where a mapping must give way to a walk and that or earlier work is unfinished, the walk is kubelet's. */
  unmapUnfinished(): void {
    for (const entry of this.#entries) this.#widen(entry);
  }

  #widen(entry: Model): void {
    entry.ceiling |= bitsOf(entry);
    entry.ownGroup = undefined;
  }

  /**
   * An entry was made, or given another mode or group. `isUnprotected` is for a change that a sweep cannot tell from
   * old work. Allowed: that is so for one made by root or by a pod that volready has never seen, and for one made
   * after the clock was set back.
   */
  changed(
    { id, isDirectory, uid, gid, mode }: Seen,
    what: "made" | "mode" | "group",
    parent: number,
    isUnprotected: boolean,
  ): void {
    const isWaiting = this.#walking.size > 0 || this.#loose.size > 0;
    this.#entries[id] ??= { isDirectory, uid, ceiling: mode };
    const entry = this.#entries[id];
    if (what === "made") {
      // What it inherits depends on whether its directory has been walked yet.
      const isSure = this.#entries[parent].floor && !isWaiting && !this.isOwed;
      entry.floor = isSure ? { gid, mode } : undefined;
      this.touched(parent);
    } else {
      entry.floor &&= what === "mode" ? { ...entry.floor, mode } : { ...entry.floor, gid };
    }
    if (what === "mode") entry.ceiling = mode;
    // Allowed: a leftover that looks just as it was left is taken for unchanged.
    if (what === "mode" && mode === entry.leftAs) this.#widen(entry);
    entry.ownGroup = what === "group" && entry.leftAs === undefined ? gid : entry.ownGroup;
    entry.isLeftoverDue = false;
    entry.isNew ||= isWaiting;
    entry.isTouched ||= this.isOwed;
    if (isWaiting || this.#hasLostMapping || isUnprotected) this.#widen(entry);
  }

  /** Only its ctime has moved. */
  touched(id: number): void {
    this.#entries[id].isTouched ||= this.isOwed || this.#walking.size > 0 || this.#loose.size > 0;
    if (this.isOwed && this.#hasClockStepped) this.#widen(this.#entries[id]);
  }

  /** Allowed: a leftover is remembered by its path. kubelet would not come back to it at all. */
  moved(...ids: number[]): void {
    for (const id of ids) this.touched(id);
    for (const entry of this.#entries) entry.isLeftoverDue = false;
  }

  freeze(id: number, isFrozen: boolean): void {
    const entry = this.#entries[id];
    entry.isFrozen = isFrozen;
    if (isFrozen && this.mayHaveOtherGroup(this.group)) entry.floor = undefined;
    entry.wasFrozen = isFrozen || this.isOwed || this.#waiting.size > 0 || this.#loose.size > 0;
    this.touched(id);
  }

  /** How an entry is wider than kubelet can have left it, if it is. */
  whyTooWide({ id, gid, mode }: Seen): string | undefined {
    const { ceiling, ownGroup } = this.#entries[id];
    if ((ceiling & 7) === 0 && (mode & 0o777 & ~ceiling) !== 0)
      return `is ${octal(mode)}, where kubelet leaves at most ${octal(ceiling)}`;
    return ownGroup === undefined || ownGroup === gid
      ? undefined
      : `has group ${gid}, where kubelet leaves the pod's choice of ${ownGroup}`;
  }

  /** How a pod has less access to an entry than under kubelet, if it has. A pod that sets no group reads with the last. */
  whyDenied(pod: PodKind, seen: Seen): string | undefined {
    const { floor, uid } = this.#entries[seen.id];
    if (!floor || this.isOwed) return undefined;
    const accessTo = ({ gid, mode }: { gid: number; mode: number }): number =>
      (uid === pod.user ? mode >> 6 : gid === this.group ? mode >> 3 : mode) & 7;
    if ((accessTo(floor) & ~accessTo(seen)) === 0) return undefined;
    return `is ${octal(seen.mode)} ${uid}:${seen.gid}, where kubelet gives ${octal(floor.mode)} ${uid}:${floor.gid}`;
  }
}
