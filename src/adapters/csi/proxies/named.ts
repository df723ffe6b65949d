import type { Services } from "../../../core/services/services.ts";
import type { FsGroupPolicy, ProxyEntry } from "../../../platform/config/csi.ts";
import { socketPath } from "../../../platform/config/values.ts";
import type { Cause } from "../../../platform/schema/daemon.ts";
import { Serial } from "../../../platform/util/async.ts";
import { explanationOf, Refusal } from "../../../platform/util/errors.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import { isAtOrBelow } from "../../../platform/util/paths.ts";
import type { CrashLoop } from "../../attach/crash-loop.ts";
import { DriverSocket, entryAt } from "../../attach/driver-socket.ts";
import type { AttachRecords } from "../../attach/records.ts";
import type { CsiProxy } from "../proxy.ts";
import { Attachment } from "./attachment.ts";
import { driverCauses, type Front, type ProxyFactory } from "./front.ts";
import type { PluginRegistry } from "./registry.ts";

const policyPatienceMs = 10_000;
const policyRetryMs = 2000;
/** fsGroupPolicy can be edited since Kubernetes 1.29. */
const policyRefreshMs = 60_000;
/** A driver may start a moment after the daemon, and that is no news. */
const absenceMs = 5000;

interface NamedFrontParts {
  registry: PluginRegistry;
  records: AttachRecords;
  crashLoop: CrashLoop;
  createProxy: ProxyFactory;
  /** Whether an entry with `listen` serves this path. */
  isOwnSocket(path: string): boolean;
  services: Pick<Services, "log" | "cluster">;
}

/** A proxy with `driver`. It follows that driver through restarts, and attaches whenever it can serve. */
export class NamedFront implements Front {
  entry: ProxyEntry | undefined;
  readonly #parts: NamedFrontParts;
  readonly #steps = new Serial();
  readonly #createdAt = performance.now();
  #proxy: CsiProxy | undefined;
  #attachment: Attachment | undefined;
  #policy: FsGroupPolicy | undefined;
  #policyFailure: string | undefined;
  #readPolicyAt = 0;
  /** Why it is not attached. */
  #obstacle: string | undefined;

  constructor(
    readonly driver: string,
    parts: NamedFrontParts,
  ) {
    this.#parts = parts;
  }

  get isRegistered(): boolean {
    return this.#parts.registry.endpointOf(this.driver) !== undefined;
  }

  get isAttached(): boolean {
    return this.#attachment?.isServing ?? false;
  }

  get isReachable(): boolean {
    return this.#attachment?.isListening ?? false;
  }

  get isIdle(): boolean {
    return this.#proxy?.isIdle ?? true;
  }

  get isServing(): boolean | undefined {
    if (this.entry?.passthrough !== false || !(this.isRegistered || this.isAttached)) return undefined;
    return this.isAttached && this.#proxy?.isServing === true;
  }

  get lastingConnections(): number {
    return this.#attachment?.lastingConnections ?? 0;
  }

