import { Refusal } from "../errors.ts";
import { type DaemonJob, explanationOf, type JobResult } from "../jobs/job.ts";
import type { JobRecord } from "../jobs/listing.ts";
import { Bell } from "../jobs/waiting.ts";

interface Sequel {
  outcome?: { result: JobResult } | { error: unknown };
  settled: Bell;
}

/** Jobs as the API shows them. A prepare that also tracks is not over until its volume is on record. */
export class JobViews {
  readonly #sequels = new WeakMap<DaemonJob, Sequel>();

  /** From now on, `job` ends as `finished` does. */
  follow(job: DaemonJob, finished: Promise<JobResult>): void {
    const sequel: Sequel = { settled: new Bell() };
    void finished
      .then(
        (result) => ({ result }),
        (error: unknown) => ({ error }),
      )
      .then((outcome) => {
        sequel.outcome = outcome;
        sequel.settled.ring();
      });
    if (!this.#sequels.has(job)) this.#sequels.set(job, sequel);
  }

  isOver(job: DaemonJob): boolean {
    const sequel = this.#sequels.get(job);
    return sequel ? sequel.outcome !== undefined : job.phase === "over";
  }

  async waitFor(job: DaemonJob, seconds: number, signal: AbortSignal): Promise<void> {
    if (this.isOver(job) || seconds === 0) return;
    const settled = this.#sequels.get(job)?.settled;
    await (settled?.wait(seconds * 1000, signal) ??
      job.waitWhile((phase) => phase !== "over", seconds * 1000, signal));
  }

  /** The result so far. Throws what ended the job without one. */
  resultOf(job: DaemonJob): JobResult {
    const sequel = this.#sequels.get(job);
    if (sequel?.outcome) {
      if ("error" in sequel.outcome) throw sequel.outcome.error;
      return sequel.outcome.result;
    }
    if (job.error) throw job.error;
    return sequel && job.phase === "over" ? { ...job.snapshot(), state: "running" } : job.snapshot();
  }

  recordOf(job: DaemonJob): JobRecord {
    try {
      return { ...job.record(), ...this.resultOf(job) };
    } catch (error) {
      const refusal = error instanceof Refusal ? error.code : undefined;
      return { ...job.record(), state: "failed", cause: explanationOf(error), refusal };
    }
  }
}
