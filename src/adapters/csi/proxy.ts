// Serves kubelet's calls for one driver. It outlives reloads and sockets.

import { needsPods, type ProxyConfig, proxyName, readsPods } from "../../platform/config/csi.ts";
import { NoKubeconfig } from "../../platform/kubernetes/unreadable.ts";
import type { Cause } from "../../platform/schema/daemon.ts";
import { waitAtMost } from "../../platform/util/async.ts";
import { explanationOf } from "../../platform/util/errors.ts";
import { gapMs } from "../attach/driver-socket.ts";
import { stage } from "./capabilities.ts";
import type { ProxyContext } from "./context.ts";
import { status } from "./grpc.ts";
import { nodeMethods, type PublishRequest, readPublish, readVolume } from "./messages.ts";
import { methodName } from "./metrics.ts";
import { labelsByMount, mapsMounts } from "./plan.ts";
import { Publisher, stopWalksMs } from "./publish/publisher.ts";
import { Upkeep } from "./publish/upkeep.ts";
import { finish, type Interceptor, intercept, relay } from "./relay.ts";
import type { CallHandler, CutReason, IncomingCall } from "./server.ts";
import { type Hindrance, Standing } from "./standing.ts";
import { answerStats } from "./stats.ts";
import { type Answer, askDriver, type Call, ownAnswer } from "./upstream.ts";

const probeMs = 3000;
const warnEveryMs = 10_000;
const internalError = "an internal error; see the daemon's log";

/** The path that kubelet dials. It may stop leading to the proxy. */
export interface Endpoint {
  readonly isAttached: boolean;
  /** True if it will lead here for a while yet. */
  renew(): boolean;
}

export class CsiProxy {
  /** Set before the socket is handed back. No capability is then added, and publishes are still served. */
  withdrawn = false;
  /** Called for each publish that succeeds. */
  onPublished = (): void => {};
  readonly #context: ProxyContext;
  readonly #publisher: Publisher;
  readonly #upkeep: Upkeep;
  readonly #interceptors: Map<string, Interceptor>;
  readonly #standing = new Standing(() => performance.now());
  #passthrough: boolean;
  #offeredAt = Number.NEGATIVE_INFINITY;
  #warnedAt = Number.NEGATIVE_INFINITY;
  #hasPublished = false;
  #isReached = false;
  #wasServing = true;
  #calls = 0;

