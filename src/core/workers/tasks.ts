// The tasks that a worker runs for its pods, and how each of their steps changes the volume's record.
import type { PrepareRequest } from "../../platform/schema/request.ts";
import { systemClock } from "../../platform/util/clock.ts";
import { Refusal } from "../../platform/util/errors.ts";
import { escapeName } from "../../platform/util/escape.ts";
import { Displaced, type Job, type JobResult } from "../jobs/job.ts";
import type { Task } from "../jobs/task.ts";
import type { DesiredState } from "../prepare/desired.ts";
import { type Users, unionOf } from "../prepare/mark-format.ts";
import type { Observed, Pods } from "../prepare/model.ts";
import type { PodHooks } from "../prepare/prepare.ts";
import {
  asksNothing,
  factsOf,
  type Stage,
  startOf,
  type VolumePod,
  type VolumeRecord,
} from "../records/record.ts";
import type { WorkerContext } from "./context.ts";
import { reportSweep } from "./report.ts";

/** What a task is to do, and for whom. The tree is reached through `stage`, or else through the first pod's mount. */
export interface Errand {
  occasion: Pods["occasion"];
  pods: [VolumePod, ...VolumePod[]];
  desired: DesiredState;
  stage?: Stage;
  joinKey?: string;
}

export const tasksOf = ({ services }: WorkerContext, volume: VolumeRecord): Task[] =>
  services.turns.tasks.filter(({ pods }) => pods[0]?.volume === volume);

/** What the planner is told of the pods. `root` is the key of the tree that was observed. */
export function podsFor(
  { services }: WorkerContext,
  { occasion, pods, stage }: Pick<Errand, "occasion" | "stage"> & { pods: VolumePod[] },
  root: string,
  observed: Observed,
): Pods {
  const [first] = pods;
  return {
    occasion,
    served: pods.map(factsOf),
    others: services.records.othersAt(root, observed, pods),
    start: first?.plan.start,
    view: (stage ?? first)?.view,
    failed: first && [...first.live.failedViews.keys()],
  };
}

/** Throws a `Refusal` once the daemon is stopping. */
export function startTask(context: WorkerContext, errand: Errand): Task {
  const { services, caller, bestEffort } = context;
  const { occasion, pods, desired, stage, joinKey } = errand;
  const { plan } = pods[0];
  const { track: _, ...asked } = plan.request;
  const request: PrepareRequest = { ...asked, path: stage?.mountPoint ?? asked.path };
  // A stage lies outside allowedPaths. It is changed only for a pod whose target lies inside.
  const opening = { ...(!stage && services.allowedPaths.admit(request.path)), patient: true };
  let task: Task | undefined;
  const run = (job: Job): Promise<JobResult> => {
    const options = { bestEffort: bestEffort || stage !== undefined };
    task = { job, occasion, opening, desired, options, waits: !stage, pods, joinKey, phase: { is: "idle" } };
    return runTask(context, task, errand);
  };
  const unlisted = stage !== undefined || occasion === "missed" || asksNothing(request);
  services.jobs.submit({ kind: "prepare", request, caller, pod: plan.pod, unlisted, run });
  return task as Task;
}

async function runTask(context: WorkerContext, task: Task, errand: Errand): Promise<JobResult> {
  const { turns } = context.services;
  const { job, occasion } = task;
  const { volume, live } = errand.pods[0];
  let result: JobResult | undefined;
  try {
    result = await turns.run(task, hooksFor(context, task, errand));
    // The stage's own job is not listed, so the pod's job tells what failed there.
    return { ...result, warnings: [...new Set([...live.failedViews.values(), ...result.warnings])] };
  } finally {
    if (!job.wasDisplaced && (job.course || occasion === "resume")) endSweep(context, task, result);
    void turns.untilFreeAfter(task).then(() => resumeSweep(context, volume));
  }
}

/** A sweep that has failed or was cancelled is not tried again. The mark leaves its work to the next start. */
function endSweep(context: WorkerContext, { pods }: Task, result: JobResult | undefined): void {
  for (const pod of pods) {
    if (pod.state.is !== "ahead") continue;
    pod.state = { is: "running", since: pod.state.since };
    void context.services.records.save(pod.volume);
    if (result) reportSweep(context, pod, result);
  }
}

