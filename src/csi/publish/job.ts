// The work for one published target, as a job. It outlives the call that began it, so that kubelet's retry finds
// it, and it lasts until the sweep behind the pod has ended.
import { setTimeout as sleep } from "node:timers/promises";
import type { Job, JobResult, JobSpec } from "../../jobs/job.ts";
import type { Submission } from "../../jobs/walks.ts";
import type { Caller } from "../../schema/jobs.ts";
import type { PodStart } from "../../schema/options.ts";
import type { PrepareRequest } from "../../schema/request.ts";
import { explanationOf, isRefusal, Refusal } from "../../util/errors.ts";
import { escapeName } from "../../util/escape.ts";
import type { ProxyContext } from "../context.ts";
import type { PublishPlan } from "../plan.ts";
import { inspectTarget, regroupSymlink, type Target } from "./target.ts";

const retryMs = 250;
const caller: Caller = { door: "csi" };

export const publishKey = (target: string): string => `publish ${target}`;

export interface PublishWork {
  plan: PublishPlan;
  start: PodStart;
  /** The pod runs on a mapped mount or ahead of a sweep, which a new walk would only disturb. */
  leaveIfRight?: boolean;
  beforeRemount?: () => Promise<void>;
}

const onlyTracks = ({ group, label }: PrepareRequest): boolean => group === undefined && label === undefined;

/** A sweep is taken up again if it gave way to another job, or lost the mount of a pod that it shared. */
const wasDisplaced = ({ signal: { reason } }: Job): boolean =>
  reason instanceof Refusal && (reason.fields.job ?? reason.fields.path) !== undefined;

export class PublishJob implements JobSpec {
  readonly key: string;
  readonly kind = "prepare";
  readonly request: PrepareRequest;
  readonly caller: Caller = caller;
  readonly unlisted = true;
  /** It may end between two retries, and under the policy `always` a new one would never fit into a call either. */
  readonly keep: boolean;
  /** As it was before any change. Absent until it has been opened. */
  target: Target | undefined;
  readonly #context: Pick<ProxyContext, "config" | "services" | "volumes">;
  #lastStep: Job | undefined;

  constructor(
    context: Pick<ProxyContext, "config" | "services" | "volumes">,
    readonly work: PublishWork,
  ) {
    this.#context = context;
    this.request = work.plan.request;
    this.keep = work.start.running !== "resuming";
    this.key = this.keep ? publishKey(this.request.path) : `sweep ${this.request.path}`;
  }

  /** Never rejects. */
  async run(job: Job): Promise<JobResult> {
    const { request, work } = this;
    try {
      const isResuming = work.start.running === "resuming";
      let result = await (isResuming ? this.#resumeSweep(job) : this.#serve(job));
      const podRuns = isResuming || job.course !== undefined;
      while (
        podRuns &&
        result.state === "cancelled" &&
        !job.signal.aborted &&
        this.#lastStep &&
        wasDisplaced(this.#lastStep)
      ) {
        result = await this.#resumeSweep(job);
      }
      return result;
    } catch (error) {
      // `unavailable`: the daemon is stopping, or the mount cannot even be opened.
      const state = job.signal.aborted || isRefusal(error, "unavailable") ? "cancelled" : "failed";
      return { ...job.partialResult(state), path: escapeName(request.path), cause: explanationOf(error) };
    }
  }

  async #serve(job: Job): Promise<JobResult> {
    const { services, config } = this.#context;
    const { request, work } = this;
    const target = await this.#inTurn(job, () => inspectTarget(services, request.path, config.upstream));
    this.target = target;
    if (target.is === "symlink" && request.group !== undefined)
      await regroupSymlink(request.path, Number(request.group));
    if (target.is !== "open" || target.readOnly || (work.leaveIfRight && target.gid === request.group)) {
      return job.partialResult("skipped");
    }
    // A context= that the driver added itself gives every file its label already.
    return this.#asMuchAsPossible(job, target.hasContext ? { ...request, label: undefined } : request);
  }

  /** A part that is refused must not cost the pod the others. */
  async #asMuchAsPossible(job: Job, request: PrepareRequest): Promise<JobResult> {
    try {
      return await this.#trackedIfPossible(job, request);
    } catch (error) {
      const canDropLabel = this.#context.config.onFailure === "continue" && request.label !== undefined;
      if (!canDropLabel || isRefusal(error, "unavailable")) throw error;
      const rest = await this.#trackedIfPossible(job, { ...request, label: undefined });
      return rest.state === "cancelled" ? rest : { ...rest, state: "failed", cause: explanationOf(error) };
    }
  }

  async #trackedIfPossible(job: Job, request: PrepareRequest): Promise<JobResult> {
    try {
      return await this.#step(job, request, this.work.start);
    } catch (error) {
      if (!request.track || job.signal.aborted) throw error;
      const result = await this.#step(job, { ...request, track: undefined }, this.work.start);
      const cause = explanationOf(error);
      this.#context.services.log.warn({ path: escapeName(request.path), cause }, "the volume is not tracked");
      return result;
    }
  }

  /** The root's mark says what is still owed, and since when. */
  #resumeSweep(job: Job): Promise<JobResult> {
    const request: PrepareRequest = { ...this.request, policy: "on-root-mismatch", track: undefined };
    return this.#step(job, request, { idmap: "off", inUserNamespace: false, running: "resuming" });
  }

  async #step(job: Job, request: PrepareRequest, start: PodStart): Promise<JobResult> {
    const { services, volumes, config } = this.#context;
    const { trustedPrefix } = services.allowedPaths.admit(request.path);
    if (onlyTracks(request)) {
      const requester = { caller, trustedPrefix, start, patient: true };
      if (request.track) await this.#inTurn(job, () => volumes.track({ path: request.path }, requester));
      return job.partialResult(request.track ? "done" : "skipped");
    }
    const submission: Submission = {
      kind: "prepare",
      request,
      caller,
      pod: this.work.plan.pod,
      trustedPrefix,
      start,
      beforeRemount: this.work.beforeRemount,
      bestEffort: config.onFailure === "continue",
      waitForConflicts: true,
      patient: true,
    };
    return this.#inTurn(job, async () => {
      this.#lastStep = await (request.track
        ? volumes.prepareAndTrack(submission)
        : services.walks.submit(submission));
      return job.follow(this.#lastStep);
    });
  }

  /** The daemon queues behind its own jobs. A full queue, or a writer in another process, is waited for here. */
  async #inTurn<T>(job: Job, attempt: () => Promise<T>): Promise<T> {
    for (;;) {
      job.signal.throwIfAborted();
      try {
        return await attempt();
      } catch (error) {
        if (!isRefusal(error, "busy", "conflict")) throw error;
        job.waitingFor = error.message;
        await sleep(retryMs, undefined, { ref: false });
      }
    }
  }
}
