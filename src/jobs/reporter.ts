import type { Logger } from "pino";
import type { Events } from "../daemon/events.ts";
import { Refusal } from "../errors.ts";
import { escapeName } from "../escape.ts";
import type { JobMetrics } from "../metrics/jobs.ts";
import type { Progress } from "../request/options.ts";
import type { DaemonJob } from "./job.ts";
import type { Caller } from "./types.ts";

const loggedFailures = 3;

/** Tells the log, the metrics and the event stream what jobs do. */
export class JobReporter {
  constructor(
    private readonly log: Logger,
    private readonly metrics: JobMetrics,
    private readonly events: Events,
  ) {}

  started(job: DaemonJob): void {
    this.#publish("job-started", job);
  }

  joined(job: DaemonJob, caller: Caller): void {
    this.metrics.countJoin();
    this.log.debug({ id: job.id, caller }, "request joined a job");
  }

  progressed(job: DaemonJob, progress: Progress): void {
    const isNewSecond = Math.floor(progress.seconds) > Math.floor(job.counters.seconds);
    this.metrics.countEntries(job.submission.kind, job.counters, progress);
    job.counters = progress;
    if (isNewSecond) this.#publish("job-progress", job);
  }

  finished(job: DaemonJob): void {
    const { kind, caller, request } = job.submission;
    const result = job.snapshot();
    const outcome = job.error instanceof Refusal ? "refused" : result.state;
    this.metrics.countEntries(kind, job.counters, result);
    this.metrics.countJob(kind, outcome, result);
    this.#publish("job-finished", job);

    const { path, exclude, label, processType, ...plainWishes } = request;
    const { failures, warnings, mountsSkipped, ...summary } = result;
    const line = {
      kind,
      caller,
      wishes: {
        ...plainWishes,
        label: label && escapeName(label),
        processType: processType && escapeName(processType),
        exclude: exclude?.map(escapeName),
      },
      ...summary,
      outcome,
      differences: undefined,
      joins: job.joins || undefined,
      failures: failures.length > 0 ? failures.slice(0, loggedFailures) : undefined,
      warnings: warnings.length > 0 ? warnings.slice(0, loggedFailures) : undefined,
      err: job.error instanceof Refusal ? undefined : job.error,
    };
    this.log[result.state === "failed" ? "warn" : "info"](line, "job finished");
  }

  #publish(type: string, job: DaemonJob): void {
    if (this.events.listeners > 0) this.events.publish(type, job.record());
  }
}
