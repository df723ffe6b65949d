// The node on which a script plays: its volume, its pods and the daemon's lives. Every call takes its mean time.
import { driverName } from "../edges/api-server.ts";
import { Clock } from "../edges/clock.ts";
import { current } from "../edges/current.ts";
import type { Entry } from "../edges/disk.ts";
import { Kernel, sharedDisk } from "../edges/kernel.ts";
import { type PodKind, plainSetting, type Setting } from "../history.ts";
import { beginHistory } from "../modules/globals.ts";
import { assemble, configFrom, type Daemon } from "../wiring.ts";
import { AddonTap } from "./addon.ts";
import { ScriptedApiServer, ScriptedDriver } from "./cluster.ts";
import { inWords, storedRecords, type Transcript } from "./transcript.ts";

export interface Given {
  /** Keys of the proxy's entry, of the `nri` section in its place, and of the config itself. */
  csi?: object;
  nri?: object;
  config?: object;
  /** The proxy has `listen` and `upstream`, and the config has no `kubernetes` section. */
  hasNoCluster?: boolean;
  node?: Partial<Setting>;
  /** The group that kubelet has given the volume. Without it the volume is new. */
  preparedFor?: number;
}

export interface ScriptPod {
  name: string;
  kind: PodKind;
  startedAt?: number;
}

function configOf({ csi, nri, config, hasNoCluster }: Given) {
  const sockets = {
    listen: "/proxy.sock",
    upstream: "/driver.sock",
    fsGroupPolicy: "File",
    policy: "OnRootMismatch",
  };
  const entry = { ...(hasNoCluster ? sockets : { driver: driverName, policy: "pod" }), ...csi };
  const allowedPaths = [`${sharedDisk}/*`, "/var/lib/kubelet/pods/*/volumes/*/*"];
  return configFrom({
    kubernetes: hasNoCluster ? undefined : { nodeName: "node" },
    allowedPaths,
    ...(nri ? { nri: { storageClasses: ["class"], ...nri } } : { csi: [entry] }),
    ...config,
  });
}

export class Rig {
  readonly clock = Object.assign(new Clock(0), { random: () => 0.5 });
  readonly transcript: Transcript;
  readonly setting: Setting;
  readonly kernel: Kernel;
  readonly api: ScriptedApiServer;
  readonly driver: ScriptedDriver;
  readonly addon: AddonTap;
  /** The volume has a private directory of user 1000, and a file of root's. */
  readonly directory: Entry;
  readonly file: Entry;
  /** Absent while the daemon is dead. */
  daemon: Daemon | undefined;
  isAttached = false;
  #given: Given;
  #pods = 0;

  constructor(given: Given, transcript: Transcript) {
    const { clock } = this;
    const { preparedFor: gid = 0 } = given;
    const isNri = given.nri ? ({ source: "nri", storage: "directory" } as const) : {};
    this.#given = given;
    this.transcript = transcript;
    this.setting = { ...plainSetting, rootMode: gid ? 0o2775 : 0o755, ...isNri, ...given.node };
    this.kernel = new Kernel(this.setting, clock);
    this.kernel.watcher = new Proxy({}, { get: () => () => {} });
    this.api = Object.assign(new ScriptedApiServer(clock, this.setting), {
      transcript,
      isUnconfigured: given.hasNoCluster,
    });
    this.driver = Object.assign(new ScriptedDriver(this.kernel, this.setting), { transcript });
    this.addon = new AddonTap(transcript);

    const { volume } = this.kernel;
    volume.root.gid = gid;
    this.directory = volume.add(volume.root, {
      isDirectory: true,
      uid: 1000,
      gid,
      mode: gid ? 0o2770 : 0o700,
    });
    this.file = volume.add(volume.root, { isDirectory: false, uid: 0, gid, mode: gid ? 0o664 : 0o644 });
    clock.elapsed = 100;
    const { kernel, driver, api } = this;
    Object.assign(current, {
      clock,
      kernel,
      driver,
      api,
      fail: (fault) => transcript.step(`FAULT: ${fault}`),
    });
    beginHistory();
  }

  /** Tells the reader what the script has just done to the node. */
  say(words: string): void {
    this.transcript.step(words);
  }

  pass(seconds: number): Promise<void> {
    if (seconds >= 1) this.say(`${seconds} s pass`);
    return new Promise((resolve) => this.clock.after(seconds * 1000, "node's timer", resolve));
  }

