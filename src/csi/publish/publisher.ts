// Publish and unpublish. After any status but a few, kubelet believes that nothing is mounted and never
// unpublishes. So wherever a mount may exist, the proxy itself fails only with ABORTED or UNAVAILABLE.
import { status } from "@grpc/grpc-js";
import type { Job } from "../../jobs/job.ts";
import { PodUnreadable } from "../../kubernetes/pods.ts";
import type { PrepareRequest } from "../../schema/request.ts";
import { Refusal } from "../../util/errors.ts";
import { escapeName, quote } from "../../util/escape.ts";
import { driverSetsGroup } from "../capabilities.ts";
import type { ProxyContext } from "../context.ts";
import { type PublishRequest, readPublish, readVolumePath } from "../messages.ts";
import { planPublish } from "../plan.ts";
import { type Answer, askDriver, budgetMs, type Call, ownAnswer, tryAgain, withinCall } from "../upstream.ts";
import { describeProgress, PublishJob, publishKey } from "./job.ts";

const podLookUpMs = 20_000;
const releaseMs = 60_000;
const firstHoldMs = 30_000;

export class Publisher {
  /** Targets that the driver has mounted, and for which kubelet has not yet heard OK. */
  readonly #heldBack = new Set<string>();
  readonly #context: ProxyContext;

  constructor(context: ProxyContext) {
    this.#context = context;
  }

  async publish(call: Call): Promise<Answer> {
    const publish = readPublish(call.request);
    if (!publish) return ownAnswer(status.INVALID_ARGUMENT, "the publish request is no valid protobuf");
    const target = publish.targetPath;
    const earlier = this.#context.services.jobs.withKey(publishKey(target));
    const answer = await (earlier ? this.#retry(call, target, earlier) : this.#begin(call, publish));
    const { code, details } = answer.status;
    if (code === status.OK) this.#heldBack.delete(target);
    if (!this.#heldBack.has(target) || code === status.ABORTED || code === status.UNAVAILABLE) return answer;
    return tryAgain(`the volume is mounted, but the driver now answers ${status[code]}: ${details}`);
  }

  async unpublish(call: Call): Promise<Answer> {
    const target = readVolumePath(call.request);
    const released = target && this.#release(target).then(() => true);
    if (released && !(await withinCall(call, releaseMs, released))) {
      // Only the driver's forced unmount can end a call that hangs on a dead server.
      this.#context.services.log.warn({ path: escapeName(target) }, "unpublishing a volume whose calls hang");
    }
    return askDriver(this.#context.config.upstream, call);
  }

  async #begin(call: Call, publish: PublishRequest): Promise<Answer> {
    const { config, services, volumes, metrics } = this.#context;
    const target = publish.targetPath;
    const standsAside = await driverSetsGroup(config, call);
    if (typeof standsAside === "string") {
      const driver = quote(config.upstream);
      return ownAnswer(status.UNAVAILABLE, `the driver at ${driver} gave no capabilities (${standsAside})`);
    }

    let request: PrepareRequest | undefined;
    try {
      const timeUp = AbortSignal.timeout(budgetMs(call, podLookUpMs));
      request = standsAside ? undefined : (await planPublish(publish, this.#context, timeUp))?.request;
    } catch (error) {
      return this.#refuse(target, error);
    }

    const answer = await askDriver(config.upstream, call);
    if (answer.status.code !== status.OK) return answer;
    if (!request) {
      metrics.published("not-applicable");
      return answer;
    }
    const job = services.jobs.submit(
      new PublishJob(services, volumes, request, config.onFailure === "continue"),
    );
    this.#heldBack.add(target);
    return this.#report(call, target, job, answer);
  }

  async #retry(call: Call, target: string, job: Job): Promise<Answer> {
    const answer = await askDriver(this.#context.config.upstream, call);
    return answer.status.code === status.OK ? this.#report(call, target, job, answer) : answer;
  }

  async #report(call: Call, target: string, job: Job, published: Answer): Promise<Answer> {
    const { config, services, metrics } = this.#context;
    // kubelet shows progress, and notices a deleted pod, only between calls. It doubles its pause after each,
    // so the hold doubles too.
    const holdMs = Math.max(firstHoldMs, Date.now() - job.createdAt);
    const outcome = await withinCall(call, holdMs, job.ready);
    if (!outcome) {
      metrics.published("in-progress");
      return tryAgain(`still preparing the volume: ${describeProgress(job)}`);
    }

    services.jobs.forget(job);
    if (outcome.state === "cancelled") return tryAgain(`the volume is not prepared yet: ${outcome.cause}`);
    if (outcome.state !== "failed") {
      metrics.published(outcome.state === "skipped" ? "skipped" : "prepared");
      return published;
    }
    const blocks = config.onFailure === "fail";
    metrics.published(blocks ? "failed-blocked" : "failed-continued");
    const message = `the volume was not fully prepared; ${blocks ? "the pod waits" : "the pod starts anyway"}`;
    services.log.error({ path: escapeName(target), cause: outcome.cause }, message);
    return blocks ? tryAgain(`cannot prepare the volume: ${outcome.cause}`) : published;
  }

  /** Nothing was forwarded, but a restarted kubelet also publishes what is mounted already. */
  #refuse(target: string, error: unknown): Answer {
    if (!(error instanceof PodUnreadable || error instanceof Refusal)) throw error;
    const { services, metrics } = this.#context;
    services.log.warn({ path: escapeName(target), cause: error.message }, "a publish was not forwarded");
    if (error instanceof Refusal) {
      metrics.published("failed-blocked");
      return tryAgain(error.message);
    }
    metrics.published("pod-unreadable");
    return ownAnswer(status.UNAVAILABLE, `cannot read the pod: ${error.message}`);
  }

  async #release(target: string): Promise<void> {
    const { services, volumes } = this.#context;
    this.#heldBack.delete(target);
    try {
      await Promise.all([services.jobs.releasePath(target), volumes.detach(target)]);
      // The job may have put the volume on record before it ended.
      await volumes.detach(target);
    } catch (error) {
      services.log.error({ path: escapeName(target), err: error }, "cannot let go of a volume");
    }
  }
}
