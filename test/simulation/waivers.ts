// The exceptions that concern one entry: when each begins, what is still promised meanwhile, and when it ends.
// exceptions.ts gives their reasons.
import type { Outcome } from "./acts.ts";
import type { Entry } from "./edges/disk.ts";
import type { Exception, PodExceptions } from "./exceptions.ts";
import { accessOf, groupOf, type Pod, type Start } from "./pod.ts";
import type { Scene } from "./scene.ts";
import { hasBits, type Trees, type Twin } from "./twin.ts";

/** The mode that an entry has at least, and what it surely shares with the root. */
interface Least {
  mode: number;
  hasGroup: boolean;
  hasOwner: boolean;
  hasLabel: boolean;
}

/** "the next walk" is the next start for which the twin walks. That ends every waiver. */
type Until = "the sweep ends" | "the next start" | "the next walk";
type Users = Set<number | "every">;

const nothing: Least = { mode: 0, hasGroup: false, hasOwner: false, hasLabel: false };
const userOf = ({ namesUser, user }: Pod["kind"]): number | "every" => (namesUser ? user : "every");
const isPrivate = ({ mode, uid }: Entry): boolean => (mode & 7) === 0 && uid !== 0;

function leastOf({ id }: Entry, trees: Trees): Least {
  const least = { mode: 0o7777, hasGroup: true, hasOwner: true, hasLabel: true };
  for (const { tree } of trees) {
    least.mode &= tree[id].mode;
    least.hasGroup &&= tree[id].gid === tree[0].gid;
    least.hasOwner &&= tree[id].uid === tree[0].uid;
    least.hasLabel &&= tree[id].label === tree[0].label;
  }
  return least;
}

export class Waivers {
  /** Both hold once the config has had the setting. */
  hasFastStarts = false;
  #hasHeadStarts = false;
  hasClockGoneBack = false;
  /** Until they have the root's label at a start. No walk for a group ends this. */
  readonly mislabelled = new Map<Entry, Exception>();
  readonly #scene: Scene;
  readonly #twin: Twin;
  readonly #pods: PodExceptions;
  readonly #lacking = new Map<Entry, Least & { exception: Exception; until: Until }>();
  readonly #wider = new Map<Entry, Exception>();
  /** A pod's chmod to the mode that a leftover had leaves no trace, since the flag's removal moves the ctime too. */
  readonly #modesWhenFlagged = new Map<Entry, number>();
  /** Present while a walk may be under way behind pods, or be owed to them. */
  #sweep: { users: Users; usersAhead: Users; behind?: Pod } | undefined;
  /** The entries whose ctime has moved since such a walk may have been due. */
  readonly #touched = new Map<Entry, "changed" | "only relabelled">();
  /** The pods that were on the node when two walks last overlapped. */
  #overlapping = new Set<Pod>();
  /**
   * The pods to which kubelet alone has given a once mapped volume, which leaves no trace of their group. The daemon
   * can learn it while they run, unless they went through a mapping or slipped past an attach, which the value says.
   */
  readonly #unseen = new Map<Pod, boolean>();
  /** A walk of the daemon's has been left unfinished at some time, so its mark may still be on the root. */
  #mayBeOwed = false;
  /** The entries whose ctime has moved since then. */
  readonly #changed = new Set<Entry>();
  /** The running pods for which kubelet has asked again while another waited. */
  readonly #republished = new Set<Pod>();
  #isOrderLost = false;
  /** The entries that a pod has changed which kubelet started, until the daemon can have seen that pod. */
  readonly #changedUnseen = new Map<Entry, Pod>();
  /** By walk: when it first mended the group of an entry that a pod could not otherwise use. */
  readonly #firstRegroups = new Map<object, number>();

  constructor(scene: Scene, twin: Twin, pods: PodExceptions) {
    this.#scene = scene;
    this.#twin = twin;
    this.#pods = pods;
    this.reloaded();
  }

  get mayMap(): boolean {
    return this.#scene.setting.idmap !== undefined || this.#pods.wasMapped;
  }

  get isWalkOwed(): boolean {
    return this.#sweep !== undefined || this.#mayBeOwed;
  }

