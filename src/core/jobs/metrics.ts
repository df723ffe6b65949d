// Every label takes its values from a fixed set: no path, name or ID ever becomes one.
import type { MetricRegistry } from "../../platform/host/metrics.ts";
import { skipReasonSchema } from "../../platform/schema/results.ts";
import type { Opener } from "../../platform/tree/opener.ts";
import type { Job } from "./job.ts";

const kind = ["prepare", "check"];
const outcome = ["done", "skipped", "failed", "cancelled", "refused"];
export const skippableParts = ["ownership", "label"] as const;

export const jobMetricsIn = (registry: MetricRegistry) => ({
  jobs: registry.counter("volready_jobs_total", "Finished jobs.", { kind, outcome }),
  joins: registry.counter("volready_job_joins_total", "Requests that joined an identical job."),
  skips: registry.counter("volready_skips_total", "Parts of prepare jobs that were skipped.", {
    part: skippableParts,
    reason: skipReasonSchema.options,
  }),
  scanned: registry.counter("volready_entries_scanned_total", "Names that jobs have read.", { kind }),
  changed: registry.counter("volready_entries_changed_total", "Inodes that jobs have written."),
  failures: registry.counter("volready_entry_failures_total", "Entries that failed, by errno.", { code: [] }),
  strategies: registry.counter(
    "volready_strategies_total",
    "Finished prepare jobs, by the way they went and why not a faster one.",
    { strategy: [], reason: [] },
  ),
  mended: registry.counter(
    "volready_sweep_mended_entries_total",
    "Entries with a wrong group, owner or label that were mended after their pod had started.",
  ),
  duration: registry.histogram(
    "volready_job_duration_seconds",
    "How long finished jobs took.",
    { kind, outcome: ["done", "skipped"] },
    [0.001, 0.01, 0.1, 0.5, 1, 5, 15, 60, 300, 1800],
  ),
});

/** Gauges that are read from the jobs themselves at each scrape. */
export function watchJobs(registry: MetricRegistry, jobs: { unfinished(): Job[] }, opener: Opener): void {
  registry.gauges("volready_jobs_in_flight", "Unfinished jobs.", ["state"], () => {
    const unfinished = jobs.unfinished();
    const queued = unfinished.filter(({ step }) => step === "queued").length;
    return [
      [{ state: "queued" }, queued],
      [{ state: "running" }, unfinished.length - queued],
    ];
  });
  registry.gauge(
    "volready_oldest_job_age_seconds",
    "Age of the oldest unfinished job, or 0.",
    () => jobs.unfinished()[0]?.seconds ?? 0,
  );
  registry.gauge(
    "volready_stuck_opens",
    "Opens of a volume that its filesystem has left unanswered.",
    () => opener.stuck,
  );
}
