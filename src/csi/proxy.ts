// Serves kubelet's calls for one driver. It outlives reloads and sockets, since its publisher holds state.
import { status } from "@grpc/grpc-js";
import { gapMs } from "../attach/driver-socket.ts";
import type { ProxyConfig } from "../config/csi.ts";
import type { Cluster } from "../kubernetes/cluster.ts";
import type { Cause } from "../schema/daemon.ts";
import { stage } from "./capabilities.ts";
import type { ProxyContext } from "./context.ts";
import { nodeMethods } from "./messages.ts";
import { methodName } from "./metrics.ts";
import { Publisher } from "./publish/publisher.ts";
import { finish, type Interceptor, intercept, relay, type Stream } from "./relay.ts";
import { answerStats } from "./stats.ts";
import { type Answer, askDriver, type Call, ownAnswer } from "./upstream.ts";

/** The path that kubelet dials. It may stop leading to the proxy. */
export interface Endpoint {
  readonly isAttached: boolean;
  /** True if it will lead here for a while yet. */
  renew(): boolean;
}

export class CsiProxy {
  /** While set, no capability is added, and publishes are still served. */
  withdrawn = false;
  readonly #context: ProxyContext;
  readonly #publisher: Publisher;
  readonly #interceptors: Map<string, Interceptor>;
  #passthrough: boolean;
  #offeredAt = Number.NEGATIVE_INFINITY;
  #hasPublished = false;
  #isReached = false;
  #calls = 0;

  constructor(context: ProxyContext) {
    this.#context = context;
    this.#passthrough = context.config.passthrough;
    this.configure(context.config, context.cluster);
    this.#publisher = new Publisher(context);
    this.#interceptors = new Map<string, Interceptor>([
      [nodeMethods.stage, (call) => stage(context.config, call)],
      [nodeMethods.publish, (call) => this.#publisher.publish(call)],
      [nodeMethods.unpublish, (call) => this.#publisher.unpublish(call)],
      [nodeMethods.stats, (call) => answerStats(context, call)],
    ]);
  }

  /** Sweeps run only while kubelet's calls come here, since an unpublish must be able to stop them. */
  set isReached(isReached: boolean) {
    if (isReached === this.#isReached) return;
    this.#isReached = isReached;
    if (!isReached) this.#publisher.pauseSweeps();
    else if (!this.#passthrough) {
      this.#hasPublished = true;
      void this.#publisher.resumeSweeps();
    }
  }

  /** `socket` is the path that kubelet dials. */
  causes(socket: string): Cause[] {
    const { problem: message } = this.#publisher;
    return message
      ? [{ cause: "mounts-out-of-sight", socket, driver: this.#context.config.driver, message }]
      : [];
  }

  get isIdle(): boolean {
    return this.#calls === 0;
  }

  /** Whether kubelet may have heard VOLUME_MOUNT_GROUP, and have its publish still to come. */
  get isReliedOn(): boolean {
    return performance.now() - this.#offeredAt < gapMs;
  }

  /** Also for when it is not known what kubelet has heard: after a crash or a stall. */
  noteOffer(): void {
    this.#offeredAt = performance.now();
  }

  /** Takes effect with the next call. */
  configure(config: ProxyConfig, cluster: Cluster): void {
    this.#passthrough = config.passthrough;
    // Whatever is still intercepted after a change to passthrough is served in full.
    Object.assign(this.#context, {
      config: { ...config, passthrough: false },
      cluster,
      podEvents: cluster.podEvents,
    });
  }

  // Messages, metadata and the driver's status text may all hold secrets, so none of them is logged.
  async serve(stream: Stream, endpoint?: Endpoint): Promise<void> {
    const { config, services, metrics } = this.#context;
    const started = performance.now();
    const path = stream.getPath();
    const about = { proxy: config.driver ?? config.listen, method: methodName(path) };
    let code: status;
    this.#calls++;
    try {
      const interceptor = this.#interceptorFor(path, endpoint);
      code = await (interceptor ? intercept(stream, interceptor) : relay(stream, config.upstream));
    } catch (error) {
      services.log.error({ ...about, err: error }, "a CSI call failed inside volready");
      code = finish(stream, ownAnswer(status.UNAVAILABLE, "an internal error; see the daemon's log"));
    }
    this.#calls--;
    const seconds = (performance.now() - started) / 1000;
    metrics.called(path, code, seconds);
    services.log.debug({ ...about, code: status[code], seconds }, "CSI call");
  }

  #interceptorFor(path: string, endpoint?: Endpoint): Interceptor | undefined {
    const isActive = !this.#passthrough || this.isReliedOn;
    if (isActive && path === nodeMethods.capabilities) return (call) => this.#capabilities(call, endpoint);
    this.#hasPublished ||= isActive;
    // A walk that began before the change to passthrough must still let go of its mount.
    const applies = path === nodeMethods.unpublish ? this.#hasPublished : isActive;
    return applies ? this.#interceptors.get(path) : undefined;
  }

  async #capabilities(call: Call, endpoint?: Endpoint): Promise<Answer> {
    const { config } = this.#context;
    const tryAgain = () => ownAnswer(status.UNAVAILABLE, "the driver's socket is changing hands");
    if (this.withdrawn || this.#passthrough || endpoint?.isAttached === false) {
      // kubelet asks once more just before it publishes (getNodeV1AccessModeMapper). If it has heard the
      // capability and its next dial would reach the driver, failing here makes it start over.
      const followsOffer = performance.now() - this.#offeredAt < gapMs / 2;
      const answer = await askDriver(config.upstream, call);
      return followsOffer && endpoint?.isAttached === false ? tryAgain() : answer;
    }
    this.noteOffer();
    const answer = await this.#publisher.capabilities(call);
    if (!answer.response) return answer;
    this.noteOffer();
    return endpoint?.renew() === false ? tryAgain() : answer;
  }
}
