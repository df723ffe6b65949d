// Takes one job from its open root to its result. Walks never wait for each other unless they want the same
// tree: the addon shares its threads among them, so a small volume is not held up by a large one.
import type { Config } from "../config/schema.ts";
import { Refusal } from "../errors.ts";
import { quote } from "../escape.ts";
import { checkRoot } from "../prepare/check.ts";
import { prepareRoot } from "../prepare/prepare.ts";
import type { PrepareOptions } from "../request/options.ts";
import { isAtOrBelow } from "../tree/paths.ts";
import type { Root } from "../tree/root.ts";
import type { DaemonJob, JobResult } from "./job.ts";
import type { Opener } from "./opener.ts";
import type { JobReporter } from "./reporter.ts";
import { Bell } from "./waiting.ts";

/** A rival in another process gives no sign when it ends. */
const retryMilliseconds = 500;

export class JobRunner {
  readonly #walking = new Map<DaemonJob, Root>();
  readonly #queued = new Set<DaemonJob>();
  readonly #walkEnded = new Bell();

  constructor(
    private readonly config: Config,
    private readonly opener: Opener,
    private readonly reporter: JobReporter,
  ) {}

  /** Closes `root` before it settles. */
  async run(job: DaemonJob, firstRoot: Root): Promise<JobResult> {
    const { signal } = job.stopper;
    const { request, trustedPrefix, patient, waitForRivals } = job.submission;
    try {
      for (let root = firstRoot; ; ) {
        const rival = this.#rivalOf(job, root);
        try {
          return await this.#attempt(job, root, rival);
        } catch (error) {
          if (!(error instanceof Refusal && error.code === "conflict")) throw error;
          // A rival that was cancelled is about to let go, so it is worth waiting for in any case.
          if (waitForRivals || rival?.stopper.signal.aborted) await this.#waitInQueue(job);
          // One that the engine saw when the root was opened may have ended since, so it gets a second look.
          else if (rival || root !== firstRoot) throw error;
        }
        if (signal.aborted) return job.partialResult("cancelled");
        root = await this.opener.open(request.path, { trustedPrefix, patient });
        if (root.key !== firstRoot.key) {
          await root.close();
          throw new Refusal(
            "conflict",
            `${quote(request.path)} was replaced while its job was queued; ask again`,
          );
        }
      }
    } finally {
      this.#queued.delete(job);
    }
  }

  async #attempt(job: DaemonJob, root: Root, rival: DaemonJob | undefined): Promise<JobResult> {
    try {
      if (rival) throw conflict(job, rival);
      const operation = job.submission.kind === "check" ? checkRoot : prepareRoot;
      return await operation(root, job.wishes, this.#optionsFor(job, root));
    } finally {
      await root.close().finally(() => this.#walking.delete(job) && this.#walkEnded.ring());
    }
  }

  #optionsFor(job: DaemonJob, root: Root): PrepareOptions {
    const { stateDir, threads, maxCallsPerSecond, limits } = this.config;
    const { bestEffort, project, ioPriority = this.config.ioPriority } = job.submission;
    return {
      id: job.id,
      signal: job.stopper.signal,
      stateDir,
      threads,
      maxCallsPerSecond,
      ioPriority,
      bestEffort,
      project,
      onProgress: (progress) => this.reporter.progressed(job, progress),
      beforeWalk: async () => {
        if (this.#walking.size >= limits.walks) {
          throw new Refusal(
            "busy",
            `${limits.walks} walks are running, which is limits.walks; try again later`,
          );
        }
        this.#queued.delete(job);
        this.#walking.set(job, root);
        job.enter("walking");
        this.reporter.started(job);
      },
    };
  }

  async #waitInQueue(job: DaemonJob): Promise<void> {
    const { queue } = this.config.limits;
    if (!this.#queued.has(job) && this.#queued.size >= queue) {
      throw new Refusal("busy", `${queue} jobs wait for their trees, which is limits.queue; try again later`);
    }
    this.#queued.add(job);
    job.enter("queued");
    await this.#walkEnded.wait(retryMilliseconds, job.stopper.signal);
  }

  /** The engine's locks keep writers apart. Looking here too tells which job is in the way. */
  #rivalOf(job: DaemonJob, root: Root): DaemonJob | undefined {
    if (job.submission.kind === "check") return undefined;
    for (const [other, held] of this.#walking) {
      if (other.submission.kind === "prepare" && overlap(root, held)) return other;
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

const conflict = (job: DaemonJob, rival: DaemonJob): Refusal =>
  new Refusal(
    "conflict",
    `${quote(job.submission.request.path)} is taken: job ${rival.id} is preparing ` +
      `${quote(rival.submission.request.path)}; try again when it ends, or cancel it`,
  );
