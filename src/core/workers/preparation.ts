// The steps that a pod waits for once it has its mount: look at the volume, track it, and give it its group and label.
import { once } from "node:events";
import type { PrepareResult } from "../../platform/schema/results.ts";
import { waitAtMost } from "../../platform/util/async.ts";
import { systemClock } from "../../platform/util/clock.ts";
import { explanationOf, isRefusal } from "../../platform/util/errors.ts";
import { escapeName } from "../../platform/util/escape.ts";
import { retry } from "../../platform/util/retry.ts";
import { isWalking, type Task } from "../jobs/task.ts";
import { type DesiredState, resolveDesiredState } from "../prepare/desired.ts";
import type { Observed, Plan, Skip } from "../prepare/model.ts";
import { plan } from "../prepare/plan.ts";
import { ViewInTheWay } from "../prepare/prepare.ts";
import {
  asksNothing,
  hasStarted,
  type Outcome,
  type Preparation,
  type VolumePod,
} from "../records/record.ts";
import type { WorkerContext } from "./context.ts";
import { reportUnprepared, reportUntracked } from "./report.ts";
import { covers, podsFor, putAhead, restart, resumeSweep, startTask, tasksOf, usersOf } from "./tasks.ts";

/** Most walks that have not yet written end within this time. */
const overtakeAfterMs = 1000;

/** Looks up the names in a pod's request. Under best effort, a label that is refused must not cost the pod its group. */
export async function desiredFor(
  { bestEffort }: Pick<WorkerContext, "bestEffort">,
  { plan: { request } }: VolumePod,
): Promise<{ desired: DesiredState; refusal?: string }> {
  try {
    return { desired: await resolveDesiredState(request, { allowNone: true }) };
  } catch (error) {
    if (!bestEffort || request.label === undefined) throw error;
    const desired = await resolveDesiredState({ ...request, label: undefined }, { allowNone: true });
    return { desired, refusal: explanationOf(error) };
  }
}

export class PodPreparation implements Preparation {
  readonly startedAt = systemClock.elapsed();
  readonly stopper = new AbortController();
  readonly ended: Promise<Outcome>;
  outcome?: Outcome;
  describeProgress = (): string => "its directory is being opened";
  readonly #context: WorkerContext;
  readonly #pod: VolumePod;

  /** `mayBeRunning` is for a pod that had its mount already, where neither a record nor its status tells. */
  constructor(context: WorkerContext, pod: VolumePod, mayBeRunning: boolean) {
    this.#context = context;
    this.#pod = pod;
    this.ended = this.#run(mayBeRunning)
      .catch((error: unknown) => this.#outcomeOf(error))
      .then((outcome) => {
        this.outcome = outcome;
        return outcome;
      });
  }

  #outcomeOf(error: unknown): Outcome {
    const { signal } = this.stopper;
    if (signal.aborted) return { is: "postponed", cause: explanationOf(signal.reason) };
    const cause = explanationOf(error);
    if (error instanceof ViewInTheWay) return { is: "view-in-the-way", cause };
    if (isRefusal(error, "not-found")) return { is: "missing", cause };
    // The daemon is stopping, or the mount cannot even be opened.
    return { is: isRefusal(error, "unavailable") ? "hindered" : "failed", cause };
  }

