// Plays one history: kubelet, the runtime, the pods and the faults, around the daemon. The oracle judges each step.
import type { JobResult } from "../../src/core/jobs/job.ts";
import { type Act, act, modeFor, pick } from "./acts.ts";
import { Daemon, labelOf, type Publish, type Records } from "./daemon.ts";
import type { History, PodKind, Step } from "./history.ts";
import { allowed, Oracle, type Seen, type Start } from "./oracle.ts";
import { Scheduler } from "./scheduler.ts";
import { type Entry, type Mount, pathOf, through, World } from "./world.ts";

interface Pod extends Publish {
  phase: "waiting" | "running" | "leaving";
  /** A call of kubelet's for it is in flight. */
  isInCall?: boolean;
  /** kubelet has restarted, and has still to publish it again. */
  isDue?: boolean;
  /** volready took part in its start. */
  isKnown?: boolean;
  isAhead?: boolean;
  /** Under kubelet it may have lost the volume to another group, so it is no longer judged and does nothing. */
  isLockedOut?: boolean;
  /** The group with which it reads: its own, or else the one that the volume had when it started. */
  group?: number;
  failedListingsBefore: number;
}

/** How often the cases came up that the simulation exists for. */
export type Coverage = Record<
  | "starts"
  | "byKubelet"
  | "early"
  | "mapped"
  | "ownViews"
  | "contexts"
  | "turnedAway"
  | "stoodAside"
  | "leftovers",
  number
>;

const octal = (mode: number): string => mode.toString(8);
const groupOf = ({ fsGroup, readOnly }: PodKind): number | undefined => (readOnly ? undefined : fsGroup);

function describe({ user, namesUser, fsGroup, policy, readOnly, inUserNamespace, level }: PodKind): string {
  const words = [
    `user ${user}${namesUser ? "" : " (not named)"}`,
    fsGroup ? `fsGroup ${fsGroup}, ${policy}` : "no fsGroup",
  ];
  return [...words, readOnly && "read-only", inUserNamespace && "hostUsers: false", level]
    .filter(Boolean)
    .join(", ");
}

export class Node {
  readonly #world: World;
  readonly #oracle = new Oracle();
  readonly #records: Records = { pods: new Map() };
  readonly #coverage: Partial<Coverage>;
  readonly #story: string[] | undefined;
  readonly #stage: string | undefined;
  #daemon: Daemon | undefined;
  #pods: Pod[] = [];
  #scheduled = 0;
  #isStaging = false;
  #isStaged = false;
  #hasLostStage = false;
  #hasApiServer = true;
  #wasStateFull = false;
  #latestTime = 0;
  #fault: string | undefined;

  /** Without a `story` nothing is put into words, which is several times faster. */
  constructor(world: World, coverage: Partial<Coverage>, story?: string[]) {
    this.#world = world;
    this.#coverage = coverage;
    this.#story = story;
    world.onRelabelled = ({ id }) => this.#oracle.touched(id);
    this.#stage = world.setting.stages ? `${world.top}/plugins/driver/globalmount` : undefined;
  }

