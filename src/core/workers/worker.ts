// The one owner of a volume on this node. It knows the volume's pods, gives its tasks their turns, and is the only
// writer of its state. What a task does in its turn is decided by `prepare/plan.ts`.

import { Condition } from "../../platform/util/async.ts";
import { isRefusal, Refusal } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import type { Job, JobResult } from "../jobs/job.ts";
import type { DesiredState } from "../prepare/desired.ts";
import { type Users, unionOf } from "../prepare/mark-format.ts";
import type { Observed, Plan, Pod, Pods } from "../prepare/model.ts";
import { plan } from "../prepare/plan.ts";
import { type PodHooks, prepareTree, ViewInTheWay } from "../prepare/prepare.ts";
import type { Tree } from "../prepare/tree.ts";
import type { PodUse } from "./pod.ts";
import { conflict, type Slots } from "./slots.ts";
import { assertTransition, type VolumeState } from "./state.ts";
import { GaveWay, type Host, type Task, wasDisplaced } from "./task.ts";

/** A writer in another process gives no sign when it ends. */
const retryMs = 250;

/** What a worker shares with the others. */
export interface Neighbourhood {
  slots: Slots;
  /** The pod that has this target, if one is known. */
  podAt(podMount: string): PodUse | undefined;
  onUnused(worker: VolumeWorker): void;
}

const stranger: Pod = { group: "unknown", users: undefined, since: 0 };

const covers = (all: Users, some: Users): boolean =>
  all === undefined || (some?.every((uid) => all.includes(uid)) ?? false);

export class VolumeWorker {
  readonly #host: Host;
  readonly #around: Neighbourhood;
  readonly #pods = new Set<PodUse>();
  /** From their submission to their end. */
  readonly #tasks = new Set<Task>();
  /** Those that are ready for a turn, in order. */
  readonly #queue: Task[] = [];
  readonly #stateChanged = new Condition();
  #state: VolumeState = { is: "idle" };
  /** The job to which a sweep last gave way. The sweep is not taken up again before that has had its turn. */
  #yieldsTo: Job | undefined;

  /** `key` is that of the volume's root. */
  constructor(
    readonly key: string,
    host: Host,
    around: Neighbourhood,
  ) {
    this.#host = host;
    this.#around = around;
  }

  get isBusy(): boolean {
    return this.#state.is !== "idle";
  }

  addPod(pod: PodUse): void {
    this.#pods.add(pod);
    // A pod that asks for something joins the sweep or takes a turn of its own, which stops the sweep anyway.
    if (pod.asksNothing) this.#restartStaleSweep();
  }

