// Judges the real volume against its twin. It knows the settings and the faults that were injected, and sees what a
// bystander sees: modes, owners, labels, mounts, whether a call was answered OK, and whether the disk is being walked.
// It never reads what volready says, marks or records. Every difference that it accepts is in exceptions.ts.
import type { IdMapping } from "../../src/platform/schema/results.ts";
import type { Outcome } from "./acts.ts";
import { capacityBytes } from "./edges/api-server.ts";
import { type Entry, type Fields, pathOf } from "./edges/disk.ts";
import type { Seen, Watcher } from "./edges/kernel.ts";
import { PodExceptions } from "./exceptions.ts";
import { isDefault, type Setting } from "./history.ts";
import { Leftovers } from "./leftovers.ts";
import { NeededModes } from "./needed.ts";
import { accessOf, groupOf, type Pod, type Start } from "./pod.ts";
import type { Scene } from "./scene.ts";
import {
  type Change,
  keepingOwnPrivate,
  keepingPrivate,
  relabelFor,
  sparing,
  Twin,
  takeOverFor,
  walkFor,
} from "./twin.ts";
import { Waivers } from "./waivers.ts";

/** Counts of checks, of waived ones, and of the cases that the simulation exists for. */
export type Tally = Record<string, number>;

const octal = (mode: number): string => mode.toString(8);
const inWords = ({ mode, uid, gid }: Seen): string => `${octal(mode)} ${uid}:${gid}`;

export class Oracle implements Watcher {
  fault: string | undefined;
  readonly exceptions: PodExceptions;
  readonly waivers: Waivers;
  readonly #scene: Scene;
  readonly #tally: Tally;
  /** As the history began. */
  readonly #setting: Setting;
  readonly #twin: Twin;
  readonly #leftovers: Leftovers;
  readonly #servedByKubelet = new Set<Pod>();
  /** Present where it takes the twin's place for groups and modes. */
  readonly #needed: NeededModes | undefined;

