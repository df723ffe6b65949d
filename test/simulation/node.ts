// Plays one history: the pods, the faults and the daemon's lives, on one set of edges. The oracle judges each step.
import { act, modeFor, pick } from "./acts.ts";
import { ApiServer } from "./edges/api-server.ts";
import { Clock, drained, isCall } from "./edges/clock.ts";
import { current } from "./edges/current.ts";
import { pathOf, swapped } from "./edges/disk.ts";
import { Driver, type Reply } from "./edges/driver.ts";
import { Kernel, type Mount } from "./edges/kernel.ts";
import type { Act, History, PodKind, Setting, Step } from "./history.ts";
import type { Host } from "./host.ts";
import { Kubelet, stagingPath } from "./kubelet.ts";
import { beginHistory } from "./modules/globals.ts";
import { Oracle, type Tally } from "./oracle.ts";
import { describe, type Pod, type Start } from "./pod.ts";
import { Runtime } from "./runtime.ts";
import { assemble, configOf, type Daemon, logOf } from "./wiring.ts";

/** Longer than the daemon's pause before it tries a busy tree again. */
const restMs = 300;
/** Longer than any of the daemon's timers that a waiting pod may depend on. */
const patienceSeconds = 200;
const mostEvents = 50_000;

export interface Telling {
  story: string[];
  /** Adds the daemon's log to the story. */
  hasLog?: boolean;
}

class Node implements Host {
  readonly clock: Clock;
  readonly kernel: Kernel;
  readonly oracle: Oracle;
  /** As the last reload left it. */
  setting: Setting;
  pods: Pod[] = [];
  attachedAt = 0;
  readonly #driver: Driver;
  readonly #api: ApiServer;
  readonly #agent: Kubelet | Runtime;
  readonly #telling: Telling | undefined;
  /** `parts` is absent while it starts. */
  #daemon: { isAttached: boolean; parts?: Daemon } | undefined;
  #isDetached = false;
  #lastMount: Partial<Pick<Mount, "mapping"> & Start> = {};
  #scheduled = 0;
  #starts = 0;
  #events = 0;

  /** Without a `telling` nothing is put into words, which is several times faster. */
  constructor(setting: Setting, tally: Tally, telling?: Telling) {
    this.setting = setting;
    this.#telling = telling;
    this.clock = new Clock(setting.timing);
    this.kernel = new Kernel(setting, this.clock);
    this.#driver = new Driver(this.kernel, setting);
    this.#api = new ApiServer(this.clock, setting);
    this.#agent = setting.source === "nri" ? new Runtime(this) : new Kubelet(this);
    this.oracle = new Oracle(this, tally);
    this.kernel.watcher = this.oracle;
    const fail = (fault: string) => this.oracle.fail(fault);
    Object.assign(current, {
      clock: this.clock,
      kernel: this.kernel,
      driver: this.#driver,
      api: this.#api,
      fail,
    });
    beginHistory();
  }

  get route(): object {
    return this.#daemon?.isAttached ? this.#daemon : this.#driver;
  }

  get plugin(): Daemon["plugin"] {
    return this.#daemon?.parts?.plugin;
  }

  get isApiServerWell(): boolean {
    return this.#api.health === "well" || this.#api.health === "stale watch";
  }

  get isAttached(): boolean {
    return this.route === this.#daemon && !this.setting.passthrough;
  }

  get isWatchStale(): boolean {
    return this.#api.health === "stale watch";
  }

  tell(words: () => string): void {
    this.#telling?.story.push(words());
  }

