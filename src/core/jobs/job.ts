// A job is work on one path that outlives the call that asked for it. It goes through steps, and has two
// moments: `ready`, when a pod may start, and `finished`. For most jobs they are the same.
import { randomUUID } from "node:crypto";
import type { Caller, JobRecord, Step } from "../../platform/schema/jobs.ts";
import type { Course, Progress } from "../../platform/schema/options.ts";
import type { PrepareRequest } from "../../platform/schema/request.ts";
import type { CheckResult, JobState, PrepareResult } from "../../platform/schema/results.ts";
import { Condition } from "../../platform/util/async.ts";
import { explanationOf, messageOf, Refusal } from "../../platform/util/errors.ts";
import { escapeName } from "../../platform/util/escape.ts";
import { duration } from "../../platform/util/format.ts";

export type JobResult = PrepareResult | CheckResult;

export interface JobSpec {
  /** A job with the same key is joined, and `run` is then not called. */
  key?: string;
  kind: JobRecord["kind"];
  request: PrepareRequest;
  caller: Caller;
  pod?: JobRecord["pod"];
  /** Kept out of listings, metrics and the log, because it walks nothing. */
  unlisted?: boolean;
  /** Must close its descriptors before it settles, and end soon after `job.signal` is aborted. */
  run(job: Job): Promise<JobResult>;
}

/** Stops a job only because it is in the way, or because its mount or the daemon is going. Its work is still owed. */
export class Displaced extends Refusal {}

/** How long a caller waits to learn whether a job is refused, before the job is handed out anyway. */
const decisionMs = 1000;

export class Job {
  readonly id: string = randomUUID();
  readonly createdAt: number = Date.now();
  /** Both reject with the error that ended the job without a result. */
  readonly ready: Promise<JobResult>;
  readonly finished: Promise<JobResult>;
  step: Step = "deciding";
  walked = false;
  joins = 0;
  counters: Progress = { scanned: 0, changed: 0, failed: 0, threads: 0, seconds: 0 };
  error: Error | undefined;
  /** The way it is going, and why, for those who look before it has a result. */
  planned: Course | undefined;
  /** Set if it was ready before it finished. */
  course: Course | undefined;
  /** Why its last attempt at a step was turned away. */
  waitingFor: string | undefined;

  readonly #startedAt = performance.now();
  readonly #stopper = new AbortController();
  readonly #stepChanged = new Condition();
  #callers = 1;
  #result: JobResult | undefined;
  #settleReady: () => void = () => {};
  #settleFinished: () => void = () => {};

  constructor(readonly spec: JobSpec) {
    const moment = (keep: (settle: () => void) => void): Promise<JobResult> => {
      const promise = new Promise<JobResult>((resolve, reject) =>
        keep(() => (this.error ? reject(this.error) : resolve(this.snapshot()))),
      );
      // Nobody may be left to hear of a refusal.
      promise.catch(() => {});
      return promise;
    };
    this.ready = moment((settle) => {
      this.#settleReady = settle;
    });
    this.finished = moment((settle) => {
      this.#settleFinished = settle;
    });
  }

  get signal(): AbortSignal {
    return this.#stopper.signal;
  }

  get wasDisplaced(): boolean {
    return this.signal.reason instanceof Displaced;
  }

  get seconds(): number {
    return this.#result?.seconds ?? Math.round(performance.now() - this.#startedAt) / 1000;
  }

  enter(step: Step): void {
    this.step = step;
    this.walked ||= step === "walking";
    this.#stepChanged.notify();
  }

  /** Lets the pod start, while the job goes on. */
  becomeReady(course: Course): void {
    this.course = { ...course };
    this.#settleReady();
  }

  /** Waits while `isPending` holds, but for at most `milliseconds`. */
  async waitWhile(
    isPending: (step: Step) => boolean,
    milliseconds: number,
    signal?: AbortSignal,
  ): Promise<void> {
    const deadline = performance.now() + milliseconds;
    while (isPending(this.step) && !signal?.aborted && performance.now() < deadline) {
      await this.#stepChanged.wait(deadline - performance.now(), signal);
    }
  }

  /** Throws the refusal of a job that is refused at once. */
  async accepted(): Promise<this> {
    await this.waitWhile((step) => step === "deciding", decisionMs);
    if (this.error) throw this.error;
    return this;
  }

  join(): void {
    this.joins++;
    this.#callers++;
  }

  /** One caller leaves. Returns whether that was the last, which cancels the job. */
  withdraw(reason: Refusal): boolean {
    if (--this.#callers <= 0) this.cancel(reason);
    return this.signal.aborted;
  }

  cancel(reason: Refusal): void {
    if (this.step !== "finished") this.#stopper.abort(reason);
  }

  succeed(result: JobResult): void {
    const wasStopped = result.state === "cancelled" && this.signal.aborted;
    this.#end(wasStopped ? { ...result, cause: messageOf(this.signal.reason) } : result);
  }

  fail(error: unknown): void {
    this.error = error instanceof Error ? error : new Error(String(error));
    this.#end({ ...this.partialResult("failed"), cause: explanationOf(error) });
  }

  /** The result so far. */
  snapshot(): JobResult {
    return this.#result ?? this.partialResult(this.step === "queued" ? "queued" : "running");
  }

  progress(): Progress {
    const { scanned, changed, failed } = this.#result ?? this.counters;
    const live = this.step === "walking" || this.step === "sweeping" ? this.counters : { threads: 0 };
    return { ...live, scanned, changed, failed, seconds: this.seconds };
  }

  /** What a pod that waits for this job is told, as a clause. */
  describeProgress(): string {
    if (this.step === "queued")
      return `job ${this.id} is waiting for its turn${this.waitingFor ? `: ${this.waitingFor}` : ""}`;
    const { scanned, changed, seconds, shareDone, secondsLeft } = this.progress();
    const share = shareDone === undefined ? "" : `, about ${Math.floor(shareDone * 100)}% done`;
    const left = secondsLeft === undefined ? "" : ` with ${duration(secondsLeft)} left`;
    return `${scanned} entries scanned and ${changed} changed in ${Math.round(seconds)} s${share}${left} (job ${this.id})`;
  }

  record(): JobRecord {
    const { threads, expected, shareDone, secondsLeft } = this.progress();
    const { pod } = this.spec;
    return {
      ...(this.step === "walking" && this.planned),
      ...this.snapshot(),
      kind: this.spec.kind,
      createdAt: new Date(this.createdAt).toISOString(),
      caller: this.spec.caller,
      joins: this.joins,
      pod: pod && {
        namespace: escapeName(pod.namespace),
        name: escapeName(pod.name),
        claim: pod.claim && escapeName(pod.claim),
      },
      step: this.step,
      threads,
      expected,
      shareDone,
      secondsLeft,
      ...(this.error instanceof Refusal && { refusal: this.error.code }),
    };
  }

  partialResult(state: JobState): JobResult {
    const { scanned, changed, failed } = this.counters;
    return {
      id: this.id,
      path: escapeName(this.spec.request.path),
      state,
      scanned,
      changed,
      vanished: 0,
      failed,
      failures: [],
      warnings: [],
      mountsSkipped: [],
      seconds: this.seconds,
      ...this.course,
      ...(this.spec.kind === "check" && { differing: 0, differences: [] }),
    };
  }

  #end(result: JobResult): void {
    this.#result = result;
    this.enter("finished");
    this.#settleReady();
    this.#settleFinished();
  }
}