  /** Resolves with the first way in which the promise to pods is broken. */
  async play(steps: Step[]): Promise<string | undefined> {
    this.#startDaemon();
    for (const step of steps) {
      await this.#take(step);
      if (this.#fault) return this.#fault;
    }
    // Once the faults stop, every pod starts, every sweep ends, and a skip is not false.
    await this.#take({ does: "heal" });
    while (!this.#fault) {
      await this.#take({ does: "settle" });
      const waiting = this.#pods.find(({ phase }) => phase === "waiting");
      if (!waiting) break;
      // Only a running pod may be in its way.
      const running = this.#pods.findIndex(({ phase }) => phase === "running");
      if (running < 0 || (!this.#world.setting.idmap && this.#world.setting.labelBy !== "mount"))
        return `${waiting.name} never starts`;
      await this.#take({ does: "delete", pod: running });
    }
    const unswept = this.#pods.find(
      ({ isAhead, target }) => isAhead && this.#records.pods.get(target)?.isSweeping,
    );
    this.#fault ??= unswept && `the sweep behind ${unswept.name} never ends`;
    const { group } = this.#oracle;
    if (group === undefined || this.#fault) return this.#fault;
    while (this.#pods.length > 0 && !this.#fault) {
      await this.#take({ does: "delete", pod: 0 });
      await this.#take({ does: "settle" });
    }
    const probe: PodKind = {
      user: 1002,
      namesUser: true,
      fsGroup: group,
      policy: "OnRootMismatch",
      readOnly: false,
      inUserNamespace: false,
    };
    if (!this.#fault) await this.#take({ does: "schedule", pod: probe });
    if (!this.#fault) await this.#take({ does: "settle" });
    return this.#fault ?? (this.#pods[0].phase === "running" ? undefined : "the last pod never starts");
  }

  #tell(words: () => string): void {
    this.#story?.push(words());
  }

  #count(name: keyof Coverage): void {
    this.#coverage[name] = (this.#coverage[name] ?? 0) + 1;
  }

  async #take(step: Step): Promise<void> {
    const { scheduler } = this.#world;
    if (step.does === "wait" || step.does === "settle") {
      const most = step.does === "wait" ? step.calls : 2000;
      let calls = 0;
      for (let hasRetried = false; calls < most && !this.#fault; calls++) {
        if (scheduler.isIdle) {
          if (hasRetried || !this.#runKubelet()) break;
          hasRetried = !this.#pods.some(({ phase, isInCall }) => phase === "leaving" && isInCall);
        }
        scheduler.tick(true);
        await this.#world.drain();
      }
      if (calls === 2000) this.#fault ??= "the daemon never comes to rest";
      if (calls > 0)
        this.#tell(() =>
          step.does === "wait" ? `the daemon makes ${calls} calls` : "the daemon comes to rest",
        );
    } else {
      scheduler.tick(false);
      this.#do(step);
      this.#runKubelet();
      scheduler.tick(false);
      await this.#world.drain();
    }
    this.#judge();
    this.#tell(
      () =>
        `    ${this.#world.entries.map((entry) => `${pathOf(entry)} ${octal(entry.mode)} ${entry.uid}:${entry.gid}`).join(", ")}`,
    );
  }

  #do(step: Step) {
    const world = this.#world;
    const { entries, scheduler } = world;
    this.#latestTime = Math.max(this.#latestTime, scheduler.now());
    const directories = () => entries.filter(({ isDirectory, isFrozen }) => isDirectory && !isFrozen);
    switch (step.does) {
      case "restore": {
        const { isDirectory, uid, gid } = step;
        const entry = world.add(pick(directories(), step.at), {
          isDirectory,
          uid,
          gid,
          mode: modeFor(isDirectory, step.mode),
        });
        this.#oracle.changed(entry, "made", entry.parent.id, this.#isWalkOwed());
        // Its group is the one on disk, which a mapped mount shows as another.
        if (world.setting.idmap) this.#oracle.promiseNothing(entry.id);
        return this.#tell(() => `root restores ${pathOf(entry)}`);
      }
      case "schedule":
        return this.#schedule({ ...step.pod });
      case "delete": {
        const pod = pick(this.#pods, step.pod);
        return pod && pod.phase !== "leaving" ? this.#delete(pod) : undefined;
      }
      case "make":
      case "chmod":
      case "chgrp":
      case "rename":
        return this.#act(step);
      case "freeze": {
        const entry = pick(entries.slice(1), step.at);
        if (!entry || entry.isFrozen) return;
        world.change(entry, { isFrozen: true });
        this.#oracle.freeze(entry.id, true);
        return this.#tell(() => `root makes ${pathOf(entry)} immutable`);
      }
      case "break listing":
      case "fail one listing": {
        const entry = pick(directories().slice(1), step.at);
        if (!entry) return;
        entry.failingListings = step.does === "break listing" ? Number.POSITIVE_INFINITY : 1;
        return this.#tell(
          () => `${step.does === "break listing" ? "every" : "the next"} listing of ${pathOf(entry)} fails`,
        );
      }
      case "step clock":
        scheduler.step(step.seconds * 1000);
        if (step.seconds < 0) this.#oracle.stepClock();
        return this.#tell(() => `the clock steps by ${step.seconds} s`);
      case "relabel":
        this.#relabel(`system_u:object_r:container_file_t:s0:c${100 + entries.length}`);
        return this.#tell(() => "the runtime relabels every entry");
      case "restart kubelet":
        for (const pod of this.#pods) pod.isDue ||= pod.phase === "running";
        return this.#tell(() => "kubelet restarts");
      case "kill daemon":
        return this.#killDaemon();
      case "restart daemon":
        this.#killDaemon();
        return this.#startDaemon();
      case "start daemon":
        return this.#startDaemon();
      case "lose API server":
        this.#hasApiServer = false;
        return this.#tell(() => "the daemon loses the API server");
      case "fill state directory":
        world.isStateFull = this.#wasStateFull = true;
        return this.#tell(() => "the state directory fills up");
      case "heal":
        for (const entry of entries) {
          entry.failingListings = 0;
          if (!entry.isFrozen) continue;
          world.change(entry, { isFrozen: false });
          this.#oracle.freeze(entry.id, false);
        }
        world.isStateFull = false;
        this.#hasApiServer = true;
        this.#tell(() => "every fault ends");
        return this.#startDaemon();
    }
  }

  #isWalkOwed(): boolean {
    return this.#oracle.isOwed || allowed.toStillOwe(this.#world.mark);
  }

