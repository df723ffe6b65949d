// Every label takes its values from a fixed set: no path, name or ID ever becomes one.

import { Counter, Gauge, Histogram, type Registry } from "prom-client";
import { type PrepareResult, skipReasonSchema } from "../../platform/schema/results.ts";
import type { Opener } from "../../platform/tree/opener.ts";
import type { Job } from "./job.ts";

type Entries = Pick<PrepareResult, "scanned" | "changed">;

const kinds = ["prepare", "check"];
const parts = ["ownership", "label"] as const;
const outcomes = ["done", "skipped", "failed", "cancelled", "refused"];

export class JobMetrics {
  readonly #jobs: Counter;
  readonly #joins: Counter;
  readonly #skips: Counter;
  readonly #scanned: Counter;
  readonly #changed: Counter;
  readonly #failures: Counter;
  readonly #strategies: Counter;
  readonly #mended: Counter;
  readonly #duration: Histogram;

  constructor(registry: Registry) {
    const counter = (name: string, help: string, ...labelNames: string[]): Counter =>
      new Counter({ name, help, labelNames, registers: [registry] });
    this.#jobs = counter("volready_jobs_total", "Finished jobs.", "kind", "outcome");
    this.#joins = counter("volready_job_joins_total", "Requests that joined an identical job.");
    this.#skips = counter(
      "volready_skips_total",
      "Parts of prepare jobs that were skipped.",
      "part",
      "reason",
    );
    this.#scanned = counter("volready_entries_scanned_total", "Names that jobs have read.", "kind");
    this.#changed = counter("volready_entries_changed_total", "Inodes that jobs have written.");
    this.#failures = counter("volready_entry_failures_total", "Entries that failed, by errno.", "code");
    this.#strategies = counter(
      "volready_strategies_total",
      "Finished prepare jobs, by the way they went and why not a faster one.",
      "strategy",
      "reason",
    );
    this.#mended = counter(
      "volready_sweep_mended_entries_total",
      "Entries with a wrong group, owner or label that were mended after their pod had started.",
    );
    this.#duration = new Histogram({
      name: "volready_job_duration_seconds",
      help: "How long finished jobs took.",
      labelNames: ["kind", "outcome"],
      buckets: [0.001, 0.01, 0.1, 0.5, 1, 5, 15, 60, 300, 1800],
      registers: [registry],
    });

    // increase() misses the first step of a series that appears with it.
    for (const kind of kinds) {
      this.#scanned.inc({ kind }, 0);
      for (const outcome of outcomes) this.#jobs.inc({ kind, outcome }, 0);
      for (const outcome of ["done", "skipped"]) this.#duration.zero({ kind, outcome });
    }
    for (const part of parts) {
      for (const reason of skipReasonSchema.options) this.#skips.inc({ part, reason }, 0);
    }
  }

  countJoin(): void {
    this.#joins.inc();
  }

  countEntries(kind: string, before: Entries, now: Entries): void {
    if (now.scanned > before.scanned) this.#scanned.inc({ kind }, now.scanned - before.scanned);
    if (now.changed > before.changed) this.#changed.inc(now.changed - before.changed);
  }

  countJob(kind: string, outcome: string, result: PrepareResult): void {
    this.#jobs.inc({ kind, outcome });
    this.#duration.observe({ kind, outcome }, result.seconds);
    for (const part of parts) {
      const { action, reason } = result[part] ?? {};
      if (kind === "prepare" && action === "skipped" && reason) this.#skips.inc({ part, reason });
    }
    if (result.strategy)
      this.#strategies.inc({ strategy: result.strategy, reason: result.whyNotFaster ?? "" });
    this.#mended.inc(result.sweep?.mended ?? 0);
    for (const { code } of result.failures) this.#failures.inc({ code });
    const unlisted = result.failed - result.failures.length;
    if (unlisted > 0) this.#failures.inc({ code: "unlisted" }, unlisted);
  }
}

/** Gauges that are read from the jobs themselves at each scrape. */
export function watchJobs(registry: Registry, jobs: { unfinished(): Job[] }, opener: Opener): void {
  const registers = [registry];
  new Gauge({
    name: "volready_jobs_in_flight",
    help: "Unfinished jobs.",
    labelNames: ["state"],
    registers,
    collect() {
      const unfinished = jobs.unfinished();
      const queued = unfinished.filter(({ step }) => step === "queued").length;
      this.set({ state: "queued" }, queued);
      this.set({ state: "running" }, unfinished.length - queued);
    },
  });
  new Gauge({
    name: "volready_oldest_job_age_seconds",
    help: "Age of the oldest unfinished job, or 0.",
    registers,
    collect() {
      this.set(jobs.unfinished()[0]?.seconds ?? 0);
    },
  });
  new Gauge({
    name: "volready_stuck_opens",
    help: "Opens of a volume that its filesystem has left unanswered.",
    registers,
    collect() {
      this.set(opener.stuck);
    },
  });
}
