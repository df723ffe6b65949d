import { randomUUID } from "node:crypto";
import { messageOf, Refusal } from "../errors.ts";
import { escapeName } from "../escape.ts";
import type { Wishes } from "../prepare/wishes.ts";
import type { Progress } from "../request/options.ts";
import type { CheckResult, JobState, PrepareResult } from "../request/results.ts";
import type { JobRecord } from "./listing.ts";
import type { Job, Submission } from "./types.ts";
import { Bell } from "./waiting.ts";

export type JobResult = PrepareResult | CheckResult;

/** `deciding` ends in a skip, a refusal or a walk. `queued` waits for a rival, with its root closed. */
export type Phase = "deciding" | "queued" | "walking" | "over";

/** A refusal's message is escaped already. */
export const explanationOf = (error: unknown): string =>
  error instanceof Refusal ? error.message : escapeName(messageOf(error));

/** The state of one job. `JobRunner` drives it. */
export class DaemonJob implements Job {
  readonly id: string = randomUUID();
  readonly createdAt: number = Date.now();
  readonly finished: Promise<JobResult>;
  phase: Phase = "deciding";
  walked = false;
  joins = 0;
  /** Callers that asked for this job and have not withdrawn. */
  interested = 1;
  counters: Progress = { scanned: 0, changed: 0, failed: 0, threads: 0, seconds: 0 };
  /** Set if the job ended without a result. */
  error: Error | undefined;

  readonly #startedAt = performance.now();
  readonly #phaseChanged = new Bell();
  #result: JobResult | undefined;
  #settle: () => void = () => {};

  constructor(
    readonly submission: Submission,
    readonly wishes: Wishes,
    readonly stopper: AbortController,
  ) {
    this.finished = new Promise((resolve, reject) => {
      this.#settle = () => (this.error ? reject(this.error) : resolve(this.snapshot()));
    });
    // A job outlives its callers, so nobody may be left to hear of a refusal.
    this.finished.catch(() => {});
  }

  get seconds(): number {
    return this.#result?.seconds ?? Math.round(performance.now() - this.#startedAt) / 1000;
  }

  enter(phase: Phase): void {
    this.phase = phase;
    this.walked ||= phase === "walking";
    this.#phaseChanged.ring();
  }

  /** Waits while `isPending` holds, but for at most `milliseconds`. */
  async waitWhile(
    isPending: (phase: Phase) => boolean,
    milliseconds: number,
    signal?: AbortSignal,
  ): Promise<void> {
    const deadline = performance.now() + milliseconds;
    while (isPending(this.phase) && !signal?.aborted && performance.now() < deadline) {
      await this.#phaseChanged.wait(deadline - performance.now(), signal);
    }
  }

  cancel(why: string): void {
    if (this.phase !== "over") this.stopper.abort(new Refusal("unavailable", why));
  }

  succeed(result: JobResult): void {
    const { signal } = this.stopper;
    const wasStopped = result.state === "cancelled" && signal.aborted;
    this.#end(wasStopped ? { ...result, cause: messageOf(signal.reason) } : result);
  }

  fail(error: unknown): void {
    this.error = error instanceof Error ? error : new Error(String(error));
    const cause = explanationOf(error);
    this.#end({ ...this.partialResult("failed"), cause });
  }

  snapshot(): JobResult {
    return this.#result ?? this.partialResult(this.phase === "queued" ? "queued" : "running");
  }

  progress(): Progress {
    const { scanned, changed, failed } = this.#result ?? this.counters;
    return {
      scanned,
      changed,
      failed,
      threads: this.#result ? 0 : this.counters.threads,
      seconds: this.seconds,
    };
  }

  record(): JobRecord {
    return {
      ...this.snapshot(),
      kind: this.submission.kind,
      createdAt: new Date(this.createdAt).toISOString(),
      caller: this.submission.caller,
      joins: this.joins,
      threads: this.progress().threads,
      ...(this.error instanceof Refusal && { refusal: this.error.code }),
    };
  }

  partialResult(state: JobState): JobResult {
    const { scanned, changed, failed } = this.counters;
    return {
      id: this.id,
      path: escapeName(this.submission.request.path),
      state,
      scanned,
      changed,
      vanished: 0,
      failed,
      failures: [],
      warnings: [],
      mountsSkipped: [],
      seconds: this.seconds,
      ...(this.submission.kind === "check" && { differing: 0, differences: [] }),
    };
  }

  #end(result: JobResult): void {
    this.#result = result;
    this.enter("over");
    this.#settle();
  }
}
