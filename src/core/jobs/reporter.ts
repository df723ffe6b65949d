import type { Logger } from "pino";
import type { Caller } from "../../platform/schema/jobs.ts";
import type { Progress } from "../../platform/schema/options.ts";
import { Refusal } from "../../platform/util/errors.ts";
import { escapeName } from "../../platform/util/escape.ts";
import type { Job } from "./job.ts";
import type { JobMetrics } from "./metrics.ts";

const loggedFailures = 3;

interface EventSink {
  readonly listeners: number;
  publish(type: string, data: object): void;
}

/** Tells the log, the metrics and the event stream what jobs do. */
export class JobReporter {
  readonly #log: Logger;
  readonly #metrics: JobMetrics;
  readonly #events: EventSink;

  constructor(log: Logger, metrics: JobMetrics, events: EventSink) {
    this.#log = log;
    this.#metrics = metrics;
    this.#events = events;
  }

  started(job: Job): void {
    this.#publish("job-started", job);
  }

  joined(job: Job, caller: Caller): void {
    this.#metrics.countJoin();
    this.#log.debug({ id: job.id, caller }, "request joined a job");
  }

  progressed(job: Job, progress: Progress): void {
    const isNewSecond = Math.floor(progress.seconds) > Math.floor(job.counters.seconds);
    this.#metrics.countEntries(job.spec.kind, job.counters, progress);
    job.counters = progress;
    if (isNewSecond) this.#publish("job-progress", job);
  }

  finished(job: Job): void {
    const { kind, caller, request } = job.spec;
    const { pod } = job.record();
    const result = job.snapshot();
    const outcome = job.error instanceof Refusal ? "refused" : result.state;
    this.#metrics.countEntries(kind, job.counters, result);
    this.#metrics.countJob(kind, outcome, result);
    this.#publish("job-finished", job);

    const { path, exclude, label, processType, ...plainFields } = request;
    const { failures, warnings, mountsSkipped, ...summary } = result;
    const line = {
      kind,
      caller,
      pod,
      wishes: {
        ...plainFields,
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
    this.#log[result.state === "failed" ? "warn" : "info"](line, "job finished");
    if (result.sweep?.mended) {
      const { id, path, sweep } = result;
      this.#log.warn(
        { id, path, pod, ...sweep },
        "a sweep mended entries with a wrong group, owner or label: the pod may have started too early",
      );
    }
  }

  #publish(type: string, job: Job): void {
    if (this.#events.listeners > 0) this.#events.publish(type, job.record());
  }
}
