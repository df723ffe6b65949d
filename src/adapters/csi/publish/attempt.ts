// The work for one target that the driver has mounted: look at it, track it, and add its pod to the volume's worker.
// It outlives the call that began it, so that kubelet's retry finds it.
import type { JobResult } from "../../../core/jobs/job.ts";
import { emptyResult, type PodSpec, type Ticket } from "../../../core/workers/pod.ts";
import type { Caller } from "../../../platform/schema/jobs.ts";
import { systemClock } from "../../../platform/util/clock.ts";
import { explanationOf, isRefusal, Refusal } from "../../../platform/util/errors.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import type { ProxyContext } from "../context.ts";
import type { PublishPlan } from "../plan.ts";
import { inspectTarget, regroupSymlink, type Target } from "./target.ts";

const retryMs = 250;
export const caller: Caller = { door: "csi" };

export class Attempt {
  readonly createdAt: number = Date.now();
  /** Never rejects. */
  readonly ready: Promise<JobResult>;
  /** As it was before any change. Absent until it has been opened. */
  target: Target | undefined;
  ticket: Ticket | undefined;
  /** Whether the pod ran before this publish. */
  isRunning: boolean;
  readonly #context: ProxyContext;
  readonly #stopper = new AbortController();
  #waitingFor = "its target is being opened";

  /** `mayBeRunning` is for a target that was mounted already, where neither a record nor the pod's status tells. */
  constructor(
    context: ProxyContext,
    readonly plan: PublishPlan,
    spec: PodSpec,
    mayBeRunning: boolean,
  ) {
    this.#context = context;
    this.isRunning = spec.runningSince !== undefined;
    this.ready = this.#run(spec, mayBeRunning).catch((error: unknown) => {
      // `unavailable`: the daemon is stopping, or the mount cannot even be opened.
      const state = this.#stopper.signal.aborted || isRefusal(error, "unavailable") ? "cancelled" : "failed";
      return emptyResult(plan.request.path, state, { cause: explanationOf(error) });
    });
  }

  /** Whether it was stopped, or its pod must wait for another that has the volume. kubelet could do no better. */
  get hasGivenWay(): boolean {
    return this.#stopper.signal.aborted || this.ticket?.isViewInTheWay === true;
  }

  describeProgress(): string {
    return this.ticket?.describeProgress() ?? this.#waitingFor;
  }

  /** Whoever calls this also removes the pod from its worker. */
  stop(): void {
    this.#stopper.abort(
      new Refusal("unavailable", "the volume is being unmounted, or handed back to kubelet"),
    );
  }

  async #run(spec: PodSpec, mayBeRunning: boolean): Promise<JobResult> {
    const { services, config } = this.#context;
    const { path, group, track } = this.plan.request;
    const target = await this.#whenFree(() => inspectTarget(services, path, config.upstream));
    this.target = target;
    if (target.is === "symlink" && group !== undefined) await regroupSymlink(path, Number(group));
    if (target.is !== "open") return emptyResult(path, "skipped");

    // kubelet gives the root its group last, so with another group there it has not started the pod.
    const wasStarted = mayBeRunning && (group === undefined || target.gid === group);
    this.isRunning ||= wasStarted;
    const isTracked = track === true && !target.readOnly && (await this.#track(spec));
    this.#stopper.signal.throwIfAborted();
    this.ticket = services.workers.addPod({
      ...spec,
      ...(target.readOnly && { request: { path }, users: [] }),
      ...(wasStarted && { runningSince: 0 }),
    });
    const result = await this.#context.volumes.hold(path, this.ticket.ready);
    return isTracked && !result.strategy && result.state === "skipped"
      ? { ...result, state: "done" }
      : result;
  }

  /** Tracking that fails must not cost the pod its group. */
  async #track({ trustedPrefix }: PodSpec): Promise<boolean> {
    const { services, volumes } = this.#context;
    const { request, pod, start, size } = this.plan;
    const requester = { caller, trustedPrefix, patient: true, start, pod, size, isRunning: this.isRunning };
    this.#waitingFor = "it is being given a project ID";
    try {
      await this.#whenFree(() => volumes.track({ path: request.path }, requester));
      return true;
    } catch (error) {
      this.#stopper.signal.throwIfAborted();
      services.log.warn(
        { path: escapeName(request.path), cause: explanationOf(error) },
        "the volume is not tracked",
      );
      return false;
    }
  }

  /** A mount that does not answer, or a writer in another process, is waited for. */
  async #whenFree<T>(attempt: () => Promise<T>): Promise<T> {
    const { signal } = this.#stopper;
    for (;;) {
      signal.throwIfAborted();
      try {
        return await attempt();
      } catch (error) {
        if (!isRefusal(error, "busy", "conflict")) throw error;
        this.#waitingFor = error.message;
        await systemClock.sleep(retryMs, signal);
      }
    }
  }
}