/** Takes up a sweep that is owed, unless the volume has other work. */
export function resumeSweep(context: WorkerContext, volume: VolumeRecord): void {
  const ahead = [...volume.pods.values()].filter(({ state, live }) => state.is === "ahead" && live.desired);
  const last = ahead.pop();
  if (!last?.live.desired || tasksOf(context, volume).length > 0) return;
  const peers = ahead.filter(({ plan }) => plan.request.group === last.plan.request.group);
  try {
    startTask(context, { occasion: "resume", pods: [last, ...peers], desired: last.live.desired });
  } catch (error) {
    // The daemon is stopping, or a reload has taken the volume out of allowedPaths.
    if (!(error instanceof Refusal)) throw error;
  }
}

export const covers = (all: Users, some: Users): boolean =>
  all === undefined || (some?.every((uid) => all.includes(uid)) ?? false);

export const usersOf = ({ pods }: VolumeRecord): Users =>
  unionOf(...[...pods.values()].filter(({ state }) => state.is !== "waiting").map(({ plan }) => plan.users));

export const restart = (job: Job): void =>
  job.cancel(new Displaced("conflict", "the walk begins again, since another pod has started"));

/** A sweep spares the work of the users that it was planned with, so it begins again when another user arrives. */
function restartIfStale(job: Job, users: Users, volume: VolumeRecord): void {
  if (!covers(users, usersOf(volume))) restart(job);
}

/** For a pod that starts, or has been found running. Begins again each walk that may harm it. */
export function restartWalksFor(context: WorkerContext, pod: VolumePod): void {
  const { label } = factsOf(pod);
  for (const { phase, job, desired, pods } of tasksOf(context, pod.volume)) {
    if (phase.is === "sweeping") restartIfStale(job, phase.users, pod.volume);
    if (pods.includes(pod)) continue;
    // Under `needed` no pod loses access, and the runtime's relabel for this pod must have no sweep behind it.
    const mayTakeAccess = phase.is === "walking" && desired.modes === "needed";
    const mayRelabel =
      phase.is === "sweeping" && desired.label !== undefined && (label ?? desired.label) !== desired.label;
    if (mayTakeAccess || mayRelabel) restart(job);
  }
}

/** Puts on record that pods start ahead of their walk. If that cannot be stored, they stay as they were. */
export async function putAhead(
  { services }: WorkerContext,
  pods: VolumePod[],
  since: number,
): Promise<boolean> {
  const behind = pods.filter(({ state }) => state.is !== "ahead").map((pod) => ({ pod, before: pod.state }));
  for (const { pod } of behind) pod.state = { is: "ahead", since: startOf(pod) ?? since };
  try {
    if (behind[0]) await services.records.saveOrFail(behind[0].pod.volume);
    return true;
  } catch {
    for (const { pod, before } of behind) if (pod.state.is === "ahead") pod.state = before;
    return false;
  }
}

function hooksFor(context: WorkerContext, task: Task, { pods: [first], stage }: Errand): PodHooks {
  const { records, turns, log } = context.services;
  const { volume } = first;
  const mount = stage ?? first;
  let hadOwnView = first.hasOwnView;
  return {
    start: first.plan.start,
    waitingSince: systemClock.elapsed(),
    podsOf: (observed) => podsFor(context, { ...task, stage }, task.tree?.key ?? "", observed),
    async beforeRemount(view) {
      // The mounts of the others stay as they are, so this task no longer serves them.
      task.pods = [first];
      task.joinKey = undefined;
      turns.moveTo(task, { is: "remounting" });
      hadOwnView = first.hasOwnView;
      if (stage) volume.stage = stage;
      else first.hasOwnView = true;
      Object.assign(mount, { view, isRemounting: true });
      await records.saveOrFail(volume);
    },
    async afterRemount(view, failed) {
      turns.moveTo(task, { is: "planning" });
      Object.assign(mount, { view, isRemounting: undefined });
      if (failed) {
        first.live.failedViews.set(failed.change, failed.warning);
        log.warn({ path: escapeName(task.job.spec.request.path) }, failed.warning);
        first.hasOwnView = hadOwnView;
      }
      await records.save(volume);
    },
    async mayStartEarly(since, users) {
      const isAhead = await putAhead(context, task.pods, since);
      restartIfStale(task.job, users, volume);
      return isAhead;
    },
    startEarly(course, users) {
      turns.moveTo(task, { is: "sweeping", users });
      task.job.becomeReady(course);
    },
  };
}
