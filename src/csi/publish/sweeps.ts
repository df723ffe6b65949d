// The sweeps behind this proxy's running pods. Each is on record, so that a restarted daemon takes it up again.
import { existsSync } from "node:fs";
import { dirname } from "node:path";
import type { Job } from "../../jobs/job.ts";
import { Refusal } from "../../util/errors.ts";
import type { ProxyContext } from "../context.ts";
import type { PublishPlan } from "../plan.ts";
import { PublishJob } from "./job.ts";
import type { TargetRecords } from "./records.ts";
import type { PublishReporter } from "./report.ts";

export class Sweeps {
  readonly #context: ProxyContext;
  readonly #records: TargetRecords;
  readonly #reporter: PublishReporter;
  readonly #byTarget = new Map<string, Job>();

  constructor(context: ProxyContext, records: TargetRecords, reporter: PublishReporter) {
    this.#context = context;
    this.#records = records;
    this.#reporter = reporter;
  }

  /** A job that was itself cancelled, by an unpublish or the daemon's stop, leaves the record as it is. */
  follow(plan: PublishPlan, job: Job): void {
    const { path } = plan.request;
    this.#byTarget.set(path, job);
    void job.finished.then(async (result) => {
      if (this.#byTarget.get(path) === job) this.#byTarget.delete(path);
      if (job.signal.aborted) return;
      this.#reporter.sweepEnded(plan, result);
      await this.#records.update(path, { state: "published" });
    });
  }

  async resumeAll(): Promise<void> {
    for (const { target, state, plan } of this.#records.all()) {
      // An unpublish may have gone straight to the driver. kubelet then removed the directory above the target,
      // which is safe to look at even if the target hangs.
      if (!existsSync(dirname(target))) await this.#records.remove(target);
      else if (state === "sweeping" && !this.#byTarget.has(target)) this.#resume(plan);
    }
  }

  pauseAll(): void {
    const reason = new Refusal("unavailable", "the proxy has handed its driver back");
    for (const job of this.#byTarget.values()) job.cancel(reason);
    this.#byTarget.clear();
  }

  #resume(plan: PublishPlan): void {
    const spec = new PublishJob(this.#context, { plan, start: { ...plan, running: "resuming" } });
    try {
      this.follow(plan, this.#context.services.jobs.submit(spec));
    } catch (error) {
      // The daemon is stopping, and the record stays for the next.
      if (!(error instanceof Refusal)) throw error;
    }
  }
}