  /** Resolves once no task has the pod's mount open. Other pods that shared such a task get a new one. */
  async removePod(pod: PodUse, reason: Refusal): Promise<void> {
    this.#pods.delete(pod);
    const stopped = [...this.#tasks].filter(({ pods }) => pods[0] === pod);
    for (const task of this.#tasks)
      if (task.pods[0] !== pod) task.pods = task.pods.filter((other) => other !== pod);
    for (const { job } of stopped) job.cancel(reason);
    this.#settle();
    await Promise.allSettled(stopped.map(({ job }) => job.finished));
  }

  /** The plan for a pod, made outside the turns. It may be out of date, so it serves only to rule work out. */
  async preview(pod: PodUse, desired: DesiredState, occasion: Pods["occasion"], tree: Tree): Promise<Plan> {
    const observed = await tree.observe(desired, pod.spec.start);
    return plan(observed, desired, this.#podsOf({ pods: [pod], occasion }, observed));
  }

  /** Adds a waiting pod to a task that does just what it needs, if there is one. */
  join(pod: PodUse, joinKey: string): Task | undefined {
    const state = this.#state;
    for (const task of this.#tasks) {
      if (task.joinKey !== joinKey || task.job.signal.aborted) continue;
      // Behind the sweep, a pod of other users may have made entries that this one needs to be given.
      const isSweep = state.is === "sweeping" && state.task === task;
      if (isSweep && !covers(pod.facts.users, this.#usersNow())) continue;
      task.pods.push(pod);
      this.#host.jobs.join(task.job, pod.spec.caller);
      return task;
    }
    return undefined;
  }

  /** Starts a job for a pod. `opened` is closed in any case. */
  submit(
    pod: PodUse,
    desired: DesiredState,
    occasion: Pods["occasion"],
    opened?: Tree,
    joinKey?: string,
  ): Task {
    const { request, caller, identity, trustedPrefix, bestEffort } = pod.spec;
    const opening = { trustedPrefix, patient: true };
    let task: Task | undefined;
    const run = (job: Job): Promise<JobResult> => {
      const waits = occasion !== "stage";
      task = {
        job,
        occasion,
        path: request.path,
        opening,
        desired,
        options: { bestEffort },
        pods: [pod],
        joinKey,
        waits,
      };
      return this.run(task, opened);
    };
    const unlisted = occasion === "stage" || pod.asksNothing;
    this.#host.jobs.submit({ kind: "prepare", request, caller, pod: identity, unlisted, run });
    return task as Task;
  }

  /** Gives a task its turn, and more turns while another writer is in its way. `opened` is closed in any case. */
  async run(task: Task, opened?: Tree): Promise<JobResult> {
    const { job } = task;
    let result: JobResult | undefined;
    this.#tasks.add(task);
    try {
      for (let tree = opened; !result; tree = undefined) {
        try {
          result = await this.#takeTurn(task, tree);
        } catch (error) {
          await this.#outwait(task, error, tree !== undefined);
        }
      }
      return result;
    } finally {
      this.#tasks.delete(task);
      this.#around.slots.release(job);
      if (job.signal.reason instanceof GaveWay) this.#yieldTo(job.signal.reason.to);
      if (!wasDisplaced(job) && (job.course || task.occasion === "resume")) this.#endSweep(task, result);
      this.#settle();
    }
  }

  /** Takes up a sweep that is owed, if nothing else is to be done. */
  resume(): void {
    if (this.#tasks.size > 0 || this.#yieldsTo) return;
    const ahead = [...this.#pods].filter(({ facts, desired }) => facts.isAhead && desired);
    const pod = ahead.at(-1);
    if (!pod?.desired) return;
    try {
      const task = this.submit(pod, pod.desired, "resume");
      task.pods.push(...ahead.filter((other) => other !== pod && other.facts.group === pod.facts.group));
    } catch (error) {
      // The daemon is stopping, and the next one takes the sweep up.
      if (!(error instanceof Refusal)) throw error;
    }
  }

  #moveTo(next: VolumeState): void {
    assertTransition(this.#state, next);
    this.#state = next;
    this.#stateChanged.notify();
  }

  #settle(): void {
    this.resume();
    if (this.#pods.size === 0 && this.#tasks.size === 0) this.#around.onUnused(this);
  }

  #yieldTo(job: Job | undefined): void {
    if (!job) return;
    this.#yieldsTo = job;
    void Promise.allSettled([job.ready]).then(() => {
      if (this.#yieldsTo === job) this.#yieldsTo = undefined;
      this.resume();
    });
  }

  #endSweep({ job, pods }: Task, result: JobResult | undefined): void {
    for (const { facts, spec } of pods.filter((pod) => pod.facts.isAhead)) {
      facts.isAhead = false;
      spec.onSwept?.(result ?? job.partialResult("cancelled"));
    }
  }

  #restartStaleSweep(): void {
    const state = this.#state;
    if (state.is === "sweeping" && !covers(state.users, this.#usersNow()))
      state.task.job.cancel(new GaveWay());
  }

  async #takeTurn(task: Task, opened: Tree | undefined): Promise<JobResult> {
    const { job, path, opening } = task;
    let tree = opened;
    if (this.isBusy || this.#queue.length > 0) {
      this.#queue.push(task);
      try {
        // A task that waits must not keep its mount busy.
        await tree?.close();
        tree = undefined;
        await this.#untilTurnOf(task);
      } finally {
        this.#queue.splice(this.#queue.indexOf(task), 1);
        this.#stateChanged.notify();
      }
    }
    if (job.signal.aborted) {
      await tree?.close();
      return job.partialResult("cancelled");
    }

    this.#moveTo({ is: "planning", task });
    try {
      tree ??= await this.#host.open(path, opening);
      if (tree.key === this.key) return await this.#prepare(task, tree);
      throw new Refusal("unavailable", `${quote(path)} was replaced while its job was queued`, {
        remedy: "ask again",
      });
    } finally {
      await tree?.close().catch(() => {});
      this.#around.slots.release(job);
      this.#moveTo({ is: "idle" });
    }
  }

  async #untilTurnOf(task: Task): Promise<void> {
    const { job } = task;
    while (!job.signal.aborted && (this.isBusy || this.#queue[0] !== task)) {
      const state = this.#state;
      if (state.is === "walking" || state.is === "sweeping") this.#meet(task, state.task.job);
      await this.#stateChanged.wait(Number.POSITIVE_INFINITY, job.signal);
    }
  }

  /** `other` has the tree. A sweep gives way, and a job that was cancelled is about to let go. */
  #meet(task: Task, other: Job): void {
    if (other.step === "sweeping" && task.occasion !== "resume") other.cancel(new GaveWay(task.job));
    if (!task.waits && !other.signal.aborted) throw conflict(task.job, other);
    this.#around.slots.enqueue(task.job, task.occasion !== "request");
  }

  /** Returns when the task may try again, and throws `error` if it may not. */
  async #outwait(task: Task, error: unknown, wasFirstTry: boolean): Promise<void> {
    const { job, occasion, waits } = task;
    const isForPod = occasion !== "request";
    if (error instanceof InTheWay) {
      this.#meet(task, error.other);
      const { step } = error.other;
      return error.other.waitWhile((now) => now === step, Number.POSITIVE_INFINITY, job.signal);
    }
    const isLocked = isRefusal(error, "conflict") && !(error instanceof ViewInTheWay) && !error.fields.job;
    // A lock that was seen when the root was first opened may have gone since, so it gets a second look.
    if (isLocked && !waits && wasFirstTry) return;
    if (!waits || !(isLocked || (isForPod && isRefusal(error, "busy")))) throw error;
    job.waitingFor = (error as Refusal).problem;
    this.#around.slots.enqueue(job, isForPod);
    await this.#host.clock.sleep(retryMs, job.signal);
  }

  #prepare(task: Task, tree: Tree): Promise<JobResult> {
    const { job, desired, occasion } = task;
    const { clock, pacing, reporter } = this.#host;
    const other = this.#around.slots.writerAround(tree);
    if (other) throw new InTheWay(other);
    const options: Parameters<typeof prepareTree>[2] = {
      ...pacing,
      ...task.options,
      ioPriority: task.options.ioPriority ?? pacing.ioPriority,
      id: job.id,
      signal: job.signal,
      onPlanned: (course) => {
        job.planned = course;
      },
      onProgress: (progress) => reporter.progressed(job, progress),
      beforeWalk: async () => {
        this.#around.slots.admit(job, tree, occasion === "resume");
        this.#moveTo({ is: "walking", task });
      },
    };
    return prepareTree(tree, desired, options, this.#hooksFor(task), clock);
  }

  #usersNow(): Users {
    return unionOf(...Array.from(this.#pods, ({ facts }) => facts.users));
  }

  /** The mount table also shows pods that this worker has not been given, and pods that nobody here knows. */
  #podsOf({ pods, occasion }: Pick<Task, "pods" | "occasion">, observed: Observed): Pods {
    const [first] = pods;
    const mounted = observed.podMounts.map((podMount) => this.#around.podAt(podMount));
    const others = [...new Set([...this.#pods, ...mounted])].filter((pod) => !pod || !pods.includes(pod));
    return {
      occasion,
      served: pods.map(({ facts }) => facts),
      others: others.map((pod) => pod?.facts ?? stranger),
      start: first?.spec.start,
      view: first?.view,
      failed: first?.failed,
    };
  }

  #hooksFor(task: Task): PodHooks {
    const [first] = task.pods;
    let hasOwnView = false;
    let recorded: PodUse[] = [];
    return {
      start: first?.spec.start,
      waitingSince: first?.waitingSince ?? 0,
      podsOf: (observed) => {
        if (first && (hasOwnView || observed.mount.isMapped)) first.facts.ownView = observed.root.gid;
        return this.#podsOf(task, observed);
      },
      beforeRemount: async (view) => {
        // The mounts of the others stay as they are, so this task no longer serves them.
        task.pods = task.pods.slice(0, 1);
        task.joinKey = undefined;
        this.#moveTo({ is: "remounting", task, view });
        await first?.spec.beforeRemount?.(view);
      },
      afterRemount: async (view, failed) => {
        this.#moveTo({ is: "planning", task });
        if (!first) return;
        first.view = view;
        if (failed) first.failed.push(failed);
        else hasOwnView = task.occasion === "start";
        await first.spec.afterRemount?.(view, hasOwnView).catch(() => {});
      },
      mayStartEarly: async (since) => {
        const pods = [...task.pods];
        const answers = await Promise.all(
          pods.map((pod) => pod.facts.isAhead || recordEarlyStart(pod, since)),
        );
        recorded = answers.includes(false) ? [] : pods;
        return recorded.length > 0;
      },
      startEarly: (course, since, users) => {
        this.#moveTo({ is: "sweeping", task, users });
        for (const { facts } of recorded)
          Object.assign(facts, { isAhead: true, since: facts.since ?? since });
        task.job.enter("sweeping");
        task.job.becomeReady(course);
        this.#restartStaleSweep();
      },
    };
  }
}

/** A job of another worker is writing above or below the tree. */
class InTheWay extends Error {
  constructor(readonly other: Job) {
    super(`job ${other.id} is in the way`);
  }
}

export async function recordEarlyStart(pod: PodUse, since: number): Promise<boolean> {
  try {
    await pod.spec.beforeEarlyStart?.(pod.facts.since ?? since);
    return true;
  } catch {
    return false;
  }
}
