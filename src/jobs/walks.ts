// `prepare` and `check` as a job, or as one step of another job. Walks wait for each other only if they want the
// same tree: the addon shares its threads among them, so a small volume is not held up by a large one.
import type { Config } from "../config/schema.ts";
import { checkRoot } from "../prepare/check.ts";
import { type DesiredState, resolveDesiredState } from "../prepare/desired.ts";
import { prepareRoot } from "../prepare/prepare.ts";
import type { PrepareOptions } from "../schema/options.ts";
import type { Opener, Opening, OpenRoot } from "../tree/opener.ts";
import type { Root } from "../tree/root.ts";
import { Condition } from "../util/async.ts";
import { isRefusal, Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { isAtOrBelow } from "../util/paths.ts";
import type { Job, JobResult, JobSpec } from "./job.ts";
import type { JobManager } from "./manager.ts";
import type { JobReporter } from "./reporter.ts";

export interface Submission
  extends Opening,
    Pick<JobSpec, "kind" | "request" | "caller" | "pod">,
    Pick<PrepareOptions, "bestEffort" | "project" | "ioPriority" | "start" | "beforeRemount"> {
  /** Queue behind another writer of the same tree, where the default is a `conflict`. */
  waitForConflicts?: boolean;
}

type WalkConfig = Pick<Config, "stateDir" | "threads" | "maxCallsPerSecond" | "ioPriority" | "limits">;

/** A submission with its names looked up and its root open. */
interface Opened {
  submission: Submission;
  desired: DesiredState;
  open: OpenRoot;
}

/** A writer in another process gives no sign when it ends. */
const retryMs = 500;

export class Walks {
  readonly #config: WalkConfig;
  readonly #opener: Opener;
  readonly #jobs: JobManager;
  readonly #reporter: JobReporter;
  readonly #walking = new Map<Job, Root>();
  readonly #queued = new Set<Job>();
  /** Jobs that a sweep has given way to. It is not taken up again before they have had their turn. */
  readonly #aheadOfSweeps = new Map<Job, Root>();
  readonly #walkEnded = new Condition();

  constructor(config: WalkConfig, opener: Opener, jobs: JobManager, reporter: JobReporter) {
    this.#config = config;
    this.#opener = opener;
    this.#jobs = jobs;
    this.#reporter = reporter;
  }

  /** Starts a job, or joins the one that wants the same for the same inode. Throws a `Refusal`. */
  async submit(submission: Submission): Promise<Job> {
    const { kind, request, caller, pod, bestEffort = false, project, start } = submission;
    const opened = await this.#open(submission);
    const { root } = opened.open;
    // A mapping serves one target only. Without a fast start, a pod can share any caller's walk.
    const mayMap = start && start.idmap !== "off";
    const fastStart = mayMap ? [start, request.path] : [start?.backgroundAfterSeconds, start?.running];
    const key = JSON.stringify([kind, root.key, opened.desired, bestEffort, project, fastStart]);
    // A sweep spares what changed after its own pod started, so a later pod needs a walk of its own.
    const twin = this.#jobs.withKey(key);
    if (twin?.step === "sweeping" && !start?.running) this.#jobs.forget(twin);
    const spec: JobSpec = { key, kind, request, caller, pod, run: (job) => this.#runInTurn(job, opened) };
    let job: Job | undefined;
    try {
      job = this.#jobs.submit(spec);
    } finally {
      if (job?.spec !== spec) await opened.open.close();
    }
    return job.accepted();
  }

  /** The same work, as a step of `job`. */
  async runIn(job: Job, submission: Submission): Promise<JobResult> {
    return this.#runInTurn(job, await this.#open(submission));
  }

  async #open(submission: Submission): Promise<Opened> {
    const { request, project } = submission;
    const desired = await resolveDesiredState(request, { allowNone: project !== undefined });
    return { submission, desired, open: await this.#opener.open(request.path, submission) };
  }

  async #runInTurn(job: Job, first: Opened): Promise<JobResult> {
    const { request, trustedPrefix, patient, waitForConflicts, start } = first.submission;
    const isResuming = start?.running === "resuming";
    try {
      for (let { open } = first; ; ) {
        const other = this.#conflictingJob(job, open.root, isResuming);
        try {
          if (other?.step === "sweeping" && !isResuming) {
            this.#aheadOfSweeps.set(job, open.root);
            other.cancel(givingWay(job));
          }
          if (other) throw conflict(job, other);
          return await this.#walk(job, { ...first, open });
        } catch (error) {
          if (!isRefusal(error, "conflict")) throw error;
          // A job that was cancelled is about to let go, so it is worth waiting for in any case.
          const waits = waitForConflicts || other?.signal.aborted;
          // A lock that was seen when the root was opened may have gone since, so it gets a second look.
          if (!waits && (other || open !== first.open)) throw error;
          await open.close();
          if (waits) await this.#waitInQueue(job);
        } finally {
          await open.close().finally(() => this.#walking.delete(job) && this.#walkEnded.notify());
        }
        if (job.signal.aborted) return job.partialResult("cancelled");
        open = await this.#opener.open(request.path, { trustedPrefix, patient });
        if (open.root.key !== first.open.root.key) {
          await open.close();
          const { path } = request;
          throw new Refusal("conflict", `${quote(path)} was replaced while its job was queued`, {
            path,
            remedy: "ask again",
          });
        }
      }
    } finally {
      this.#queued.delete(job);
      this.#aheadOfSweeps.delete(job);
    }
  }

  #walk(job: Job, { submission, desired, open: { root } }: Opened): Promise<JobResult> {
    const { stateDir, threads, maxCallsPerSecond } = this.#config;
    const {
      kind,
      bestEffort,
      project,
      start,
      beforeRemount,
      ioPriority = this.#config.ioPriority,
    } = submission;
    return (kind === "check" ? checkRoot : prepareRoot)(root, desired, {
      id: job.id,
      signal: job.signal,
      stateDir,
      threads,
      maxCallsPerSecond,
      ioPriority,
      bestEffort,
      project,
      start,
      beforeRemount,
      onPlanned: (course) => {
        job.planned = course;
      },
      onReady: (course) => {
        job.enter("sweeping");
        job.becomeReady(course);
      },
      onProgress: (progress) => this.#reporter.progressed(job, progress),
      beforeWalk: async () => this.#admit(job, root),
    });
  }

  #admit(job: Job, root: Root): void {
    const { walks } = this.#config.limits;
    // A cancelled walk may hang on a dead server for good, so it counts only against its own filesystem.
    const counted = [...this.#walking].filter(
      ([other, held]) => !other.signal.aborted || held.facts.dev === root.facts.dev,
    );
    if (counted.length >= walks) throw atLimit(`${walks} walks are running`, "limits.walks");
    this.#queued.delete(job);
    this.#walking.set(job, root);
    job.enter("walking");
    this.#reporter.started(job);
  }

  async #waitInQueue(job: Job): Promise<void> {
    const { queue } = this.#config.limits;
    if (!this.#queued.has(job) && this.#queued.size >= queue) {
      throw atLimit(`${queue} jobs wait for their trees`, "limits.queue");
    }
    this.#queued.add(job);
    job.enter("queued");
    await this.#walkEnded.wait(retryMs, job.signal);
  }

  /** The tree's lock keeps writers apart. Looking here too tells which job is in the way. */
  #conflictingJob(job: Job, root: Root, isResuming: boolean): Job | undefined {
    if (job.spec.kind === "check") return undefined;
    for (const [other, held] of [...this.#walking, ...(isResuming ? this.#aheadOfSweeps : [])]) {
      if (other.spec.kind === "prepare" && overlap(root, held)) return other;
    }
    return undefined;
  }
}

function overlap(a: Root, b: Root): boolean {
  if (a.key === b.key) return true;
  if (a.facts.mountId !== b.facts.mountId) return false;
  const first = a.facts.realPath.toString("latin1");
  const second = b.facts.realPath.toString("latin1");
  return isAtOrBelow(first, second) || isAtOrBelow(second, first);
}

/** Nobody waits for a sweep. What it still owes is on the root's mark. */
const givingWay = ({ id }: Job): Refusal =>
  new Refusal("conflict", `the sweep gave way to job ${id}`, { job: id });

const atLimit = (problem: string, limit: string): Refusal =>
  new Refusal("busy", `${problem}, which is ${limit}`, { limit, remedy: "try again later" });

const conflict = ({ spec: { request } }: Job, other: Job): Refusal =>
  new Refusal(
    "conflict",
    `${quote(request.path)} is taken: job ${other.id} is preparing ${quote(other.spec.request.path)}`,
    { path: request.path, job: other.id, remedy: "try again when it ends, or cancel it" },
  );