  dial(method: string, request: Buffer, signal: AbortSignal, reply: (reply: Reply) => void): void {
    if (this.route === this.#daemon) this.#daemon.parts.serve(method, request, signal, reply);
    else
      void this.clock.call(
        () => signal.aborted || reply(this.#driver.answer(method, request)),
        5,
        "node's call",
      );
  }

  start(pod: Pod, mount: Mount | undefined, how: Start): void {
    const kubelets = how.by === "kubelet" ? `, which ${how.hasWalked ? "walked" : "skipped"}` : "";
    const view = mount?.mapping ? `, mapped ${JSON.stringify(mount.mapping)}` : "";
    this.tell(
      () =>
        `${pod.name} starts, served by ${how.by}${kubelets}${view}${this.kernel.context ? `, context ${this.kernel.context}` : ""}`,
    );
    if (!mount) {
      this.oracle.fail(`${pod.name} starts on a bare directory`);
      return;
    }
    Object.assign(pod, { phase: "running", mount: { ...mount }, startedAt: this.clock.now });
    this.#lastMount = { ...mount, ...how };
    this.#starts++;
    this.#api.put(pod.name, pod.kind, pod.startedAt);
    this.oracle.beforeRelabel(pod, how);
    this.#relabel(pod, how);
    this.oracle.started(pod, how);
    // The driver has taken its socket, and the daemon's walk for an earlier try may be still to come.
    const wasAskedFor = (each: Pod): boolean =>
      (each === pod || each.phase === "waiting") &&
      this.oracle.exceptions.waitOf(each).routes.has(this.#daemon);
    if (how.by === "kubelet" && !this.#isDetached && !this.setting.passthrough && this.pods.some(wasAskedFor))
      this.oracle.waivers.overlapped();
    this.#judge();
  }

  republished(pod: Pod, how: Start): void {
    this.tell(() => `${pod.name} is published again, by ${how.by}${how.hasWalked ? ", which walked" : ""}`);
    this.oracle.republished(pod, how);
  }

  gone(pod: Pod): void {
    this.pods = this.pods.filter((other) => other !== pod);
    this.#api.remove(pod.name);
    this.oracle.gone(pod);
  }

  /** Resolves with the first way in which a promise is broken. */
  async play(steps: Step[]): Promise<string | undefined> {
    this.#startDaemon();
    await this.#run(() => this.#daemon.parts !== undefined);
    for (const step of steps) await this.#take(step);

    // Once the faults stop, every pod starts, every sweep ends, a skip is not false, and no mount is left.
    await this.#take({ does: "heal" });
    await this.#startAll();
    const group = this.oracle.volumesGroup;
    await this.#deleteAll();
    if (group !== undefined && !this.setting.forbidsPaths) {
      const level = this.setting.labelBy && "s0:c1";
      await this.#take({
        does: "schedule",
        pod: { user: 1002, namesUser: true, fsGroup: group, policy: "OnRootMismatch", level },
      });
      await this.#startAll();
    }
    return this.oracle.fault;
  }

  /** Returns whether `isDone` came to hold. */
  async #beWaitedFor(isDone: () => boolean, seconds = patienceSeconds): Promise<boolean> {
    await this.#take({ does: "settle" });
    if (isDone() || this.oracle.fault) return true;
    const deadline = this.clock.elapsed + seconds * 1000;
    await this.#run(() => isDone() || this.clock.elapsed > deadline);
    await this.#take({ does: "settle" });
    return isDone();
  }

  async #startAll(): Promise<void> {
    const waiting = () => this.pods.find(({ phase }) => phase === "waiting");
    const holder = () =>
      waiting() ? this.pods.findIndex((pod) => this.oracle.mayWaitFor(waiting(), pod)) : -1;
    while (!this.oracle.fault) {
      const isOver = await this.#beWaitedFor(() => !waiting() || holder() >= 0);
      if (!isOver && !this.oracle.mayWaitForGood) this.oracle.fail(`${waiting().name} never starts`);
      if (!isOver || !waiting()) return;
      await this.#take({ does: "delete", pod: holder() });
    }
  }