  constructor(context: ProxyContext) {
    this.#context = context;
    this.#passthrough = context.config.passthrough;
    this.#upkeep = new Upkeep(context);
    this.configure(context.config);
    this.#publisher = new Publisher(context);
    this.#interceptors = new Map<string, Interceptor>([
      [nodeMethods.stage, (call) => stage(context.config, call)],
      [nodeMethods.unstage, (call) => this.#publisher.stages.unstage(call)],
      [nodeMethods.publish, (call) => this.#publish(call)],
      [nodeMethods.unpublish, (call) => this.#unpublish(call)],
      [nodeMethods.stats, (call) => answerStats(context, call)],
    ]);
  }

  /** False once pods have been hindered for too long, whether kubelet then walks or they wait. */
  get isServing(): boolean {
    return !this.#standing.reason;
  }

  get isIdle(): boolean {
    return this.#calls === 0;
  }

  /** Whether kubelet may have heard VOLUME_MOUNT_GROUP, and have its publish still to come. */
  get isReliedOn(): boolean {
    return performance.now() - this.#offeredAt < gapMs;
  }

  /** Also for when it is not known what kubelet has heard, as after a crash. */
  noteOffer(): void {
    this.#offeredAt = performance.now();
  }

  /** Takes effect with the next call. */
  configure(config: ProxyConfig): void {
    this.#passthrough = config.passthrough;
    // Whatever is still intercepted after a change to passthrough is served in full.
    this.#context.config = { ...config, passthrough: false };
    this.noteAttach();
  }

  /** Calls may have passed the proxy by, as they do just after the driver has restarted. */
  noteAttach(): void {
    if (!this.#isReached) return;
    this.#startUpkeep();
    this.tick();
  }

  /** For when kubelet's calls come here. Walks run only then, since an unpublish must be able to stop them. */
  startWalks(): void {
    if (this.#isReached) return;
    this.#isReached = true;
    this.noteAttach();
  }

  /** For when kubelet is about to reach the driver directly. A walk would then run behind kubelet's own. */
  async stopWalks(): Promise<void> {
    this.#isReached = false;
    await waitAtMost(stopWalksMs, this.#upkeep.stop());
  }

  /** Call it every second. */
  tick(): void {
    const { cluster } = this.#context.services;
    const isAtWork = this.#isReached && !this.#passthrough;
    if (isAtWork && cluster.configured) cluster.pods.follow();
    if (isAtWork) this.#upkeep.tick();
    this.#standing.tick(isAtWork ? this.#unreadablePods(cluster.pods.problem) : undefined);
    this.#logStanding();
  }

  /** `socket` is the path that kubelet dials. */
  async causes(socket: string): Promise<Cause[]> {
    const { config } = this.#context;
    const { cluster } = this.#context.services;
    const probes = cluster.configured && !this.#passthrough && readsPods(config);
    const failure = probes && (await cluster.probe(AbortSignal.timeout(probeMs)).catch((error) => error));
    const { reason, hindrances } = this.#standing;
    // The probe has the latest word on pods. Of the other causes, one message each is enough.
    const others = hindrances.filter(({ cause }) => cause !== "unreadable-pods");
    const found: (Omit<Cause, "socket"> | undefined)[] = [
      this.#unreadablePods(failure),
      ...new Map(others.map((hindrance) => [hindrance.cause, hindrance])).values(),
      reason && { cause: "standing-aside", message: `${this.#consequence}: ${reason.message}` },
    ];
    return found.flatMap((each) =>
      each ? { cause: each.cause, message: each.message, socket, driver: config.driver } : [],
    );
  }

  /** What a server needs to bring its calls here. */
  handlerAt(endpoint?: Endpoint): CallHandler {
    return { serve: (call) => void this.#serve(call, endpoint), cut: (reason) => this.#noteCut(reason) };
  }

  get #name(): string {
    return proxyName(this.#context.config);
  }

  get #standsAside(): boolean {
    return !this.isServing && this.#context.config.onFailure !== "fail";
  }

  get #consequence(): string {
    return this.#standsAside
      ? "standing aside, so kubelet walks"
      : "not serving, so pods wait (onFailure: fail)";
  }

  #startUpkeep(): void {
    const { config } = this.#context;
    if (this.#passthrough) return;
    this.#hasPublished = true;
    this.#upkeep.start();
    if (mapsMounts(config) || labelsByMount(config)) void this.#publisher.stages.findLimits();
  }

  #unreadablePods(failure: unknown): Hindrance | undefined {
    const { config } = this.#context;
    const matters = failure && (failure instanceof NoKubeconfig ? needsPods(config) : readsPods(config));
    return matters ? { cause: "unreadable-pods", message: explanationOf(failure) } : undefined;
  }

  #logStanding(): void {
    const { log } = this.#context.services;
    const { reason } = this.#standing;
    if (this.isServing === this.#wasServing) return;
    this.#wasServing = this.isServing;
    if (reason)
      log.warn({ driver: this.#name, reason: reason.cause, cause: reason.message }, this.#consequence);
    else log.info({ driver: this.#name }, "serving again");
  }

  #noteCut(reason: CutReason): void {
    const { services, metrics } = this.#context;
    metrics.cut(reason);
    if (performance.now() - this.#warnedAt < warnEveryMs) return;
    this.#warnedAt = performance.now();
    services.log.warn({ proxy: this.#name, reason }, "a connection was cut, so its caller must try again");
  }

  // Messages, metadata and the driver's status text may all hold secrets, so none of them is logged.
  async #serve(incoming: IncomingCall, endpoint?: Endpoint): Promise<void> {
    const { config, services, metrics } = this.#context;
    const started = performance.now();
    const about = { proxy: this.#name, method: methodName(incoming.path) };
    let code: status;
    this.#calls++;
    try {
      const interceptor = this.#interceptorFor(incoming, endpoint);
      code = await (interceptor ? intercept(incoming, interceptor) : relay(incoming, config.upstream));
    } catch (error) {
      services.log.error({ ...about, err: error }, "a CSI call failed inside volready");
      code = finish(incoming, ownAnswer(status.UNAVAILABLE, internalError));
    }
    this.#calls--;
    const seconds = (performance.now() - started) / 1000;
    metrics.called(incoming.path, code, seconds);
    services.log.debug({ ...about, code: status[code], seconds }, "CSI call");
  }

  #interceptorFor(incoming: IncomingCall, endpoint?: Endpoint): Interceptor | undefined {
    const { path } = incoming;
    const isActive = !this.#passthrough || this.isReliedOn;
    if (isActive && path === nodeMethods.capabilities)
      return (call) => this.#capabilities(call, incoming, endpoint);
    this.#hasPublished ||= isActive;
    // A walk that began before the change to passthrough must still let go of its mount.
    const applies = path === nodeMethods.unpublish ? this.#hasPublished : isActive;
    return applies ? this.#interceptors.get(path) : undefined;
  }

  async #capabilities(call: Call, incoming: IncomingCall, endpoint?: Endpoint): Promise<Answer> {
    if (!this.withdrawn && !this.#passthrough && !this.#standsAside && endpoint?.isAttached !== false) {
      this.noteOffer();
      const answer = await this.#publisher.capabilities(call);
      // The daemon may freeze at any point, so the lease is renewed as the answer leaves, and no earlier.
      const maySend = (): boolean => {
        this.noteOffer();
        return endpoint?.renew() ?? true;
      };
      if (answer.response) incoming.fence(maySend);
      return answer;
    }
    // kubelet asks once more just before it publishes (getNodeV1AccessModeMapper). If it has heard the
    // capability and its next dial would reach the driver, failing here makes it start over.
    const followsOffer = performance.now() - this.#offeredAt < gapMs / 2;
    const answer = await askDriver(this.#context.config.upstream, call);
    const isLeft = followsOffer && endpoint?.isAttached === false;
    return isLeft ? ownAnswer(status.UNAVAILABLE, "the driver's socket is changing hands") : answer;
  }

  /** A call that kubelet has delegated is served in full even while the proxy stands aside. Others only pass. */
  #onlyPasses(request: PublishRequest | undefined): boolean {
    return (this.#standsAside || this.#passthrough) && !request?.mount?.group;
  }

  async #publish(call: Call): Promise<Answer> {
    const request = readPublish(call.request);
    const target = request?.targetPath ?? "";
    let hindrance: Hindrance | undefined = { cause: "refused-publish", message: internalError };
    try {
      const answer = await this.#publisher.publish(call, this.#onlyPasses(request));
      hindrance = answer.hindrance;
      if (answer.response) this.onPublished();
      return answer;
    } finally {
      // While no pod can be read, that is the one cause, and the refusals end with it.
      const isCovered = this.#unreadablePods(this.#context.services.cluster.pods.problem) !== undefined;
      if (!hindrance) this.#standing.passed(target);
      else if (!isCovered) this.#standing.refused(target, hindrance);
      this.#logStanding();
      // The socket was handed back during this call, so kubelet's next one will not come here.
      if (!this.#isReached) await this.stopWalks();
    }
  }

  #unpublish(call: Call): Promise<Answer> {
    this.#standing.passed(readVolume(call.request)?.path ?? "");
    return this.#publisher.unpublish(call);
  }
}