  get #isLastGroupUnknown(): boolean {
    return this.#unseen.size > 0 && this.#pods.wasMapped;
  }

  whyWider(entry: Entry): Exception | undefined {
    if (this.#isOrderLost) return "a full state directory forgets the last pod";
    if (this.#changedUnseen.has(entry)) return "the daemon never saw the pod";
    return this.#wider.get(entry) ?? (this.#isLastGroupUnknown ? "a mapping needs the daemon" : undefined);
  }

  /** What a pod is still promised, if an exception holds for the entry. */
  of(pod: Pod, entry: Entry): { exception: Exception; access: number; hasLabel: boolean } | undefined {
    // Once a leftover has the volume's group, a pod of the former one loses it.
    const ifMended = () => ({
      ...leastOf(entry, this.#twin.possible),
      hasGroup: true,
      exception: "a leftover is mended later" as const,
    });
    const waiver = this.#lacking.get(entry) ?? (this.#modesWhenFlagged.has(entry) && ifMended());
    if (!waiver) return undefined;
    const { kind } = pod;
    const hasOwner =
      (waiver.hasOwner || !this.#scene.setting.owner) && !this.#pods.mayLackOwnerView(pod, entry);
    let access = 15;
    for (const { tree } of this.#twin.possible) {
      const uid = hasOwner ? tree[entry.id].uid : -1;
      access &= accessOf(kind, { uid, gid: waiver.hasGroup ? tree[0].gid : -1, mode: waiver.mode });
    }
    return { exception: waiver.exception, access, hasLabel: waiver.hasLabel };
  }

  /** The pod's own walk, which still goes on, mended a group before the head start can have ended. */
  hasMetWrongGroup(pod: Pod): boolean {
    const { kernel, setting } = this.#scene;
    const { askedAt, isAlone, isTroubled } = this.#pods.waitOf(pod);
    const endsAt = askedAt + 1000 * (setting.headStart ?? 0);
    return isAlone && !isTroubled && [...kernel.walks].some((walk) => this.#firstRegroups.get(walk) < endsAt);
  }

  reloaded(): void {
    const { headStart, idmap } = this.#scene.setting;
    this.#hasHeadStarts ||= headStart !== undefined;
    this.hasFastStarts ||= headStart !== undefined || idmap !== undefined;
  }

  arrived(pod: Pod): void {
    const group = groupOf(pod.kind);
    const behind = this.#sweep?.behind;
    if (!this.#sweep && this.#scene.pods.every((other) => other === pod || other.phase === "running"))
      this.#touched.clear();
    if (behind && group !== undefined && group !== groupOf(behind.kind)) this.#sweep.behind = undefined;
  }

  /** `before` are the twin's trees without the pod's walk. */
  served(pod: Pod, how: Start, before: Trees): void {
    if (groupOf(pod.kind) !== undefined) this.#review(pod, how, before);
    // It may be ahead of its own label's sweep, which also does what is owed of the group.
    else if (pod.label && !pod.kind.readOnly) this.#sweep?.usersAhead.add(userOf(pod.kind));
    this.#afterStartOnMappedVolume(pod, how, before);
    this.#noteUsersOfSweep(pod);
    this.#afterStartWithoutDaemon(pod, how);
  }

  /** kubelet alone goes by the group on disk, and the daemon may then not know which group the volume has. */
  #afterStartOnMappedVolume(pod: Pod, how: Start, before: Trees): void {
    const { kernel, pods, isAttached } = this.#scene;
    const { entries } = kernel.volume;
    const { wasMapped } = this.#pods;
    const exception = "a mapping needs the daemon";
    if (how.by === "volready") {
      if (this.#isLastGroupUnknown)
        for (const entry of entries) this.#waive(entry, exception, "the next walk");
      for (const other of pod.mount.mapping ? pods : []) {
        const { by, wasWatchStale } = this.#pods.waitOf(other);
        if (by === "kubelet" && wasWatchStale) this.#unseen.set(other, true);
      }
    }
    if (how.by !== "kubelet" || groupOf(pod.kind) === undefined) return;
    const isHidden = pod.mount.mapping !== undefined || (this.mayMap && isAttached);
    if (wasMapped || isHidden) this.#unseen.set(pod, isHidden);
    for (const entry of wasMapped ? entries : []) {
      if (!this.#isRight(pod, entry)) this.#waive(entry, exception, "the next walk", leastOf(entry, before));
      if (how.hasWalked) this.#wider.set(entry, exception);
    }
  }

  /** A sweep spares the work of every pod that has shared the node with this one. */
  #noteUsersOfSweep(pod: Pod): void {
    const { pods, setting } = this.#scene;
    for (const each of this.#sweep ? [...pods, ...this.#pods.waitOf(pod).company] : []) {
      const { by, isTroubled } = this.#pods.waitOf(each);
      const user = by === "kubelet" || isTroubled ? "every" : userOf(each.kind);
      if (by === "kubelet" || !each.kind.readOnly) this.#sweep.users.add(user);
      if (by === "kubelet" || setting.modes === "keep-private") this.#sweep.usersAhead.add(user);
    }
    for (const each of this.#republished) this.republished(each);
    if (pods.every(({ phase }) => phase !== "waiting")) this.#republished.clear();
  }

  /** What kubelet or the runtime makes of a walk that the daemon has left unfinished. */
  #afterStartWithoutDaemon(pod: Pod, how: Start): void {
    const { kernel, setting } = this.#scene;
    const isOnOwedWalk = how.by === "kubelet" && this.#mayBeOwed;
    // kubelet's walk sets no owner, and moves every ctime.
    for (const [entry, waiver] of how.hasWalked && setting.owner ? this.#lacking : [])
      this.#waive(entry, "a sweep spares what has changed", "the next walk", waiver);
    for (const entry of how.by === "nobody" && this.#mayBeOwed ? this.#changed : [])
      this.#waive(entry, "a sweep spares what has changed", "the next walk");
    for (const entry of kernel.volume.entries) {
      // Under `keep` the root must not lose the setgid bit, which is how kubelet is made to distrust it.
      if (isOnOwedWalk && setting.modes === "keep" && !how.hasWalked)
        this.#waive(entry, "an interrupted walk passes for done", "the next walk");
      const hasLabel = entry.label === kernel.volume.root.label;
      if (!hasLabel && isOnOwedWalk) this.mislabelled.set(entry, "an interrupted walk passes for done");
      else if (hasLabel && !this.#overlapping.has(pod)) this.mislabelled.delete(entry);
    }
  }

  /** A running pod for which kubelet asks again may be ahead of a sweep too. */
  republished(pod: Pod): void {
    if (this.#scene.pods.some(({ phase }) => phase === "waiting")) this.#republished.add(pod);
    this.#sweep?.usersAhead.add(userOf(pod.kind));
  }

  /** kubelet or the runtime has walked while a walk of the daemon's was under way. */
  overlapped(): void {
    for (const entry of this.#scene.kernel.volume.entries) {
      this.#waive(entry, "two walks at once", "the next walk");
      this.#wider.set(entry, "two walks at once");
      this.mislabelled.set(entry, "two walks at once");
    }
    this.#overlapping = new Set(this.#scene.pods);
  }

  /** No call is in flight and nothing is being walked, so a sweep that the daemon can finish has ended. */
  atRest(): void {
    for (const [entry, pod] of this.#changedUnseen)
      if (pod.phase === "running" && this.#pods.hasSeen(pod)) this.#changedUnseen.delete(entry);
    for (const [pod, isHidden] of this.#unseen) {
      if (isHidden || pod.phase !== "running" || !this.#pods.hasSeen(pod)) continue;
      this.#unseen.delete(pod);
      if (this.#scene.pods.some((other) => other.startedAt > pod.startedAt))
        for (const entry of this.#scene.kernel.volume.entries)
          this.#wider.set(entry, "a mapping needs the daemon");
    }
    const { users, usersAhead, behind } = this.#sweep ?? {};
    if (behind?.phase !== "running") return;
    const isOf = (some: Users, { id }: Entry): boolean =>
      some.has("every") || this.#twin.possible.some(({ tree }) => some.has(tree[id].uid));
    for (const [entry, { until }] of this.#lacking) {
      const goOn = (exception: Exception, next: Until = "the next walk") =>
        Object.assign(this.#lacking.get(entry), { exception, until: next });
      if (until !== "the sweep ends") continue;
      if (this.#isRight(behind, entry)) this.#lacking.delete(entry);
      else if (isPrivate(entry) && isOf(usersAhead, entry)) goOn("a sweep leaves private entries private");
      else if (this.hasClockGoneBack && isOf(users, entry)) goOn("the clock was set back");
      else if (this.#mayBeSpared(entry, users) && isOf(users, entry)) goOn("a sweep spares what has changed");
      else if (entry.isImmutable) goOn("a leftover is mended later", "the next start");
      else this.#lacking.delete(entry);
    }
    this.#touched.clear();
    this.#sweep = undefined;
  }

  /** The daemon has died, or has stopped a walk. */
  interrupted(): void {
    this.#mayBeOwed = true;
    // The next daemon cannot know at once whether kubelet has started these.
    for (const { kind, phase } of this.#scene.pods)
      for (const users of phase === "waiting" && this.#sweep
        ? [this.#sweep.users, this.#sweep.usersAhead]
        : [])
        users.add(userOf(kind));
  }

  daemonDied(): void {
    const { pods, kernel } = this.#scene;
    this.#isOrderLost ||= this.#pods.wasStateFull && this.#pods.wasMapped && pods.length > 1;
    if (kernel.handles.size > 0 || this.#sweep) this.interrupted();
  }

  /** The sweep leaves the rest to the next start. */
  failedToList(): void {
    this.#mayBeOwed = true;
    if (this.#sweep) this.#sweep.behind = undefined;
  }

  regrouped(entry: Entry, walk: object): void {
    if (!isPrivate(entry) && !this.#firstRegroups.has(walk))
      this.#firstRegroups.set(walk, this.#scene.kernel.clock.elapsed);
  }

  /** `mayOverlap` says that the daemon has not heard of the relabel's pod, or labels for another that waits. */
  relabelled(mayOverlap = false): void {
    const mayResume = this.hasClockGoneBack && this.#sweep;
    if ((mayOverlap && this.#scene.kernel.isVolumeLocked) || mayResume) this.overlapped();
    for (const entry of this.#scene.kernel.volume.entries)
      if (!this.#touched.has(entry)) this.#touched.set(entry, "only relabelled");
  }

  acted(pod: Pod, outcome: Outcome): void {
    const { entry, what } = outcome;
    const waiver = this.#lacking.get(entry);
    this.#touch(entry);
    if (what === "made" || what === "moved") this.#touch(entry.parent);
    if (what === "moved") this.#touch(outcome.from);
    const isOwnMode = what === "mode" && this.#modesWhenFlagged.get(entry) !== entry.mode;
    if (isOwnMode && this.#wider.get(entry) !== "two walks at once") this.#wider.delete(entry);
    if (what === "made" && this.mislabelled.has(entry.parent))
      this.mislabelled.set(entry, this.mislabelled.get(entry.parent));
    if (waiver && what === "mode") waiver.mode = entry.mode;
    if (waiver && what === "group") waiver.hasGroup = false;
    if (what === "made" && this.#lacking.has(entry.parent) && !this.#isRight(pod, entry))
      this.#waive(entry, "made in a directory that the sweep had not reached", "the next walk", {
        ...nothing,
        hasOwner: true,
        mode: entry.mode,
      });
    const isOwed = this.isWalkOwed;
    if (what === "made" && this.#wider.has(entry.parent))
      this.#wider.set(entry, this.#wider.get(entry.parent));
    if (isOwed && (what === "mode" || what === "group") && this.#pods.waitOf(pod).by !== "volready")
      this.#changedUnseen.set(entry, pod);
    for (const each of this.hasClockGoneBack && isOwed ? [entry, entry.parent, outcome.from] : [])
      this.#wider.set(each, "the clock was set back");
  }

  restored(entry: Entry): void {
    this.#touch(entry.parent);
    if (!this.isWalkOwed) return;
    this.#wider.set(entry, "root wrote behind a sweep");
    this.#waive(entry, "root wrote behind a sweep", "the next walk", { ...nothing, mode: entry.mode });
  }

  /** The entry has been made immutable, or is so no longer. */
  flagged(entry: Entry): void {
    this.#touch(entry);
    this.#wider.set(entry, "a leftover is mended later");
    this.#modesWhenFlagged.set(entry, entry.mode);
    if (this.#pods.wasMapped || this.#scene.setting.labelBy === "mount")
      this.#waive(entry, "an immutable entry cannot get what a view showed", "the next walk");
  }

  /** Ends the waivers that a start makes void, and grants those of a fast start. */
  #review(pod: Pod, how: Start, before: Trees): void {
    const { kernel, setting } = this.#scene;
    const group = groupOf(pod.kind);
    const isNewGroup = before.some(({ tree }) => tree[0].gid !== group);
    const isNewOwner =
      setting.owner !== undefined && before.some(({ tree }) => tree[0].uid !== pod.kind.user);
    const canList = kernel.volume.entries.every(({ failingListings }) => failingListings === 0);
    const isSurelyNew = before.every(({ tree }) => tree[0].gid !== group);
    const twinWalked = (isSurelyNew || pod.kind.policy === "Always") && !this.#overlapping.has(pod);
    const isOwed =
      this.isWalkOwed ||
      this.#republished.size > 0 ||
      [...this.#lacking.values()].some(({ until }) => until === "the next start");
    // Some drivers reset the root's mode at each publish, so the group alone may pass for an earlier walk.
    const wasPrepared = before.some(({ tree: [root] }) => hasBits(setting.modes, root) || root.gid === group);
    const mayBeEarly = this.#hasHeadStarts || (this.hasFastStarts && (isOwed || isNewGroup || isNewOwner));
    const isFast = mayBeEarly && wasPrepared && !how.hasWalked;
    for (const entry of kernel.volume.entries) {
      const isLasting = this.#lacking.get(entry)?.until === "the next walk";
      if (isLasting && (entry.isImmutable || this.#overlapping.has(pod))) continue;
      // kubelet's walk sets no owner, and one for a user who has taken over widens nothing private.
      const staysAsItIs = entry.isImmutable || (pod.mount.mapping?.owner && isPrivate(entry));
      const isMended =
        !isFast && twinWalked && canList && !staysAsItIs && !(setting.owner && how.by === "kubelet");
      const { exception, until } =
        isLasting && !twinWalked
          ? this.#lacking.get(entry)
          : ({
              exception: "ahead of the sweep",
              until: how.by === "volready" ? "the sweep ends" : "the next start",
            } as const);
      if (this.#isRight(pod, entry) || isMended) this.#lacking.delete(entry);
      else if (isFast) this.#waive(entry, exception, until, leastOf(entry, before));
      else if (entry.isImmutable && this.#lacking.has(entry))
        this.#waive(entry, "a sweep spares what has changed", "the next walk", this.#lacking.get(entry));
    }
    if (isFast) {
      this.#sweep ??= { users: new Set(), usersAhead: new Set() };
      this.#sweep.usersAhead.add(userOf(pod.kind));
    } else if (twinWalked) this.#sweep = undefined;
    if (this.#sweep) this.#sweep.behind = isFast && canList && how.by === "volready" ? pod : undefined;
  }

  /** Whether the entry, as the pod sees it, has all that it has in the twin. */
  #isRight(pod: Pod, entry: Entry): boolean {
    const { kernel, setting } = this.#scene;
    const [seen, root] = [kernel.seen(pod.mount, entry), kernel.seen(pod.mount, kernel.volume.root)];
    const { mode, hasGroup, hasOwner, hasLabel } = leastOf(entry, this.#twin.possible);
    const lacksAccess = ({ kind, mount, phase }: Pod): boolean => {
      const due = this.#twin.possible.reduce((least, { tree }) => least & accessOf(kind, tree[entry.id]), 15);
      return (
        phase !== "leaving" &&
        (due & ~accessOf(kind, phase === "running" ? kernel.seen(mount, entry) : seen)) !== 0
      );
    };
    if (this.#scene.pods.some(lacksAccess)) return false;
    if (setting.owner && hasOwner && seen.uid !== root.uid) return false;
    return (
      (mode & ~seen.mode) === 0 &&
      (!hasGroup || seen.gid === root.gid) &&
      (!hasLabel || seen.label === root.label)
    );
  }

  #waive(entry: Entry, exception: Exception, until: Until, least = nothing): void {
    const known = this.#lacking.get(entry) ?? least;
    this.#lacking.set(entry, {
      exception,
      until,
      mode: least.mode & known.mode,
      hasGroup: least.hasGroup && known.hasGroup,
      hasOwner: least.hasOwner && known.hasOwner,
      hasLabel: least.hasLabel && known.hasLabel,
    });
  }

  #touch(entry: Entry): void {
    this.#touched.set(entry, "changed");
    if (this.#mayBeOwed) this.#changed.add(entry);
  }

  /** A named user can use its own entries as they are. Without one, a relabel may cost only private entries their bits. */
  #mayBeSpared(entry: Entry, users: Users): boolean {
    const touch = this.#touched.get(entry);
    const isNamed = this.#twin.possible.some(({ tree }) => users.has(tree[entry.id].uid));
    return touch === "changed" || (touch === "only relabelled" && (isNamed || (entry.mode & 7) === 0));
  }
}
