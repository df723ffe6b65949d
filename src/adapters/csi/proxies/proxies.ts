// All of the daemon's proxies: started, changed by a reload, probed and stopped together.
import { setTimeout as sleep } from "node:timers/promises";
import type { Services } from "../../../core/services/services.ts";
import type { Tracker } from "../../../core/tracking/tracker.ts";
import { hasSockets, proxyName } from "../../../platform/config/csi.ts";
import type { Config } from "../../../platform/config/schema.ts";
import type { Sample } from "../../../platform/host/metrics.ts";
import { canonicalLabel, labelInPolicy } from "../../../platform/host/selinux.ts";
import type { Cause } from "../../../platform/schema/daemon.ts";
import { repeat, waitAtMost } from "../../../platform/util/async.ts";
import { explanationOf } from "../../../platform/util/errors.ts";
import { CrashLoop } from "../../attach/crash-loop.ts";
import { renewSeconds } from "../../attach/driver-socket.ts";
import { LeaseWatch } from "../../attach/lease-watch.ts";
import { AttachRecords } from "../../attach/records.ts";
import { registerCsiMetrics } from "../metrics.ts";
import { CsiProxy } from "../proxy.ts";
import { callsAtDrivers } from "../upstream.ts";
import { FixedFront } from "./fixed.ts";
import { type Front, type ProxyFactory, probeMs } from "./front.ts";
import { NamedFront } from "./named.ts";
import { PluginRegistry } from "./registry.ts";

/** Of the 30 s that systemd and kubelet give a process to stop. Cancelling jobs may take 5 more. */
const drainMs = 20_000;
/** How long a stop waits for walks that hold a publish. Longer ones are cancelled, and kubelet retries. */
const walkMs = 2000;
const pollMs = 50;

const gauges = [
  ["volready_csi_attached", "isAttached", "Whether kubelet reaches a named driver through the proxy."],
  [
    "volready_csi_driver_registered",
    "isRegistered",
    "Whether a named driver is registered with kubelet on this node.",
  ],
  [
    "volready_csi_serving",
    "isServing",
    "Whether volready sets the groups of a driver's pods. It is 0 while it stands aside or is not attached.",
  ],
  [
    "volready_csi_lasting_connections",
    "lastingConnections",
    "Connections to the proxy that clients keep open between calls, and lose when the daemon stops.",
  ],
] as const;

export class Proxies {
  readonly #services: Services;
  readonly #createProxy: ProxyFactory;
  readonly #registry: PluginRegistry;
  readonly #records: AttachRecords;
  /** For what an earlier daemon left attached, where there is no guard. */
  readonly #leases: LeaseWatch;
  readonly #crashLoop: CrashLoop;
  readonly #stopTicking: () => void;
  readonly #stopRenewing: () => void;
  /** By `listen` and by `driver`. A removed entry stays, so that its publisher is there if it comes back. */
  readonly #fixed = new Map<string, FixedFront>();
  readonly #named = new Map<string, NamedFront>();
  #hasStarted = false;
  #failure: string | undefined;

