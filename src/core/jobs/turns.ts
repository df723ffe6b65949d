// Gives each tree one writer at a time, and keeps the node's walks within their limits. A tree is known by its
// root's inode, so a pod, the API and the tagger meet here however they name it.
import type { Config } from "../../platform/config/schema.ts";
import type { PrepareOptions } from "../../platform/schema/options.ts";
import type { Opening } from "../../platform/tree/opener.ts";
import { Condition } from "../../platform/util/async.ts";
import { isRefusal, Refusal } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import { retry } from "../../platform/util/retry.ts";
import { checkTree } from "../prepare/check.ts";
import { type PodHooks, prepareTree, ViewInTheWay } from "../prepare/prepare.ts";
import type { Tree } from "../prepare/tree.ts";
import { Displaced, type Job, type JobResult } from "./job.ts";
import type { JobReporter } from "./reporter.ts";
import { assertTransition, isWalking, type Phase, type Task } from "./task.ts";

interface Parts {
  /** Read at each use, since a reload changes it. */
  config: Pick<Config, "limits" | "threads" | "maxCallsPerSecond" | "ioPriority">;
  reporter: JobReporter;
  open(path: string, opening: Opening): Promise<Tree>;
}

const atLimit = (problem: string, limit: string): Refusal =>
  new Refusal("busy", `${problem}, which is ${limit}`, { limit, remedy: "try again later" });

const isWriter = ({ job }: Task): boolean => job.spec.kind === "prepare";
const hasSameRoot = (one: Task, other: Task): boolean => one.tree?.key === other.tree?.key;

/** Whether either task's tree holds the other's. */
const meets = (one: Task, other: Task): boolean =>
  one.tree !== undefined &&
  other.tree !== undefined &&
  (hasSameRoot(one, other) || one.tree.overlaps(other.tree));

export class Turns {
  readonly open: Parts["open"];
  readonly #parts: Parts;
  /** From their submission to their end. */
  readonly #tasks = new Set<Task>();
  /** The requests that count towards `limits.queue`. A pod has nowhere else to wait, so it does not count. */
  readonly #queued = new Set<Task>();
  readonly #changed = new Condition();

  constructor(parts: Parts) {
    this.#parts = parts;
    this.open = parts.open;
  }

  get tasks(): Task[] {
    return [...this.#tasks];
  }

  moveTo(task: Task, next: Phase): void {
    assertTransition(task, next);
    task.phase = next;
    if (next.is === "walking" || next.is === "sweeping") task.job.enter(next.is);
    this.#changed.notify();
  }

  /** Resolves once no task wants to write to the tree that `ended` had. */
  async untilFreeAfter(ended: Task): Promise<void> {
    while (this.tasks.some((task) => isWriter(task) && meets(task, ended))) await this.#changed.wait();
  }

  /** Gives a task its turn, and more turns while something is in its way. `opened` is closed in any case. */
  async run(task: Task, hooks: PodHooks | undefined, opened?: Tree): Promise<JobResult> {
    const { job, occasion, waits } = task;
    let unused = opened;
    const takeTurn = (): Promise<JobResult> => {
      const tree = unused;
      unused = undefined;
      return this.#takeTurn(task, hooks, tree);
    };
    let tries = 0;
    const mayPass = (error: unknown): boolean => {
      const isLocked =
        isRefusal(error, "conflict") && !(error instanceof ViewInTheWay || error instanceof Taken);
      // A lock that was seen when the root was first opened may have gone since, so it gets a second look.
      if (!waits) return isLocked && tries++ === 0;
      if (!isLocked && !(occasion !== "request" && isRefusal(error, "busy"))) return false;
      job.waitingFor = (error as Refusal).problem;
      this.#enqueue(task);
      return true;
    };
    this.#tasks.add(task);
    try {
      return await retry(takeTurn, mayPass, job.signal);
    } finally {
      this.#tasks.delete(task);
      this.#queued.delete(task);
      this.#changed.notify();
    }
  }

  async #takeTurn(task: Task, hooks: PodHooks | undefined, opened: Tree | undefined): Promise<JobResult> {
    const { job, desired, opening } = task;
    const { path } = job.spec.request;
    if (job.signal.aborted && !opened) return job.partialResult("cancelled");
    let tree: Tree | undefined = opened ?? (await this.open(path, opening));
    task.tree ??= tree;
    try {
      for (let holder = this.#holderOf(task); holder && !job.signal.aborted; holder = this.#holderOf(task)) {
        if (isWalking(holder)) this.#waitBehind(holder, task);
        // A task that waits must not keep its mount busy.
        await (tree ? tree.close() : this.#changed.wait(Number.POSITIVE_INFINITY, job.signal));
        tree = undefined;
      }
      if (job.signal.aborted) return job.partialResult("cancelled");

      this.moveTo(task, { is: "planning" });
      tree ??= await this.open(path, opening);
      if (tree.key !== task.tree.key) {
        const problem = `${quote(path)} was replaced while its job was queued`;
        throw new Refusal("unavailable", problem, { remedy: "ask again" });
      }
      const options = this.#optionsFor(task);
      return await (isWriter(task)
        ? prepareTree(tree, desired, options, hooks)
        : checkTree(tree, desired, options));
    } finally {
      await tree?.close().catch(() => {});
      if (task.phase.is !== "idle") this.moveTo(task, { is: "idle" });
    }
  }

  /** The task that has the turn at this tree, or is writing above or below it. A check needs no turn. */
  #holderOf(task: Task): Task | undefined {
    const holds = (other: Task): boolean =>
      isWalking(other) ? meets(task, other) : other.phase.is !== "idle" && hasSameRoot(task, other);
    return isWriter(task) ? this.tasks.find((other) => isWriter(other) && holds(other)) : undefined;
  }