  #killDaemon(): void {
    if (!this.#daemon) return;
    this.#daemon = undefined;
    this.#world.killDaemon();
    this.#isStaging = false;
    const isMapped = this.#world.mounts.get(this.#stage)?.mapping !== undefined;
    this.#hasLostStage = allowed.toLoseMapping(isMapped, this.#records.stage !== undefined);
    for (const pod of this.#pods) {
      pod.isInCall = false;
      if (!this.#records.pods.has(pod.target)) this.#oracle.forget(pod.kind);
    }
    this.#oracle.suspectEveryone();
    this.#tell(() => "the daemon dies");
  }

  #startDaemon(): void {
    if (this.#daemon) return;
    this.#daemon = new Daemon(this.#world, this.#records, (error) => {
      this.#fault ??= `a job ends in an error: ${error.message}`;
    });
    this.#daemon.resume(this.#pods.filter(({ target }) => this.#world.mounts.has(target)));
    if (this.#scheduled > 0) this.#tell(() => "the daemon starts");
  }

  #schedule(kind: PodKind): void {
    const name = `pod${++this.#scheduled}`;
    const target = `${this.#world.top}/pods/${name}/volumes/kubernetes.io~csi/pv/mount`;
    const pod: Pod = {
      name,
      target,
      kind,
      phase: "waiting",
      // It may join the walk of a pod that waits.
      failedListingsBefore:
        this.#pods.find(({ phase }) => phase === "waiting")?.failedListingsBefore ??
        this.#world.failedListings,
      onSwept: (result) => this.#swept(pod, result),
    };
    this.#pods.push(pod);
    this.#oracle.arrive(kind);
    this.#tell(() => `${name} is scheduled: ${describe(kind)}`);
  }

  #delete(pod: Pod): void {
    this.#oracle.abandon(pod.kind);
    this.#oracle.stop(pod.kind);
    pod.phase = "leaving";
    pod.isInCall = false;
    this.#tell(() => `${pod.name} is deleted`);
  }

  /** Whether kubelet's publishes are served by volready. A daemon that cannot read pods stands aside after 30 s. */
  #delegates(): boolean | "refused" {
    const standing = this.#daemon?.standing;
    if (!standing || (this.#hasApiServer && !standing.reason)) return standing !== undefined;
    const hindrance = this.#hasApiServer ? undefined : { cause: "unreadable-pods" as const, message: "" };
    // kubelet's retries take that long, and the calls in flight end meanwhile.
    if (!this.#world.scheduler.isIdle) return "refused";
    const wasServing = !standing.reason;
    for (let seconds = 0; seconds <= 65; seconds += 5) {
      standing.tick(hindrance);
      this.#world.scheduler.pass(5000);
    }
    if (wasServing && standing.reason) this.#count("stoodAside");
    if (wasServing === Boolean(standing.reason))
      this.#tell(() => (wasServing ? "volready stands aside" : "volready serves again"));
    return !standing.reason;
  }

  /** Makes each call that is due. Returns whether there was one. */
  #runKubelet(): boolean {
    const due = this.#pods.filter(
      ({ phase, isInCall, isDue }) => !isInCall && (phase !== "running" || isDue),
    );
    if (this.#isStaging) return false;
    for (const pod of due) {
      const delegates = pod.phase === "leaving" || this.#delegates();
      if (delegates === "refused" || this.#isStaging) continue;
      pod.isInCall = true;
      const daemon = this.#daemon;
      const call =
        pod.phase === "leaving" ? this.#unpublish(pod) : this.#publish(pod, delegates ? daemon : undefined);
      const { phase } = pod;
      call.then(
        () => {
          if (daemon === this.#daemon && (phase === "leaving" || pod.phase !== "leaving"))
            pod.isInCall = false;
        },
        (error) => {
          this.#fault ??= `a call ends in an error: ${error.stack}`;
        },
      );
    }
    return due.length > 0;
  }

  async #unpublish(pod: Pod): Promise<void> {
    const daemon = this.#daemon;
    if (daemon) await daemon.unpublish(pod.target);
    else this.#records.pods.delete(pod.target);
    if (daemon !== this.#daemon) return;
    this.#world.unmount(pod.target);
    this.#pods = this.#pods.filter((other) => other !== pod);
    if (this.#pods.length > 0 || !this.#stage) return;
    // kubelet waits for a stage that is in flight before it unstages.
    if (this.#isStaging) return;
    this.#world.unmount(this.#stage);
    this.#isStaged = this.#hasLostStage = false;
    daemon?.unstage();
  }

  async #publish(pod: Pod, daemon: Daemon | undefined): Promise<void> {
    const world = this.#world;
    const isGone = () => pod.phase === "leaving" || (daemon !== undefined && daemon !== this.#daemon);
    if (this.#stage && !this.#isStaged) {
      world.mount(this.#stage);
      if (daemon && (world.setting.idmap || world.setting.labelBy === "mount")) {
        this.#isStaging = true;
        await daemon.stage(pod, this.#stage, false);
        if (daemon !== this.#daemon) return;
        this.#isStaging = false;
      }
      this.#isStaged = true;
      if (isGone()) return;
    }
    const isRunning = pod.phase === "running";
    if (isRunning) this.#oracle.arrive(pod.kind);
    if (!daemon) return this.#publishDirectly(pod);

    const wasSweepOwed = world.mark?.includes("ownership=sweep") && pod.kind.policy !== "Always";
    const hadMapping = world.lastMapping !== undefined;
    const result = await daemon.publish(pod, this.#stage, isRunning, isGone);
    if (isGone()) return;
    if (!result) return this.#count("turnedAway");
    if (isRunning) {
      pod.isDue = false;
      return this.#oracle.abandon(pod.kind);
    }
    const isEarly = result.state === "running";
    const { context, mapping } = world.mounts.get(pod.target);
    if (mapping && pod.kind.inUserNamespace)
      this.#fault ??= `${pod.name} starts on a mapped mount, which its runtime cannot map again`;
    if (context && context !== labelOf(pod.kind) && !allowed.toKeepContext(this.#wasStateFull))
      this.#fault ??= `${pod.name} starts, and is denied by the context ${context}`;
    pod.isKnown = true;
    pod.isAhead = isEarly;
    this.#tell(() => `${pod.name} starts: ${result.state}, ${result.strategy ?? "nothing to do"}`);
    for (const [name, holds] of [
      ["early", isEarly],
      ["mapped", mapping],
      ["contexts", context],
      ["leftovers", result.whyNotFaster === "leftovers" || result.failed > 0],
    ] as const) {
      if (holds) this.#count(name);
    }
    if (this.#hasOwnView(pod)) this.#count("ownViews");
    const isUnmarked = !world.setting.hasXattrs && this.#wasStateFull;
    const endsSweep = (mapping !== undefined || wasSweepOwed) && result.ownership?.action !== "skipped";
    this.#start(pod, {
      by: "volready",
      isEarly,
      endsSweep,
      isUnmarked,
      failedToUnmap: hadMapping && !mapping && result.failed > 0,
      missedEntries: this.#missedEntries(pod, result),
    });
  }

  /** One listing that fails is tried again. */
  #missedEntries(pod: Pod, { failures }: JobResult): boolean {
    return (
      this.#world.failedListings - pod.failedListingsBefore > 1 && failures.some(({ op }) => op === "readdir")
    );
  }

  #hasOwnView({ target }: Pod): boolean {
    const { mounts } = this.#world;
    return mounts.has(target) && mounts.get(target).mapping !== mounts.get(this.#stage)?.mapping;
  }

  /** kubelet walks the real tree, through the pod's mount. It cannot get past a listing that fails. */
  async #publishDirectly(pod: Pod): Promise<void> {
    const world = this.#world;
    const { entries } = world;
    world.mount(pod.target, this.#stage);
    const mount = world.mounts.get(pod.target);
    const group = groupOf(pod.kind);
    const rootGroup = through(mount, entries[0].gid);
    const walks =
      group !== undefined &&
      (pod.kind.policy === "Always" || rootGroup !== group || (entries[0].mode & 0o2770) !== 0o2770);
    if (walks && entries.some(({ failingListings }) => failingListings === Number.POSITIVE_INFINITY)) return;
    const keepsMapping = world.lastMapping?.endsWith(`>${rootGroup}`) && (group ?? rootGroup) === rootGroup;
    const losesMapping =
      ((world.lastMapping ?? mount.mapping) !== undefined && !keepsMapping) ||
      (world.wasEverMapped && world.mark?.includes("unsettled")) ||
      this.#pods.some((other) => this.#hasOwnView(other));
    if (walks) {
      for (const entry of entries.toReversed()) {
        if (!entry.isFrozen)
          world.change(entry, {
            gid: through(mount, group),
            mode: entry.mode | (entry.isDirectory ? 0o2770 : 0o660),
          });
      }
    }
    this.#count("byKubelet");
    this.#tell(() => `kubelet publishes ${pod.name} itself, and ${walks ? "walks" : "skips"}`);
    this.#oracle.suspectEveryone();
    pod.isDue = false;
    const isEarly = !walks && allowed.toTrustRoot(world.setting, world.mark);
    if (losesMapping)
      for (const other of this.#pods) other.isLockedOut ||= other === pod || other.phase === "running";
    if (losesMapping) this.#oracle.loseMapping();
    if (walks || pod.phase === "waiting") this.#start(pod, { by: "kubelet", hasWalked: walks, isEarly });
    else this.#oracle.abandon(pod.kind);
    if (losesMapping) this.#oracle.loseMapping();
  }

  #start(pod: Pod, how: Start): void {
    const mount = this.#world.mounts.get(pod.target);
    const isFirst = pod.phase === "waiting";
    pod.phase = "running";
    pod.isLockedOut ||= isFirst && this.#oracle.mayMisleadPod(pod.kind);
    this.#count("starts");
    const { setting, failedListings, entries } = this.#world;
    const mayFollowSweep = setting.idmap || setting.headStart || failedListings > 1;
    this.#oracle.start(pod.kind, { ...how, mayFollowSweep }, (id) => this.#seen(mount, entries[id]));
    if (this.#hasLostStage) this.#oracle.loseMapping();
    this.#judge();
    const label = labelOf(pod.kind);
    if (isFirst && label && !mount.context && !pod.kind.readOnly) this.#relabel(label);
  }

  #swept(pod: Pod, result: JobResult): void {
    pod.isAhead = false;
    this.#tell(() => `the sweep behind ${pod.name} ends: ${result.state}`);
    const isComplete = result.state !== "skipped" && !result.failures.some(({ op }) => op === "readdir");
    if (!isComplete && result.state === "failed") this.#oracle.suspectEveryone();
    if (!isComplete || result.ownership?.action === "skipped" || !result.ownership) return;
    const mount = this.#world.mounts.get(pod.target);
    if (this.#oracle.isOwed) this.#oracle.endOwing(true, (id) => this.#seen(mount, this.#world.entries[id]));
    this.#judge();
  }

  /** As containerd does at each start. */
  #relabel(label: string): void {
    for (const entry of this.#world.entries) {
      if (entry.label === label || entry.isFrozen) continue;
      this.#world.change(entry, { label });
      this.#oracle.touched(entry.id);
    }
  }

  #seen(mount: Mount, { id, isDirectory, uid, gid, mode }: Entry): Seen {
    return { id, isDirectory, uid, mode, gid: through(mount, gid) };
  }

  #act(step: Act): void {
    const world = this.#world;
    const able = this.#pods.filter(
      ({ phase, kind, isLockedOut }) => phase === "running" && !kind.readOnly && !isLockedOut,
    );
    const pod = pick(able, step.pod);
    const mount = pod && world.mounts.get(pod.target);
    const outcome = pod && act(world, pod.kind, mount, step);
    if (!outcome) return;
    const { entry, what } = outcome;
    this.#tell(() => `${pod.name} ${outcome.words} ${pathOf(entry)}`);
    if (what === "moved") {
      this.#oracle.moved(entry.id, outcome.from.id, entry.parent.id);
      return;
    }
    const isUnprotected =
      !pod.isKnown ||
      world.scheduler.now() < this.#latestTime ||
      (this.#wasStateFull && !world.setting.hasXattrs);
    this.#oracle.changed(
      this.#seen(mount, entry),
      what,
      entry.parent.id,
      isUnprotected && this.#isWalkOwed(),
    );
  }

  #judge(): void {
    const oracle = this.#oracle;
    const { entries, mounts } = this.#world;
    if (this.#world.wasUnmappedUnfinished) oracle.unmapUnfinished();
    this.#world.wasUnmappedUnfinished = false;
    for (const entry of entries) {
      const problem = oracle.whyTooWide(entry);
      if (problem) this.#fault ??= `${pathOf(entry)} ${problem}`;
    }
    for (const pod of this.#pods) {
      if (pod.phase !== "running") continue;
      pod.group ??= groupOf(pod.kind) ?? oracle.group ?? 0;
      pod.isLockedOut ||= oracle.mayHaveOtherGroup(pod.group);
      pod.isLockedOut ||= allowed.toStartUnmapped(pod.kind, this.#world.wasEverMapped, this.#world.mark);
      if (pod.isLockedOut || allowed.toLackMapping(pod.kind)) continue;
      for (const entry of entries) {
        const problem = oracle.whyDenied(pod.kind, this.#seen(mounts.get(pod.target), entry));
        if (problem) this.#fault ??= `for ${pod.name}, ${pathOf(entry)} ${problem}`;
      }
    }
  }
}

export async function play(
  { setting, steps }: History,
  coverage: Partial<Coverage> = {},
  story?: string[],
): Promise<string | undefined> {
  return new Node(new World(setting, new Scheduler()), coverage, story).play(steps);
}