  async #deleteAll(): Promise<void> {
    while (this.pods.some(({ phase }) => phase !== "leaving") && !this.oracle.fault)
      await this.#take({ does: "delete", pod: this.pods.findIndex(({ phase }) => phase !== "leaving") });
    if (!(await this.#beWaitedFor(() => !this.#agent.hasWork)))
      this.oracle.fail("the volume is never unmounted");
    for (const path of this.kernel.mounts.keys()) this.oracle.fail(`a mount is left at ${path}`);
  }

  /** Lets events happen until `isDone` holds. With `untilRest`, also until no work is left. Counts the calls. */
  async #run(isDone: (calls: number) => boolean, untilRest = false): Promise<boolean> {
    const { clock, oracle } = this;
    let activeAt = clock.elapsed;
    for (let calls = 0; !isDone(calls) && !oracle.fault; ) {
      const { next } = clock;
      if (!next || (untilRest && next.at > activeAt + restMs && !this.#agent.isBusy && !clock.hasCalls))
        return true;
      if (++this.#events > mostEvents) oracle.fail("the daemon never comes to rest");
      if (isCall(next)) {
        calls++;
        activeAt = next.at;
      }
      clock.runNext();
      await drained();
    }
    return false;
  }

  async #take(step: Step): Promise<void> {
    const { clock, kernel } = this;
    if (this.oracle.fault) return;
    if (step.does === "settle" || step.does === "wait") {
      const count = () => (step.for === "start" ? this.#starts : kernel.counts[step.for]);
      const before = count();
      this.#agent.retryNow();
      this.#agent.reconcile();
      await drained();
      let isAtRest = step.for ? await this.#run(() => count() > before, true) : false;
      isAtRest ||= await this.#run((calls) => calls >= step.calls, true);
      this.tell(() =>
        isAtRest
          ? "the node comes to rest"
          : `a moment passes${kernel.walks.size > 0 ? ", and a walk is under way" : ""}`,
      );
      if (isAtRest && this.isAttached) this.oracle.waivers.atRest();
    } else if (step.does === "pass") {
      const until = clock.elapsed + step.seconds * 1000;
      clock.after(step.seconds * 1000, "node's timer", () => {});
      await this.#run(() => clock.elapsed >= until);
      this.tell(() => `${step.seconds} s pass`);
    } else {
      // The kernel's clock for files is coarse, so no deed of a pod's falls into the same tick as another event.
      clock.elapsed += 12;
      this.#do(step);
      clock.elapsed += 12;
      this.oracle.exceptions.look();
      this.#agent.reconcile();
      await drained();
    }
    this.#judge();
  }

  #judge(): void {
    const { kernel } = this;
    if (this.#agent.isUnstaged && kernel.mounts.has(stagingPath))
      this.oracle.fail("the volume is mounted again after its unstage");
    this.oracle.judge();
    const lineOf = (entry) =>
      `${pathOf(entry)} ${entry.mode.toString(8)} ${entry.uid}:${entry.gid}${entry.label ? ` ${entry.label.split(":").at(-1)}` : ""}`;
    const xattrs = () => (this.#telling.hasLog ? ` ${JSON.stringify([...kernel.volume.xattrs])}` : "");
    this.tell(() => `    ${kernel.volume.entries.map(lineOf).join(", ")}${xattrs()}`);
  }

  #do(step: Step) {
    const { kernel, clock, oracle } = this;
    const { volume } = kernel;
    const directories = () =>
      volume.entries.filter(({ isDirectory, isImmutable }) => isDirectory && !isImmutable);
    const isCsi = this.setting.source === "csi";
    switch (step.does) {
      case "restore": {
        // A backup tool's pod sees the volume as the last pod did, which is unclear while the next may get a mapping.
        if (oracle.waivers.mayMap && this.#starts > 0 && this.pods.some(({ phase }) => phase === "waiting"))
          return;
        // It is also unclear once kubelet alone has served a volume that was mapped.
        if (oracle.exceptions.wasMapped && this.#lastMount.by === "kubelet") return;
        const { isDirectory } = step;
        const { mapping } = this.#lastMount;
        const seen = {
          isDirectory,
          uid: step.uid,
          gid: step.gid,
          mode: modeFor(isDirectory, step.mode),
          label: undefined,
        };
        const onDisk = {
          ...seen,
          uid: swapped(seen.uid, mapping?.owner),
          gid: swapped(seen.gid, mapping?.group),
        };
        const entry = volume.add(pick(directories(), step.at), onDisk);
        oracle.restored(entry, seen);
        return this.tell(() => `root restores ${pathOf(entry)}`);
      }
      case "schedule":
        return this.#schedule(step.pod);
      case "delete":
        return this.#delete(pick(this.pods, step.pod));
      case "make":
      case "chmod":
      case "chgrp":
      case "rename":
        return this.#act(step);
      case "make immutable": {
        const entry = pick(volume.entries.slice(1), step.at);
        if (!entry || entry.isImmutable) return;
        volume.change(entry, { isImmutable: true });
        oracle.flagged(entry);
        return this.tell(() => `root makes ${pathOf(entry)} immutable`);
      }
      case "break listing":
      case "fail one listing": {
        const entry = pick(directories().slice(1), step.at);
        if (!entry) return;
        entry.failingListings = step.does === "break listing" ? Number.POSITIVE_INFINITY : 1;
        return this.tell(
          () => `${step.does === "break listing" ? "every" : "the next"} listing of ${pathOf(entry)} fails`,
        );
      }
      case "step clock":
        clock.step(step.seconds * 1000);
        oracle.waivers.hasClockGoneBack ||= step.seconds < 0;
        return this.tell(() => `the clock steps by ${step.seconds} s`);
      case "restart container": {
        // containerd writes every label again, whatever the root has.
        const pod = this.pods.findLast(({ phase, kind }) => phase === "running" && !kind.readOnly);
        if (!pod?.label || kernel.context || volume.root.label !== pod.label) return;
        // Two relabels at once leave the tree mixed, with volready or without.
        if (this.pods.some(({ phase, label }) => phase === "waiting" && label !== pod.label)) return;
        for (const entry of volume.entries)
          if (!entry.isImmutable) volume.change(entry, { label: pod.label });
        oracle.relabelledAgain(pod.label);
        return this.tell(() => `the runtime relabels every entry for ${pod.name}`);
      }
      case "restart kubelet":
        this.tell(() => (isCsi ? "kubelet restarts" : "the runtime lists its pods again"));
        return this.#agent.restart();
      case "restart driver": {
        const daemon = this.#daemon;
        if (!isCsi) return;
        this.#driver.restart();
        this.tell(() => "the driver restarts, and takes its socket");
        if (!daemon?.isAttached) return;
        daemon.isAttached = false;
        return clock.after(1000 * clock.random(), "daemon's call", () => this.#attach());
      }
      case "detach": {
        const daemon = this.#daemon;
        if (!isCsi || !daemon?.isAttached || this.#agent.isBusy) return;
        this.#isDetached = true;
        return daemon.parts.handBack().then(() => {
          daemon.isAttached = false;
          if (!this.#isDetached) this.#attach();
          this.tell(() => "the daemon hands the socket back");
        });
      }
      case "reload":
        if (!isCsi) return;
        this.setting = { ...this.setting, ...step.to };
        oracle.waivers.reloaded();
        oracle.exceptions.look(true);
        this.tell(
          () =>
            `the config changes: ${Object.entries(step.to).map(([key, value]) => `${key} ${value ?? "off"}`)}`,
        );
        return this.#daemon?.parts?.reload(configOf(this.setting));
      case "kill daemon":
        return this.#killDaemon();
      case "restart daemon":
        this.#killDaemon();
        return this.#startDaemon();
      case "start daemon":
        return this.#startDaemon();
      case "trouble API server":
        this.#api.health = step.health;
        return this.tell(() => `the API server: ${step.health}`);
      case "fill state directory":
        kernel.isStateFull = true;
        return this.tell(() => "the state directory fills up");
      case "refuse mappings":
        kernel.refusesMappings = true;
        return this.tell(() => "the kernel refuses to map a mount");
      case "heal":
        for (const entry of volume.entries) {
          entry.failingListings = 0;
          if (!entry.isImmutable) continue;
          volume.change(entry, { isImmutable: false });
          oracle.flagged(entry);
        }
        kernel.isStateFull = kernel.refusesMappings = false;
        this.#api.health = "well";
        this.#api.notify();
        if (this.setting.passthrough) this.#do({ does: "reload", to: { passthrough: false } });
        this.tell(() => "every fault ends");
        return this.#startDaemon();
    }
  }

  #killDaemon(): void {
    const daemon = this.#daemon;
    if (!daemon) return;
    this.#daemon = undefined;
    this.oracle.waivers.daemonDied();
    for (const edge of [this.clock, this.kernel, this.#api]) edge.forgetDaemon();
    this.tell(() => "the daemon dies");
    this.#agent.lost(daemon);
  }

  #startDaemon(): void {
    const wasDetached = this.#isDetached;
    this.#isDetached = false;
    if (this.#daemon && wasDetached) this.#attach();
    if (this.#daemon) return;
    const daemon = { isAttached: false, parts: undefined };
    const { setting } = this;
    this.#daemon = daemon;
    const tell = this.#telling?.hasLog ? (line: string) => this.tell(() => `  log: ${line}`) : undefined;
    void assemble(configOf(setting), logOf(tell), daemon).then(async (parts) => {
      if (setting !== this.setting) await parts.reload(configOf(this.setting));
      daemon.parts = parts;
      this.#attach();
    });
  }

  #attach(): void {
    const daemon = this.#daemon;
    if (!daemon.parts || this.#isDetached) return;
    daemon.isAttached = true;
    this.attachedAt = this.clock.now;
    if (this.#scheduled > 0) this.tell(() => "the daemon is attached");
    if (daemon.parts.plugin) this.#agent.restart();
    else daemon.parts.attach();
  }

  #schedule(kind: PodKind): void {
    const name = `pod${++this.#scheduled}`;
    const { labelBy, storage } = this.setting;
    const level = kind.level ?? `s0:c${100 + this.#scheduled}`;
    const label =
      labelBy && storage !== "no xattrs" ? `system_u:object_r:container_file_t:${level}` : undefined;
    const pod: Pod = { name, kind, label, phase: "waiting" };
    this.pods.push(pod);
    this.#api.put(name, kind);
    this.oracle.arrived(pod);
    this.tell(() => `${name} is scheduled: ${describe(kind)}`);
  }

  #delete(pod: Pod | undefined): void {
    if (!pod || pod.phase === "leaving") return;
    pod.phase = "leaving";
    this.#api.put(pod.name, pod.kind, pod.startedAt, true);
    this.tell(() => `${pod.name} is deleted`);
    this.#agent.deleted(pod);
  }

  /** As CRI-O does where it may skip. */
  #relabel({ label, kind }: Pod, { by }: Start): void {
    const { volume, context } = this.kernel;
    if (!label || kind.readOnly || context || volume.root.label === label) return;
    for (const entry of volume.entries) if (!entry.isImmutable) volume.change(entry, { label });
    const hasRival = this.pods.some((other) => other.phase === "waiting" && other.label !== label);
    this.oracle.waivers.relabelled(by === "kubelet" || hasRival);
  }

  #act(step: Act): void {
    const able = this.pods.filter(
      (pod) => pod.phase === "running" && !pod.kind.readOnly && this.oracle.mayAct(pod),
    );
    const pod = pick(able, step.pod);
    const outcome = pod && act(this.kernel, pod, step);
    if (!outcome) return;
    this.tell(() => `${pod.name} ${outcome.words} ${pathOf(outcome.entry)}`);
    this.oracle.acted(pod, outcome);
  }
}

export const play = (
  { setting, steps }: History,
  tally: Tally = {},
  telling?: Telling,
): Promise<string | undefined> => new Node(setting, tally, telling).play(steps);