  /** A sweep gives way, since nobody waits for it and its mark says what it still owes. Throws for a plain request. */
  #waitBehind(holder: Task, task: Task): void {
    if (holder.phase.is === "sweeping" && task.occasion !== "resume")
      holder.job.cancel(new Displaced("conflict", `the sweep gave way to job ${task.job.id}`));
    // A job that was cancelled is about to let go.
    if (!task.waits && !holder.job.signal.aborted) throw new Taken(task.job, holder.job);
    this.#enqueue(task);
  }

  /** Throws `busy` if the queue is full. */
  #enqueue(task: Task): void {
    const { queue } = this.#parts.config.limits;
    if (task.occasion === "request" && !this.#queued.has(task)) {
      if (this.#queued.size >= queue) throw atLimit(`${queue} jobs wait for their trees`, "limits.queue");
      this.#queued.add(task);
    }
    task.job.enter("queued");
  }

  /** Throws `busy` if too many walks are running. */
  #beginWalk(task: Task): void {
    const { config, reporter } = this.#parts;
    const { walks } = config.limits;
    // Sweeps count only against other sweeps, so that they never keep a pod waiting. A cancelled walk may hang on
    // a dead server for good, so it counts only against its own filesystem.
    const counts = (other: Task): boolean =>
      (other.phase.is === "walking" || (other.phase.is === "sweeping" && task.occasion === "resume")) &&
      (!other.job.signal.aborted || other.tree?.device === task.tree?.device);
    if (this.tasks.filter(counts).length >= walks)
      throw atLimit(`${walks} walks are running`, "limits.walks");
    this.#queued.delete(task);
    this.moveTo(task, { is: "walking" });
    reporter.started(task.job);
  }

  #optionsFor(task: Task): PrepareOptions {
    const { job, options } = task;
    const { config, reporter } = this.#parts;
    return {
      ...options,
      threads: config.threads,
      maxCallsPerSecond: config.maxCallsPerSecond,
      ioPriority: options.ioPriority ?? config.ioPriority,
      id: job.id,
      signal: job.signal,
      onPlanned: (course) => {
        job.planned = course;
      },
      onProgress: (progress) => reporter.progressed(job, progress),
      beforeWalk: async () => this.#beginWalk(task),
    };
  }
}

/** Refuses a request because another job of this daemon has its tree. */
class Taken extends Refusal {
  constructor({ spec: { request } }: Job, holder: Job) {
    const problem = `${quote(request.path)} is taken: job ${holder.id} is preparing ${quote(holder.spec.request.path)}`;
    super("conflict", problem, {
      path: request.path,
      job: holder.id,
      remedy: "try again when it ends, or cancel it",
    });
  }
}