  constructor(scene: Scene, tally: Tally) {
    const { setting } = scene;
    this.#scene = scene;
    this.#tally = tally;
    this.#setting = setting;
    this.#twin = new Twin({
      isDirectory: true,
      isImmutable: false,
      uid: 0,
      gid: 0,
      mode: setting.rootMode,
      label: undefined,
    });
    this.exceptions = new PodExceptions(scene, this.#twin);
    this.waivers = new Waivers(scene, this.#twin, this.exceptions);
    this.#leftovers = new Leftovers(scene, this.#twin);
    this.#needed = setting.modes === "needed" ? new NeededModes(scene, this.exceptions) : undefined;
  }

  /** The group that the root surely has in the twin, if it has been given one. */
  get volumesGroup(): number | undefined {
    const [{ tree }, ...others] = this.#twin.possible;
    const { gid } = tree[0];
    return gid !== 0 && others.every((other) => other.tree[0].gid === gid) ? gid : undefined;
  }

  /** With `onFailure: fail`, a pod that volready may not serve waits, as that setting asks. */
  get mayWaitForGood(): boolean {
    return this.#setting.forbidsPaths === true && this.#setting.onFailure === "fail";
  }

  fail(fault: string | undefined): void {
    this.fault ??= fault;
  }

  mayWaitFor(pod: Pod, other: Pod): boolean {
    return (
      other.phase === "running" &&
      (this.#setting.accessMode === "ReadWriteOncePod" || this.exceptions.mayWaitFor(pod, other))
    );
  }

  /** A pod that its label denies can do nothing. */
  mayAct(pod: Pod): boolean {
    const { kernel } = this.#scene;
    return (
      kernel.seen(pod.mount, kernel.volume.root).label === pod.label && !this.exceptions.whyUnjudged(pod)
    );
  }

  // What kubelet and the runtime do.

  arrived(pod: Pod): void {
    if (this.#setting.accessMode !== "ReadWriteOncePod" || pod === this.#scene.pods[0])
      this.#allowWalkFor(pod);
    this.exceptions.arrived(pod);
    this.waivers.arrived(pod);
    this.#needed?.arrived(pod);
  }

  #allowWalkFor(pod: Pod): void {
    const { kind } = pod;
    const walk = walkFor(kind, this.#setting);
    const relabel = relabelFor(kind.readOnly ? undefined : pod.label);
    const takesOver =
      this.#setting.idmap === "group-and-owner" && kind.namesUser && groupOf(kind) !== undefined;
    const walks = takesOver ? [walk, keepingOwnPrivate(walk, kind)] : [walk];
    // Under `owner: pod`, a pod that names no user may finish the sweep of one that did.
    if (this.#setting.owner && !kind.namesUser && this.waivers.hasFastStarts)
      walks.push((tree) => walkFor({ ...kind, namesUser: true, user: tree[0].uid }, this.#setting)(tree));
    this.#twin.allow(pod, ...walks.map((each) => (tree) => relabel(each(tree))));
    if (takesOver) this.#twin.allow(kind, takeOverFor(kind));
  }

  /** The runtime is about to look at the root's label. */
  beforeRelabel(pod: Pod, { by }: Start): void {
    const { kernel } = this.#scene;
    if (by !== "volready" || !pod.label || !pod.kind.level || pod.kind.readOnly) return;
    if (
      kernel.seen(pod.mount, kernel.volume.root).label !== pod.label &&
      !this.exceptions.mayLeaveLabelToRuntime(pod)
    )
      this.fail(`${pod.name} must wait for the runtime to relabel its volume`);
  }

  started(pod: Pod, how: Start): void {
    const { kernel } = this.#scene;
    const { source, tracking, storage } = this.#setting;
    const { exceptions } = this;
    const twin = this.#twin;
    const before = twin.without(pod);
    Object.assign(exceptions.waitOf(pod), { by: how.by, endedAt: kernel.clock.elapsed });
    twin.withdraw(pod.kind);
    if (how.by === "volready" && !exceptions.mayStartUnprepared(pod)) twin.finish(pod);
    else twin.withdraw(pod);
    if (source === "nri" && (how.by === "nobody" || exceptions.mayStartUnprepared(pod)))
      this.asksAgainFor(pod);
    if (!pod.kind.readOnly) twin.apply(relabelFor(pod.label));
    this.#leftovers.started(pod, how.by === "volready" && source === "csi" && exceptions.waitOf(pod).isAlone);
    this.#served(pod, how, before);

    exceptions.started(pod);
    if (pod.mount.mapping && pod.kind.inUserNamespace && !exceptions.whyUnjudged(pod))
      this.fail(`${pod.name} starts on a mapped mount, which its runtime cannot map again`);
    const limit = kernel.volume.limits.get(kernel.volume.root.projectId);
    const isLimited =
      tracking === "limit" &&
      !this.#setting.forbidsPaths &&
      storage === "directory" &&
      how.by === "volready" &&
      !pod.kind.readOnly;
    if (isLimited && limit !== capacityBytes && !exceptions.mayLackLimit(pod) && !this.waivers.isWalkOwed)
      this.fail(`${pod.name} starts, and its volume is not held to its size`);
    if (how.by === "volready" && this.waivers.hasMetWrongGroup(pod))
      this.fail(`${pod.name} starts ahead of a walk that has met a wrong group`);
    if (how.by === "volready") this.fail(this.#needed?.whyUnusable(pod));

    this.#count(`starts by ${how.by}`);
    if (kernel.walks.size > 0) this.#count("starts ahead of a walk");
    if (pod.mount.mapping) this.#count("mapped starts");
    if (kernel.context) this.#count("starts with a context");
    if (limit) this.#count("limited starts");
  }

  /**
   * A restarted kubelet walks again for each running pod, and the runtime names its pods to each new plugin. No pod
   * can count on that walk, so it is only allowed. The pods come in any order, so one that has the volume now must
   * not lose it. What a running pod has made private may stay so, and a hostPath pod's own files are never widened.
   */
  asksAgainFor(pod: Pod): void {
    const running = () => this.#scene.pods.filter(({ phase }) => phase === "running");
    const isTaken = (gid: number): boolean =>
      gid !== groupOf(pod.kind) && running().some(({ kind }) => groupOf(kind) === gid);
    const walk: Change = (tree) => {
      const { gid } = tree[0];
      if (groupOf(pod.kind) === undefined || !isTaken(gid)) return walkFor(pod.kind, this.#setting)(tree);
      return walkFor({ ...pod.kind, fsGroup: gid, policy: "Always" }, { modes: this.#setting.modes })(tree);
    };
    const isOwnedBy =
      (pods: () => Pod[]) =>
      ({ uid }: Seen, id: number): boolean =>
        id > 0 && pods().some(({ kind }) => uid === kind.user || !kind.namesUser);
    const isOwn = isOwnedBy(running);
    // The runtime starts a held container if it loses the plugin, so a waiting pod's files are spared too.
    const mayBeOwn = isOwnedBy(() => this.#scene.pods);
    // The daemon may not know that a pod which kubelet has served runs, or with which group. It then does as kubelet.
    const asKubelet: Change = (tree) =>
      running().some((each) => this.#servedByKubelet.has(each))
        ? walkFor(pod.kind, this.#setting)(tree)
        : walk(tree);
    if (this.#setting.source === "csi")
      this.#twin.allow(
        pod,
        walk,
        asKubelet,
        keepingPrivate(walk, pod.kind),
        keepingPrivate(asKubelet, pod.kind),
      );
    else
      this.#twin.allow(pod, keepingOwnPrivate(walk, pod.kind), sparing(walk, isOwn), sparing(walk, mayBeOwn));
  }

  republished(pod: Pod, how: Start): void {
    // What the walk may do depends on the pods that run, and some may have left.
    this.#twin.apply((tree) => tree);
    const before = this.#twin.without(pod);
    this.#twin.withdraw(pod);
    this.#leftovers.forget();
    if (how.by === "kubelet") this.#served(pod, how, before);
    else this.waivers.republished(pod);
    this.#count("second publishes");
  }

  #served(pod: Pod, how: Start, before: Twin["possible"]): void {
    if (how.by === "kubelet") {
      this.#servedByKubelet.add(pod);
      this.#twin.apply(walkFor(pod.kind));
      this.exceptions.servedByKubelet(pod, how);
    }
    this.waivers.served(pod, how, before);
    if (how.hasWalked && this.#scene.kernel.isVolumeLocked) this.waivers.overlapped();
  }

  gone(pod: Pod): void {
    this.#twin.withdraw(pod);
    this.#twin.withdraw(pod.kind);
    this.#twin.apply((tree) => tree);
    const [next] = this.#scene.pods;
    if (this.#setting.accessMode === "ReadWriteOncePod" && next?.phase === "waiting")
      this.#allowWalkFor(next);
  }

  /** The runtime has given every entry the label, whatever the root had. */
  relabelledAgain(label: string): void {
    this.#twin.apply((tree) => tree.map((state) => (state.isImmutable ? state : { ...state, label })));
    this.waivers.relabelled();
  }

  // What pods and root do to the files.

  acted(pod: Pod, outcome: Outcome): void {
    const { entry, what } = outcome;
    const { user } = pod.kind;
    const { isDirectory, mode } = entry;
    if (what === "refused") {
      if (!this.exceptions.mayBeHalfTagged(pod))
        this.fail(`${pod.name} cannot move ${pathOf(entry)}, since the tree is half tagged`);
      return;
    }
    if (what !== "made") this.#leftovers.forget();
    if (what === "mode") this.#twin.change(entry.id, { mode });
    if (what === "group") this.#twin.change(entry.id, { gid: user });
    if (what === "made") {
      if (this.exceptions.wasOwnerMapped) this.exceptions.makers.set(entry, pod);
      this.#twin.add((tree) => {
        const { gid, label, mode: ofParent } = tree[entry.parent.id];
        const setgid = ofParent & 0o2000;
        return {
          isDirectory,
          isImmutable: false,
          uid: user,
          gid: setgid ? gid : user,
          mode: (mode & 0o777) | (isDirectory ? setgid : 0),
          label,
        };
      });
    }
    this.waivers.acted(pod, outcome);
  }

  restored(entry: Entry, fields: Fields): void {
    this.#twin.add(() => ({ ...fields, isImmutable: false }));
    this.waivers.restored(entry);
  }

  /** The entry has been made immutable, or is so no longer. */
  flagged(entry: Entry): void {
    this.#twin.change(entry.id, { isImmutable: entry.isImmutable });
    this.#leftovers.flagged(entry);
    this.waivers.flagged(entry);
  }

  // What the daemon is seen to do.

  replacesMount(path: string): void {
    const isStage = !path.includes("/pods/");
    const user = this.#scene.pods.find(
      (pod) =>
        pod.phase === "running" &&
        !this.exceptions.hasSlippedIn(pod) &&
        (isStage || path.includes(`/${pod.name}/`)),
    );
    if (user) this.fail(`the mount at ${path} is replaced while ${user.name} has it`);
    this.writes();
    this.#count(isStage ? "views of the volume" : "views of one pod");
  }

  maps({ group, owner }: IdMapping): void {
    if ([group, owner].some((swap) => swap?.onDisk === 0 || swap?.shown === 0))
      this.fail("a mount swaps ID 0");
    this.exceptions.wasMapped = true;
    this.exceptions.wasOwnerMapped ||= owner !== undefined;
  }

  writes(): void {
    if (this.#setting.forbidsPaths) this.fail("the volume is changed, although it is outside allowedPaths");
  }

  changes(entry: Entry, before: Entry, walk: object): void {
    if (entry.gid !== before.gid) this.waivers.regrouped(entry, walk);
    this.fail(this.#needed?.whyHarmful(entry, before));
  }

  stopsWalk(): void {
    this.waivers.interrupted();
  }

  failsToList(): void {
    this.exceptions.look(true);
    this.waivers.failedToList();
    this.#count("failed listings");
  }

  // The promise.

  judge(): void {
    const { kernel, pods } = this.#scene;
    const { entries } = kernel.volume;
    const settings = isDefault(this.#setting)
      ? "default settings"
      : this.waivers.hasFastStarts
        ? "fast starts"
        : "other settings";
    this.exceptions.look();
    if (!this.#needed) for (const entry of entries) this.#judgeWidth(entry);
    for (const pod of pods) {
      if (pod.phase !== "running") continue;
      if (!this.#needed) this.#count(`checks with ${settings}`, entries.length);
      for (const entry of entries) this.#judgeAccess(pod, entry, settings);
    }
  }

  /** Nothing is widened that the twin has left private. */
  #judgeWidth(entry: Entry): void {
    let widest = 0;
    let gid: number | undefined = this.#twin.possible[0].tree[entry.id].gid;
    for (const { tree } of this.#twin.possible) {
      widest |= tree[entry.id].mode;
      if (tree[entry.id].gid !== gid) gid = undefined;
    }
    const isWider = (entry.mode & 0o777 & ~widest) !== 0;
    // These are the users' own groups, which no mapping swaps.
    const lostGroup = (gid === 1000 || gid === 1001) && entry.gid !== gid && (entry.mode & 0o70) !== 0;
    if (widest & 7 || (!isWider && !lostGroup)) return;
    const exception = this.waivers.whyWider(entry);
    if (exception) this.#count(`widened: ${exception}`);
    else if (isWider)
      this.fail(`${pathOf(entry)} is ${octal(entry.mode)}, where kubelet leaves at most ${octal(widest)}`);
    else
      this.fail(`${pathOf(entry)} has group ${entry.gid}, where kubelet leaves it private to group ${gid}`);
  }

  /** A pod has at least the access that it has in every tree of the twin. A check is waived if less is asked. */
  #judgeAccess(pod: Pod, entry: Entry, settings: string): void {
    const { kind } = pod;
    const trees = this.#twin.possible;
    const seen = this.#scene.kernel.seen(pod.mount, entry);
    let due = this.#needed ? 0 : kind.readOnly ? 5 : 15;
    let isLabelDue = pod.label !== undefined && !kind.readOnly;
    for (const { tree } of trees) {
      due &= accessOf(kind, tree[entry.id]);
      isLabelDue &&= tree[entry.id].label === pod.label && tree[0].label === pod.label;
    }

    const unjudged = this.exceptions.whyUnjudged(pod);
    const waivers = [
      unjudged ? { exception: unjudged, access: 0, hasLabel: false } : this.waivers.of(pod, entry),
    ];
    const whyMislabelled = this.waivers.mislabelled.get(entry);
    if (whyMislabelled) waivers.push({ exception: whyMislabelled, access: 15, hasLabel: false });
    const accessWithout = (ids: { uid?: -1; gid?: -1 }): number =>
      trees.reduce((least, { tree }) => least & accessOf(kind, { ...tree[entry.id], ...ids }), 15);
    if (this.exceptions.keepsOldView(pod)) {
      const access = accessWithout({ gid: -1, ...(pod.mount.mapping?.owner && { uid: -1 }) });
      waivers.push({ exception: "a running pod keeps its view", access, hasLabel: true });
    }
    if (this.exceptions.mayLackOwnerView(pod, entry)) {
      const access = accessWithout({ uid: -1 });
      waivers.push({ exception: "owners are swapped only by a mapping", access, hasLabel: true });
    }
    const inForce = waivers.filter(
      (waiver) => waiver && (due & ~waiver.access || (isLabelDue && !waiver.hasLabel)),
    );
    if (inForce.length > 0 && !this.#needed) this.#count(`waived with ${settings}`);
    for (const { exception, access, hasLabel } of inForce) {
      this.#count(`waived: ${exception}`);
      due &= access;
      isLabelDue &&= hasLabel;
    }

    if (due & ~accessOf(kind, seen)) {
      const states = new Set(trees.map(({ tree }) => inWords(tree[entry.id])));
      this.fail(
        `for ${pod.name}, ${pathOf(entry)} is ${inWords(seen)}, where kubelet gives ${[...states].join(" or ")}`,
      );
    }
    if (isLabelDue && seen.label !== pod.label)
      this.fail(`for ${pod.name}, ${pathOf(entry)} has the label ${seen.label}`);
  }

  #count(name: string, more = 1): void {
    this.#tally[name] = (this.#tally[name] ?? 0) + more;
  }
}
