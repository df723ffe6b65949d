import type { Config } from "../config/schema.ts";
import { Refusal } from "../errors.ts";
import { quote } from "../escape.ts";
import { resolveWishes } from "../prepare/wishes.ts";
import { absolutePath, isAtOrBelow } from "../tree/paths.ts";
import type { Root } from "../tree/root.ts";
import { History } from "./history.ts";
import { DaemonJob } from "./job.ts";
import { MountFinder } from "./mount-finder.ts";
import { Opener } from "./opener.ts";
import type { JobReporter } from "./reporter.ts";
import { JobRunner } from "./runner.ts";
import type { Jobs, Opening, Submission } from "./types.ts";
import { Bell } from "./waiting.ts";

/** How long `submit` waits to learn whether a job is refused, before it hands the job out anyway. */
const decisionMilliseconds = 1000;

/** Work that holds a mount busy, from before its root is opened until after it is closed. */
interface Hold {
  path: string;
  stopper: AbortController;
}

export class JobManager implements Jobs {
  readonly opener: Opener;
  readonly #runner: JobRunner;
  readonly #history: History;
  readonly #unfinished = new Map<string, DaemonJob>();
  /** The job that an identical request would join. */
  readonly #joinable = new Map<string, DaemonJob>();
  readonly #holds = new Set<Hold>();
  readonly #holdEnded = new Bell();
  #stopping: Refusal | undefined;

  constructor(
    config: Config,
    private readonly reporter: JobReporter,
  ) {
    this.opener = new Opener(new MountFinder(config.allowedPaths));
    this.#runner = new JobRunner(config, this.opener, reporter);
    this.#history = new History(config.limits.history);
  }

  async submit(submission: Submission): Promise<DaemonJob> {
    const job = await this.#startOrJoin(submission);
    await job.waitWhile((phase) => phase === "deciding", decisionMilliseconds);
    if (job.error) throw job.error;
    return job;
  }

  async withRoot<T>(
    path: string,
    opening: Opening,
    work: (root: Root, stopper: AbortController) => Promise<T>,
  ): Promise<T> {
    const hold = this.#hold(path);
    let root: Root | undefined;
    try {
      root = await this.opener.open(path, opening);
      hold.stopper.signal.throwIfAborted();
      return await work(root, hold.stopper);
    } finally {
      await this.#letGo(hold, root);
    }
  }

  async glance<T extends object>(path: string, look: () => Promise<T>): Promise<T> {
    const hold = this.#hold(path);
    try {
      return await this.opener.attempt(path, look);
    } finally {
      await this.#letGo(hold);
    }
  }

  releasePath(path: string): Promise<void> {
    const top = absolutePath(path);
    const holds = [...this.#holds].filter((hold) => isAtOrBelow(absolutePath(hold.path), top));
    return this.#stopHolds(holds, new Refusal("unavailable", `${quote(path)} is being unmounted`));
  }

  /** Cancels everything, and takes no more. */
  stop(): Promise<void> {
    this.#stopping = new Refusal("unavailable", "the daemon is stopping; ask again once it is back");
    return this.#stopHolds([...this.#holds], this.#stopping);
  }

  find(id: string): DaemonJob {
    const job = this.#unfinished.get(id) ?? this.#history.get(id);
    if (job) return job;
    throw new Refusal(
      "not-found",
      `there is no job ${quote(id)}; a job is forgotten after a restart, or once limits.history newer ones have ended`,
    );
  }

  unfinished(): DaemonJob[] {
    return [...this.#unfinished.values()];
  }

  /** Oldest first. */
  all(): DaemonJob[] {
    return [...this.#history.all(), ...this.#unfinished.values()].sort((a, b) => a.createdAt - b.createdAt);
  }

  async #startOrJoin(submission: Submission): Promise<DaemonJob> {
    const { kind, request, bestEffort = false, project } = submission;
    const hold = this.#hold(request.path);
    let root: Root | undefined;
    let started = false;
    try {
      const wishes = await resolveWishes(request, { allowNone: project !== undefined });
      root = await this.opener.open(request.path, submission);
      const identity = JSON.stringify([kind, root.key, wishes, bestEffort, project]);
      const twin = this.#joinable.get(identity);
      if (twin && !twin.stopper.signal.aborted) {
        twin.joins++;
        twin.interested++;
        this.reporter.joined(twin, submission.caller);
        return twin;
      }
      const job = new DaemonJob(submission, wishes, hold.stopper);
      started = true;
      void this.#run(job, identity, root, hold);
      return job;
    } finally {
      if (!started) await this.#letGo(hold, root);
    }
  }

  async #run(job: DaemonJob, identity: string, root: Root, hold: Hold): Promise<void> {
    this.#unfinished.set(job.id, job);
    this.#joinable.set(identity, job);
    try {
      job.succeed(await this.#runner.run(job, root));
    } catch (error) {
      job.fail(error);
    }
    if (this.#joinable.get(identity) === job) this.#joinable.delete(identity);
    this.#unfinished.delete(job.id);
    this.#history.add(job);
    this.reporter.finished(job);
    await this.#letGo(hold);
  }

  #hold(path: string): Hold {
    if (this.#stopping) throw this.#stopping;
    const hold = { path, stopper: new AbortController() };
    this.#holds.add(hold);
    return hold;
  }

  async #letGo(hold: Hold, root?: Root): Promise<void> {
    try {
      await root?.close();
    } finally {
      this.#holds.delete(hold);
      this.#holdEnded.ring();
    }
  }

  async #stopHolds(holds: Hold[], reason: Refusal): Promise<void> {
    for (const { stopper } of holds) stopper.abort(reason);
    while (holds.some((hold) => this.#holds.has(hold))) await this.#holdEnded.wait();
  }
}