  configure(entry: ProxyEntry | undefined): void {
    this.entry = entry;
    this.#readPolicySoon();
    if (!entry && this.#proxy) this.#proxy.withdrawn = true;
    if (this.#attachment) this.#configureProxy(this.#attachment.socket);
  }

  /** Renews the lease. */
  beat(): void {
    try {
      this.#attachment?.beat();
    } catch (error) {
      this.#note(explanationOf(error));
    }
  }

  /** For a driver that has just registered. Its CSIDriver may be as new, so that is read again. */
  async attachAtOnce(): Promise<void> {
    if (!this.#attachment && performance.now() >= this.#readPolicyAt) this.#policy = undefined;
    this.#readPolicySoon();
    await Promise.all([this.#queueStep(), this.#readPolicy()]);
  }

  async reconcile(): Promise<void> {
    this.#proxy?.tick();
    if (!this.#steps.busy) await this.#queueStep();
    await this.#readPolicy();
  }

  /** A driver that is not on this node is no fault: one config serves nodes of every kind. */
  async causes(): Promise<Cause[]> {
    const { driver } = this;
    const socket = this.#parts.registry.endpointOf(driver);
    if (!this.entry || socket === undefined) return [];
    if (this.#attachment && this.#proxy && this.isAttached) {
      const { driver: upstream } = this.#attachment.socket;
      return (await Promise.all([this.#proxy.causes(socket), driverCauses(upstream, driver)])).flat();
    }
    const message = this.#obstacle ?? "about to attach";
    return [
      { cause: this.#attachment?.isDriverGone ? "silent-driver" : "not-attached", socket, driver, message },
    ];
  }

  /** Why a pod that came now would not be served. Of a driver that has yet to register, why it could not be attached. */
  async whyUnready(): Promise<string | undefined> {
    if (this.entry?.passthrough !== false) return undefined;
    if (this.isRegistered) return (await this.causes())[0]?.message;
    const { registry, records, crashLoop } = this.#parts;
    if (registry.isAsking) return "a registrar has yet to answer";
    if (records.detachRequested || !crashLoop.mayAttach) return "this daemon may not attach yet";
    if (this.entry.fsGroupPolicy ?? this.#policy) return undefined;
    return `the CSIDriver's fsGroupPolicy is not known (${this.#policyFailure ?? "no answer yet"})`;
  }

  end(): Promise<void> {
    return this.#steps.run(() => this.#endAttachment());
  }

  #queueStep(): Promise<void> {
    return this.#steps.run(() => this.#step()).catch((error) => this.#note(explanationOf(error)));
  }

  async #step(): Promise<void> {
    const { registry, records, crashLoop } = this.#parts;
    // A registrar may restart on its own, and its driver then stays where it was.
    const endpoint = registry.endpointOf(this.driver) ?? this.#attachment?.socket.endpoint;
    const isWanted = this.entry !== undefined && !records.detachRequested;
    if (this.#attachment && (!isWanted || this.#attachment.socket.endpoint !== endpoint)) await this.#leave();
    if (!this.entry) return;
    if (!isWanted) return this.#note("`volready detach` was run; `volready reload` attaches again");
    if (endpoint === undefined) {
      const isAbsent = !registry.isAsking && performance.now() - this.#createdAt > absenceMs;
      return isAbsent ? this.#note("no such driver is registered with kubelet on this node") : undefined;
    }
    if (!crashLoop.mayAttach) {
      const crashes = `the last ${crashLoop.crashes} daemons crashed while they were attached`;
      return this.#note(`${crashes}, so this one waits a while; \`volready reload\` attaches at once`);
    }

    const awaitsPolicy = !(this.entry.fsGroupPolicy ?? this.#policy ?? this.#policyFailure);
    if (awaitsPolicy) return;

    this.#attachment ??= this.#attachmentAt(endpoint);
    if (!this.#proxy || this.#attachment.socket.endpoint !== endpoint) return;
    crashLoop.noteAttach();
    await this.#attach(this.#attachment, this.#proxy);
  }

  async #attach(attachment: Attachment, proxy: CsiProxy): Promise<void> {
    const { socket } = attachment;
    // The guard has acted, and kubelet may have started pods for which walks are still running.
    if (socket.isHandedBack && !attachment.isDriverGone) await proxy.stopWalks();
    proxy.withdrawn = !this.entry;
    if (proxy.withdrawn) return;
    try {
      if (await attachment.attach()) {
        proxy.noteAttach();
        this.#parts.services.log.info(
          { driver: this.driver, endpoint: escapeName(socket.endpoint) },
          "attached",
        );
      }
      this.#obstacle = undefined;
    } finally {
      // While a driver restarts, kubelet reaches nobody, and so walks may go on.
      if (attachment.isServing) proxy.startWalks();
      else if (!attachment.isDriverGone && entryAt(socket.endpoint)?.isSocket()) await proxy.stopWalks();
    }
  }

  async #leave(): Promise<void> {
    if (this.#proxy) this.#proxy.withdrawn = true;
    const wasAttached = this.isAttached;
    if (!(await this.#attachment?.release())) return;
    if (wasAttached) this.#parts.services.log.info({ driver: this.driver }, "detached");
    if (this.isIdle) await this.#endAttachment();
  }

  async #endAttachment(): Promise<void> {
    const attachment = this.#attachment;
    this.#attachment = undefined;
    await attachment?.end();
  }

  #attachmentAt(endpoint: string): Attachment {
    const { registry, records, isOwnSocket } = this.#parts;
    const socket = new DriverSocket(endpoint);
    const refuse = (problem: string, remedy: string) => new Refusal("unsupported", problem, { remedy });
    if (isOwnSocket(endpoint)) {
      throw refuse("the registered path is another proxy's listen", "keep one of the two entries");
    }
    if (isAtOrBelow(endpoint, registry.directory)) {
      throw refuse("kubelet would take a second socket there for a plugin", "use listen and upstream");
    }
    if (!socketPath.safeParse(socket.proxy).success) {
      throw refuse("the registered path is relative, or too long to add to", "use listen and upstream");
    }
    const proxy = this.#configureProxy(socket);
    if (proxy) return new Attachment(records.of(endpoint), proxy, () => void this.#queueStep());
    throw new Refusal("unavailable", `the CSIDriver's fsGroupPolicy is not known (${this.#policyFailure})`, {
      remedy: "let volready get csidrivers, or give fsGroupPolicy in the config",
    });
  }

  #configureProxy({ proxy: listen, driver: upstream }: DriverSocket): CsiProxy | undefined {
    const fsGroupPolicy = this.entry?.fsGroupPolicy ?? this.#policy;
    if (!this.entry || !fsGroupPolicy) return undefined;
    const config = { ...this.entry, listen, upstream, fsGroupPolicy };
    this.#proxy ??= this.#parts.createProxy(config);
    this.#proxy.onPublished = () => this.#parts.crashLoop.notePublish();
    this.#proxy.configure(config);
    return this.#proxy;
  }

  #readPolicySoon(): void {
    if (this.#readPolicyAt < Number.POSITIVE_INFINITY) this.#readPolicyAt = 0;
  }

  /** It is read once before the driver registers, to attach at once. While the API server is away, the last answer stands. */
  async #readPolicy(): Promise<void> {
    const isDue = performance.now() >= this.#readPolicyAt;
    if (!isDue || !this.entry || this.entry.fsGroupPolicy || (this.#policy && !this.isRegistered)) return;
    this.#readPolicyAt = Number.POSITIVE_INFINITY;
    try {
      const { cluster } = this.#parts.services;
      this.#policy = await cluster.fsGroupPolicyOf(this.driver, AbortSignal.timeout(policyPatienceMs));
      if (this.#attachment) this.#configureProxy(this.#attachment.socket);
      else await this.#queueStep();
    } catch (error) {
      this.#policyFailure = explanationOf(error);
    }
    this.#readPolicyAt = performance.now() + (this.#policy ? policyRefreshMs : policyRetryMs);
  }

  #note(obstacle: string): void {
    if (obstacle !== this.#obstacle)
      this.#parts.services.log.warn({ driver: this.driver, cause: obstacle }, "not attached");
    this.#obstacle = obstacle;
  }
}
