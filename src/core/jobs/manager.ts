// Every job of the daemon: joining by key, listing, history, and cancelling by path.
import type { Caller } from "../../platform/schema/jobs.ts";
import type { Opener } from "../../platform/tree/opener.ts";
import { Refusal } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import { absolutePath, isAtOrBelow } from "../../platform/util/paths.ts";
import { Displaced, Job, type JobSpec } from "./job.ts";
import type { JobReporter } from "./reporter.ts";

export class JobManager {
  readonly #opener: Opener;
  readonly #reporter: JobReporter;
  readonly #historySize: number;
  readonly #unfinished = new Map<string, Job>();
  readonly #byKey = new Map<string, Job>();
  /** Walks and skips are kept apart, so that a storm of skips evicts no walk's result. */
  readonly #history = { walks: new Map<string, Job>(), skips: new Map<string, Job>() };
  #stopping: Refusal | undefined;

  constructor(opener: Opener, reporter: JobReporter, historySize: number) {
    this.#opener = opener;
    this.#reporter = reporter;
    this.#historySize = historySize;
  }

  /** Starts a job, or joins the one with the same key. Throws a `Refusal` once the daemon is stopping. */
  submit(spec: JobSpec): Job {
    if (this.#stopping) throw this.#stopping;
    const twin = spec.key === undefined ? undefined : this.withKey(spec.key);
    if (twin) {
      this.join(twin, spec.caller);
      return twin;
    }
    const job = new Job(spec);
    this.#unfinished.set(job.id, job);
    if (spec.key !== undefined) this.#byKey.set(spec.key, job);
    void this.#run(job);
    return job;
  }

  /** The job that `submit` would join. */
  withKey(key: string): Job | undefined {
    const job = this.#byKey.get(key);
    return job?.signal.aborted ? undefined : job;
  }

  join(job: Job, caller: Caller): void {
    job.join();
    if (!job.spec.unlisted) this.#reporter.joined(job, caller);
  }

  /** Cancels all work at or below `path`, and waits for its descriptors to close. */
  async releasePath(path: string): Promise<void> {
    const reason = new Displaced("unavailable", `${quote(path)} is being unmounted`, { path });
    await Promise.all([this.#cancelBelow(absolutePath(path), reason), this.#opener.release(path, reason)]);
  }

  /** Cancels everything, and takes no more. */
  async stop(): Promise<void> {
    const reason = new Displaced("unavailable", "the daemon is stopping", {
      remedy: "ask again once it is back",
    });
    this.#stopping = reason;
    await Promise.all([this.#cancelBelow("/", reason), this.#opener.stop(reason)]);
  }

  find(id: string): Job {
    const job = this.#unfinished.get(id) ?? this.#history.walks.get(id) ?? this.#history.skips.get(id);
    if (job) return job;
    throw new Refusal("not-found", `there is no job ${quote(id)}`, {
      remedy: "a job is forgotten after a restart, or once limits.history newer ones have ended",
    });
  }

  /** The listed ones, oldest first. */
  unfinished(): Job[] {
    return [...this.#unfinished.values()].filter(({ spec }) => !spec.unlisted);
  }

  /** Oldest first. */
  all(): Job[] {
    const { walks, skips } = this.#history;
    return [...walks.values(), ...skips.values(), ...this.unfinished()].sort(
      (a, b) => a.createdAt - b.createdAt,
    );
  }

  async #run(job: Job): Promise<void> {
    try {
      job.succeed(await job.spec.run(job));
    } catch (error) {
      job.fail(error);
    }
    this.#unfinished.delete(job.id);
    const { key = "" } = job.spec;
    if (this.#byKey.get(key) === job) this.#byKey.delete(key);
    if (job.spec.unlisted) return;
    const history = job.walked ? this.#history.walks : this.#history.skips;
    history.set(job.id, job);
    const [oldest = job.id] = history.keys();
    if (history.size > this.#historySize) history.delete(oldest);
    this.#reporter.finished(job);
  }

  async #cancelBelow(top: string, reason: Refusal): Promise<void> {
    const isBelow = ({ spec }: Job): boolean => isAtOrBelow(absolutePath(spec.request.path), top);
    const jobs = [...this.#unfinished.values()].filter(isBelow);
    for (const job of jobs) job.cancel(reason);
    await Promise.allSettled(jobs.map(({ finished }) => finished));
  }
}