  /** Of user 1000, with fsGroup 2000 and OnRootMismatch, unless `traits` say otherwise. */
  async pod(traits: Partial<PodKind> & { about?: string } = {}): Promise<ScriptPod> {
    const kind = {
      user: 1000,
      namesUser: true,
      fsGroup: 2000,
      otherGroup: 2000,
      policy: "OnRootMismatch",
      ...traits,
    };
    const pod = { name: `pod${++this.#pods}`, kind };
    const { about, edit: _, ...told } = traits;
    const words = [about, ...Object.entries(told).map(([key, value]) => `${key} ${value ?? "none"}`)].filter(
      Boolean,
    );
    if (words.length > 0) this.say(`${pod.name}: ${words.join(", ")}`);
    this.api.put(pod.name, kind);
    await this.pass(0.01);
    return pod;
  }

  noteRunning(pod: ScriptPod): void {
    pod.startedAt ??= this.clock.now;
    this.api.put(pod.name, pod.kind, pod.startedAt);
  }

  async start(): Promise<void> {
    this.daemon = await assemble(configOf(this.#given), this.transcript.log, this);
    await this.attach();
  }

  async attach(): Promise<void> {
    this.isAttached = true;
    this.daemon.attach?.();
    await this.pass(0.1);
  }

  async handBack(): Promise<void> {
    const done = this.transcript.step("the daemon hands the socket back");
    await this.daemon.handBack();
    this.isAttached = false;
    done("done");
  }

  kill(): void {
    this.say("the daemon dies");
    this.daemon = undefined;
    this.isAttached = false;
    for (const edge of [this.clock, this.kernel, this.api]) edge.forgetDaemon();
  }

  restart(): Promise<void> {
    if (this.daemon) this.kill();
    this.say("a daemon starts");
    return this.start();
  }

  async reload(change: Pick<Given, "csi" | "config">): Promise<void> {
    this.say(`reload with ${inWords(change)}`);
    this.#given = { ...this.#given, ...change, csi: { ...this.#given.csi, ...change.csi } };
    await this.daemon?.reload(configOf(this.#given));
  }

  /** As `volready prepare --socket` asks. */
  async request(request: object, options: object = {}): Promise<void> {
    const done = this.transcript.step(`request with ${inWords({ ...request, ...options })}`);
    const submission = { kind: "prepare", request, caller: { door: "api" }, ...options };
    const finished = this.daemon.services.walks.submit(submission).then((job) => job.finished);
    done(await finished.then(({ state }) => state, String));
    await this.pass(0.01);
  }

  /** Adds the volume and its record to the transcript. */
  show(): void {
    this.transcript.volume(this.kernel);
    this.transcript.record(this.kernel);
    // What is not stored would be a leak if it stayed.
    for (const { pods } of this.daemon?.services.records.from(driverName) ?? []) {
      const waiting = [...pods.values()].filter(({ state }) => state.is === "waiting").map(({ id }) => id);
      if (waiting.length > 0) this.transcript.effect("record", `in memory, ${waiting.join(" and ")} waiting`);
    }
  }

  /** Adds what the record says that the pod asks of the volume, less the usual. */
  showPlan({ name }: ScriptPod): void {
    const stored = storedRecords(this.kernel)
      .flatMap(({ pods }) => pods)
      .find(({ id }) => id.includes(`/${name}/`));
    const { request, start, pod, users, access, size } = stored?.plan ?? {};
    const facts = {
      ...start,
      ...request,
      size,
      pod: start && (pod ? `${pod.name}/${pod.claim ?? "no claim"}` : "unknown"),
      users: users ? `${users}` || "none" : start && "any",
      containers: start && (access?.containers.map((each) => each.name).join() ?? "unknown"),
      getsNewLevel: this.setting.labelBy && start?.getsNewLevel,
      allowOutsideLinks: request?.group !== undefined && !request.allowOutsideLinks && "no",
    };
    const usual = [request?.path, `${name}/claim`, "1000", "app", false, "off"];
    const unusual = Object.entries(facts).filter(
      ([, value]) => !usual.includes(value) && value?.length !== 0,
    );
    this.say(`  plan: ${stored ? inWords(Object.fromEntries(unusual)) : "none"}`);
  }
}
