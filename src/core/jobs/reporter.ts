import type { EventEmitter } from "node:events";
import type { Logger } from "pino";
import type { MetricRegistry } from "../../platform/host/metrics.ts";
import type { Caller } from "../../platform/schema/jobs.ts";
import type { Progress } from "../../platform/schema/options.ts";
import { Refusal } from "../../platform/util/errors.ts";
import { escapeName } from "../../platform/util/escape.ts";
import type { Job, JobResult } from "./job.ts";
import { jobMetricsIn, skippableParts } from "./metrics.ts";

const loggedFailures = 3;

/** What happens in the daemon, for `GET /v1/events`. Nothing is stored: a listener hears only what follows. */
export type Events = EventEmitter<{ event: [type: string, data: object] }>;

/** Tells the log, the metrics and the event stream what jobs do. */
export class JobReporter {
  readonly #log: Logger;
  readonly #metrics: ReturnType<typeof jobMetricsIn>;
  readonly #events: Events;

  constructor(log: Logger, registry: MetricRegistry, events: Events) {
    this.#log = log;
    this.#metrics = jobMetricsIn(registry);
    this.#events = events;
  }

  started(job: Job): void {
    this.#publish("job-started", job);
  }

  joined(job: Job, caller: Caller): void {
    this.#metrics.joins.inc();
    this.#log.debug({ id: job.id, caller }, "request joined a job");
  }

  progressed(job: Job, progress: Progress): void {
    const isNewSecond = Math.floor(progress.seconds) > Math.floor(job.counters.seconds);
    this.#countEntries(job, progress);
    job.counters = progress;
    if (isNewSecond) this.#publish("job-progress", job);
  }

  finished(job: Job): void {
    const { kind, caller, request } = job.spec;
    const { pod } = job.record();
    const result = job.snapshot();
    const outcome = job.error instanceof Refusal ? "refused" : result.state;
    this.#countEntries(job, result);
    this.#countJob(kind, outcome, result);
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

  #countEntries({ spec: { kind }, counters: before }: Job, now: Progress | JobResult): void {
    if (now.scanned > before.scanned) this.#metrics.scanned.inc({ kind }, now.scanned - before.scanned);
    if (now.changed > before.changed) this.#metrics.changed.inc(now.changed - before.changed);
  }

  #countJob(kind: string, outcome: string, result: JobResult): void {
    const { jobs, duration, skips, strategies, mended, failures } = this.#metrics;
    jobs.inc({ kind, outcome });
    duration.observe({ kind, outcome }, result.seconds);
    for (const part of skippableParts) {
      const { action, reason } = result[part] ?? {};
      if (kind === "prepare" && action === "skipped" && reason) skips.inc({ part, reason });
    }
    if (result.strategy) strategies.inc({ strategy: result.strategy, reason: result.whyNotFaster ?? "" });
    mended.inc(result.sweep?.mended ?? 0);
    for (const { code } of result.failures) failures.inc({ code });
    const unlisted = result.failed - result.failures.length;
    if (unlisted > 0) failures.inc({ code: "unlisted" }, unlisted);
  }

  #publish(type: string, job: Job): void {
    if (this.#events.listenerCount("event") > 0) this.#events.emit("event", type, job.record());
  }
}