  async #run(mayBeRunning: boolean): Promise<Outcome> {
    const pod = this.#pod;
    const { path, group, track } = pod.plan.request;
    let { desired, refusal } = await desiredFor(this.#context, pod);
    const found = await this.#look(desired);
    // kubelet gives the root its group last, so with another group there it has not started the pod.
    if (mayBeRunning && (group === undefined || found.root.gid === group))
      pod.state = { is: "running", since: 0 };
    if (found.mount.isReadOnly) {
      pod.plan = { ...pod.plan, request: { path }, users: [] };
      ({ desired, refusal } = await desiredFor(this.#context, pod));
    }
    const wasRunning = hasStarted(pod);
    const tracking = track && !found.mount.isReadOnly ? await this.#track(found) : undefined;
    this.stopper.signal.throwIfAborted();

    pod.live.desired = desired;
    const result = await this.#context.volumes.hold(path, this.#prepare(desired, found));
    if (result.state === "cancelled")
      return { is: "hindered", cause: result.cause ?? "its job was cancelled" };
    if (result.podMustWait) {
      reportUnprepared(this.#context, pod, result.cause, "waits");
      return { is: "postponed", cause: result.cause ?? "its files cannot be listed" };
    }
    return {
      is: "worked",
      result: refusal ? { ...result, state: "failed", cause: refusal } : result,
      found,
      wasRunning,
      tracking,
    };
  }

  /**
   * kubelet would wait for a mount that does not answer, and so does a CSI pod. kubelet never touches the volume of
   * an NRI pod, which therefore does not wait.
   */
  get #isPatient(): boolean {
    return this.#context.caller.door === "csi";
  }

  #whenFree<T>(attempt: () => Promise<T>): Promise<T> {
    const { signal } = this.stopper;
    const mayPass = (error: unknown): boolean => {
      this.describeProgress = () => explanationOf(error);
      return this.#isPatient && isRefusal(error, "busy", "conflict");
    };
    const unlessStopped = (): Promise<T> => {
      signal.throwIfAborted();
      return attempt();
    };
    return retry(unlessStopped, mayPass, signal);
  }

  async #look(desired: DesiredState): Promise<Observed> {
    const { turns, allowedPaths } = this.#context.services;
    const pod = this.#pod;
    const { request, start } = pod.plan;
    const opening = { ...allowedPaths.admit(request.path), patient: this.#isPatient };
    const tree = await this.#whenFree(() => turns.open(request.path, opening));
    const observed = await tree.observe(desired, start).finally(() => tree.close());
    this.stopper.signal.throwIfAborted();
    pod.live.root = tree.key;
    pod.view = { ...pod.view, mapping: mappingOf(observed, pod) };
    return observed;
  }

  /** Tracking that fails must not cost the pod its group. */
  async #track(found: Observed): Promise<"done" | "failed"> {
    const { services, volumes, caller } = this.#context;
    const { request, pod, start, size } = this.#pod.plan;
    const opening = { ...services.allowedPaths.admit(request.path), patient: this.#isPatient };
    const pods = services.records.othersAt(this.#pod.live.root ?? "", found, []);
    // Tagging moves every ctime, and a walk that is owed behind earlier pods would take that for their work.
    const isRunning = pods.some(({ since }) => since !== undefined) || found.marks.some((mark) => mark.pods);
    const requester = { ...opening, caller, start, pod, size, isRunning };
    this.describeProgress = () => "its files are being given a project ID";
    try {
      await this.#whenFree(() => volumes.track({ path: request.path }, requester));
      return "done";
    } catch (error) {
      this.stopper.signal.throwIfAborted();
      reportUntracked(this.#context, this.#pod, explanationOf(error));
      return "failed";
    }
  }

  async #prepare(desired: DesiredState, found: Observed): Promise<PrepareResult> {
    const pod = this.#pod;
    const wasHeld = pod.state.is === "held";
    let hasWaited = false;
    for (let observed = found; ; observed = await this.#look(desired)) {
      const preview = this.#preview(desired, observed);
      if (this.#needsNoTurn(preview)) return this.#skip(preview);
      // Under kubelet a pod whose root is right does not wait for another pod's walk, which may be stuck.
      const walk = tasksOf(this.#context, pod.volume).find(({ phase }) => phase.is === "walking");
      if (walk && wasHeld && preview.action === "skip" && !preview.mark) {
        if (hasWaited) return this.#overtake(walk, preview);
        await waitAtMost(overtakeAfterMs, walk.job.finished);
        hasWaited = true;
        continue;
      }
      let result: PrepareResult | undefined;
      try {
        result = await this.#resultOf(this.#taskFor(desired));
      } finally {
        // An early start may be on record that never came about.
        if (wasHeld && pod.state.is === "ahead" && result?.state !== "running") pod.state = { is: "held" };
      }
      if (result) return result;
    }
  }

  /** The plan as it would be now. It is made outside the turns, so it serves only to rule work out. */
  #preview(desired: DesiredState, observed: Observed): Plan {
    const pod = this.#pod;
    const occasion = hasStarted(pod) ? "republish" : "start";
    return plan(
      observed,
      desired,
      podsFor(this.#context, { occasion, pods: [pod] }, pod.live.root ?? "", observed),
    );
  }

  /** A pod that asks for nothing, or is ahead already, must neither wait behind a walk nor stop a sweep in vain. */
  #needsNoTurn(preview: Plan): boolean {
    const pod = this.#pod;
    if (!asksNothing(pod.plan.request) && pod.state.is !== "ahead") return false;
    // The mark must name the pod's users. A sweep gives way for that, and a walk begins again before it becomes one.
    const isWalked = tasksOf(this.#context, pod.volume).some(({ phase }) => phase.is === "walking");
    if (preview.action === "skip") return !preview.mark || isWalked;
    // A sweep needs no second one unless the root has lost bits.
    return preview.action === "walk" && preview.rootBits === 0 && pod.state.is === "ahead";
  }

  #skip(preview: Plan): PrepareResult {
    const mapping = "decisions" in preview ? preview.mapping : undefined;
    const { volume, plan } = this.#pod;
    resumeSweep(this.#context, volume);
    const counts = { scanned: 0, changed: 0, vanished: 0, failed: 0, seconds: 0 };
    const lists = { failures: [], warnings: [], mountsSkipped: [] };
    return { id: "", path: escapeName(plan.request.path), state: "skipped", ...counts, ...lists, mapping };
  }

  /** A walk that was planned while no pod ran would take the setgid bit from under this one, so it is planned again. */
  #overtake({ job }: Task, preview: Skip): PrepareResult {
    if (![...this.#pod.volume.pods.values()].some(hasStarted)) restart(job);
    const ownership = preview.decisions.ownership && ({ action: "skipped", reason: "root-matches" } as const);
    return { ...this.#skip(preview), ownership, strategy: preview.mapping ? "mapped" : "skipped" };
  }

  /** Joins a task that does just what the pod needs, or else starts one. */
  #taskFor(desired: DesiredState): Task {
    const [context, pod] = [this.#context, this.#pod];
    if (hasStarted(pod)) return startTask(context, { occasion: "republish", pods: [pod], desired });
    const { users, access, start } = pod.plan;
    const joinKey = pod.hasOwnView
      ? undefined
      : JSON.stringify([pod.live.root, desired, users, access, start, pod.view]);
    // Behind a walk, a running pod may have made entries that kubelet would give to this one.
    const needsWholeWalk = desired.policy === "always" && [...pod.volume.pods.values()].some(hasStarted);
    const fits = (task: Task): boolean =>
      task.joinKey === joinKey &&
      !task.job.signal.aborted &&
      !(needsWholeWalk && isWalking(task)) &&
      (task.phase.is !== "sweeping" || covers(users, usersOf(pod.volume)));
    const task = joinKey === undefined ? undefined : tasksOf(context, pod.volume).find(fits);
    if (!task) return startTask(context, { occasion: "start", pods: [pod], desired, joinKey });
    task.pods.push(pod);
    context.services.jobs.join(task.job, context.caller);
    return task;
  }

  /** Undefined if the task went another way, so that the pod needs a new one. */
  async #resultOf(task: Task): Promise<PrepareResult | undefined> {
    const [context, pod] = [this.#context, this.#pod];
    const { signal } = this.stopper;
    const { job } = task;
    this.describeProgress = () => job.describeProgress();
    await Promise.race([job.ready.catch(() => {}), once(signal, "abort")]);
    signal.throwIfAborted();
    if (!task.pods.includes(pod)) return undefined;
    let result = await job.ready;
    if (result.state === "running" && pod.state.is === "held") {
      // The pod has joined a sweep that was already under way.
      if (await putAhead(context, [pod], systemClock.now())) resumeSweep(context, pod.volume);
      else result = await job.finished;
    }
    return result.state === "cancelled" && job.wasDisplaced ? undefined : result;
  }
}

/** The record of a mapping may be lost or older than the mount, so the mount and its root have the last word. */
function mappingOf({ mount, root, lastMapping }: Observed, { view }: VolumePod): Observed["lastMapping"] {
  if (!mount.isMapped) return undefined;
  return (
    view?.mapping ?? (lastMapping && { ...lastMapping, group: { ...lastMapping.group, shown: root.gid } })
  );
}