  constructor(services: Services, volumes: Tracker) {
    const { config, log } = services;
    const metricsFor = registerCsiMetrics(services.registry);
    this.#services = services;
    this.#createProxy = (config) =>
      new CsiProxy({ config, services, volumes, metrics: metricsFor(proxyName(config)) });
    this.#registry = new PluginRegistry(config.kubeletDir);
    this.#registry.onRegistered = async (driver) => this.#named.get(driver)?.attachAtOnce();
    this.#records = new AttachRecords(config.kubeletDir);
    this.#leases = new LeaseWatch(this.#records, "daemon", {
      handedBack: (endpoint) => log.warn({ endpoint }, "handed back a socket whose lease had run out"),
      failed: (_, error) => this.#failed(error),
    });
    this.#crashLoop = new CrashLoop(config.stateDir);
    this.#registerGauges();
    const failed = (error: unknown) => this.#failed(error);
    this.#stopTicking = repeat(1, async () => this.#tick(), failed);
    this.#stopRenewing = repeat(renewSeconds, async () => this.#renew(), failed);
  }

  /** Opens the sockets that `apply` will serve. If it throws a `Refusal`, nothing has changed. */
  async open({ csi = [] }: Config): Promise<void> {
    for (const { label } of csi) if (label && label !== "pod") labelInPolicy(canonicalLabel(label));
    try {
      for (const config of csi.filter(hasSockets)) {
        const front =
          this.#fixed.get(config.listen) ??
          new FixedFront(config.listen, this.#createProxy(config), this.#services.log);
        this.#fixed.set(config.listen, front);
        await front.open();
      }
    } catch (error) {
      for (const front of this.#fixed.values()) if (!front.entry) front.configure(undefined);
      throw error;
    }
  }

  /** For the start and for each reload, after `open`. */
  async apply({ csi = [] }: Config): Promise<void> {
    for (const { driver } of csi) if (driver && !this.#named.has(driver)) this.#addNamed(driver);
    const entryWith = (key: "listen" | "driver", value: string) => csi.find((entry) => entry[key] === value);
    for (const [listen, front] of this.#fixed) front.configure(entryWith("listen", listen));
    for (const [driver, front] of this.#named) front.configure(entryWith("driver", driver));

    if (this.#hasStarted) this.#crashLoop.clear();
    this.#hasStarted = true;
    if (this.#named.size > 0) await waitAtMost(probeMs, this.#attachNow());
  }

  async causes(): Promise<Cause[]> {
    return (await Promise.all(this.#fronts.map((front) => front.causes()))).flat();
  }

  /** What keeps the startup taint. A proxy with `listen` never does, since kubelet has no way past it. */
  async obstacles(): Promise<{ cause: string; isBinding: boolean }[]> {
    const found = [...this.#named.values()].map(async (front) => {
      const why = await front.whyUnready();
      return why ? [{ cause: `${front.driver}: ${why}`, isBinding: front.entry?.onFailure === "fail" }] : [];
    });
    return (await Promise.all(found)).flat();
  }

  /** Hands each driver back, and lets the calls in flight finish. Jobs must still run meanwhile. */
  async drain(): Promise<void> {
    const deadline = performance.now() + drainMs;
    // A guard that is told to stop too then hands the sockets back at once, before both are killed.
    this.#stopRenewing();
    this.#crashLoop.clear();
    for (const front of this.#fronts) front.configure(undefined);
    let activeAt = performance.now();
    while (performance.now() < deadline) {
      for (const front of this.#named.values()) void front.reconcile();
      const isReachable = this.#fronts.some((front) => front.isReachable);
      if (!isReachable && this.#isIdle) return;
      if (isReachable || callsAtDrivers.size > 0) activeAt = performance.now();
      if (performance.now() - activeAt > walkMs) return;
      await sleep(pollMs);
    }
    this.#services.log.warn("a driver has not answered in time; its calls are dropped");
  }

  /** Once jobs are cancelled, so that the publishes which they held are answered first. */
  async end(): Promise<void> {
    for (let waited = 0; !this.#isIdle && waited < 10; waited++) await sleep(pollMs);
    this.#stopTicking();
    await Promise.all(this.#fronts.map((front) => front.end().catch((error) => this.#failed(error))));
    if (this.#named.size > 0) this.#records.removeIfEmpty();
  }

  get #fronts(): Front[] {
    return [...this.#fixed.values(), ...this.#named.values()];
  }

  get #isIdle(): boolean {
    return this.#fronts.every((front) => front.isIdle);
  }

  #addNamed(driver: string): void {
    const front = new NamedFront(driver, {
      registry: this.#registry,
      records: this.#records,
      crashLoop: this.#crashLoop,
      createProxy: this.#createProxy,
      isOwnSocket: (path) => this.#fixed.get(path)?.isReachable ?? false,
      services: this.#services,
    });
    this.#named.set(driver, front);
  }

  async #attachNow(): Promise<void> {
    try {
      this.#records.detachRequested = false;
    } catch (error) {
      this.#failed(error);
    }
    await this.#scan();
    await Promise.all(this.#fronts.map((front) => front.reconcile()));
  }

  #tick(): void {
    for (const front of this.#fronts) void front.reconcile();
    if (this.#named.size > 0) void this.#scan();
  }

  #scan(): Promise<void> {
    this.#registry.follow(() => void this.#scan());
    return this.#registry.scan().catch((error) => this.#failed(error));
  }

  /** Waits for nothing, since leases must be renewed whatever else is slow. */
  #renew(): void {
    for (const front of this.#named.values()) front.beat();
    if (this.#named.size > 0) this.#leases.check();
  }

  #registerGauges(): void {
    for (const [name, field, help] of gauges) {
      this.#services.registry.gauges(name, help, ["driver"], () =>
        this.#fronts.flatMap(({ entry, [field]: value }): Sample[] =>
          entry && value !== undefined ? [[{ driver: proxyName(entry) }, Number(value)]] : [],
        ),
      );
    }
  }

  #failed(error: unknown): void {
    const cause = explanationOf(error);
    if (cause !== this.#failure)
      this.#services.log.error({ cause }, "cannot look after the drivers' sockets");
    this.#failure = cause;
  }
}
