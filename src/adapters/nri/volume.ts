// Translates what the runtime does with a pod into the steps of one volume's worker. It keeps nothing of its own.
import { hasStarted, type Outcome, type PodPlan, type VolumePod } from "../../core/records/record.ts";
import type { WorkerContext } from "../../core/workers/context.ts";
import { reportReady, reportUnprepared, warn } from "../../core/workers/report.ts";
import { VolumeWorker } from "../../core/workers/worker.ts";
import { systemClock } from "../../platform/util/clock.ts";
import type { PluginContext } from "./context.ts";
import type { VolumePlan } from "./plan.ts";

const workerContextOf = ({ services, volumes }: PluginContext): WorkerContext => ({
  services,
  volumes,
  caller: { door: "nri" },
  bestEffort: true,
});

const workerOf = (context: PluginContext, { volume }: Pick<VolumePod, "volume">): VolumeWorker =>
  new VolumeWorker(workerContextOf(context), volume);

/** Puts the pod on the volume's record, or tells that more of it. */
export function enrol(
  context: PluginContext,
  sandboxId: string,
  volume: VolumePlan,
  plan: PodPlan,
): VolumePod {
  const worker = workerOf(context, { volume: context.services.records.of("nri", volume.directory) });
  const id = `nri ${sandboxId} ${volume.name}`;
  const known = worker.volume.pods.get(id);
  const pod = known ?? worker.arrive(id, volume.path);
  // So far it was only tracked, since its earlier containers needed no group.
  if (known && known.plan.request.group !== plan.request.group) void worker.stopWork(pod);
  worker.replan(pod, plan);
  if (!known) void worker.hold(pod);
  return pod;
}

export const hasFailed = (outcome: Outcome): boolean =>
  outcome.is !== "worked" || outcome.result.state === "failed" || outcome.tracking === "failed";

/**
 * Starts the work unless that was done, and resolves when containers may start. Never rejects. The runtime makes the
 * directory of a hostPath just before the container, so with `mayBeMissing` its absence only puts the work off.
 */
export async function serve(
  context: PluginContext,
  pod: VolumePod,
  { mayBeMissing = false } = {},
): Promise<void> {
  const worker = workerOf(context, pod);
  const earlier = pod.live.preparation;
  if (earlier || !worker.has(pod)) return void (await earlier?.ended);
  const preparation = worker.prepare(pod);
  const outcome = await preparation.ended;
  if (preparation.stopper.signal.aborted) return;
  if (outcome.is === "missing" && mayBeMissing) return worker.forgetPreparation(pod);

  void worker.noteStarted(pod, "now");
  const audience = workerContextOf(context);
  if (outcome.is !== "worked") reportUnprepared(audience, pod, outcome.cause, "starts anyway");
  else if (outcome.result.state === "failed")
    reportUnprepared(audience, pod, outcome.result.cause, "starts anyway");
  else if (outcome.result.note)
    warn(audience, pod, "VolumeNotPrepared", `may not be wholly usable. ${outcome.result.note}`);
  else if ((outcome.result.changed > 0 || outcome.result.seconds > 1) && !outcome.wasRunning)
    reportReady(audience, pod, outcome, (systemClock.elapsed() - preparation.startedAt) / 1000);
}

/**
 * A container that mounts the volume has started. The runtime starts a held one if it loses the plugin, so a walk
 * that was planned for a waiting pod is stopped, and planned again to spare the pod's files.
 */
export function noteRunning(context: PluginContext, pod: VolumePod): void {
  if (hasStarted(pod)) return;
  const worker = workerOf(context, pod);
  const wasAtWork = pod.live.preparation !== undefined;
  void worker.noteStarted(pod, "earlier");
  if (wasAtWork) void worker.stopWork(pod).then(() => serve(context, pod));
}

/** Resolves when nothing more will be put on record for the pod. */
export async function end(
  context: PluginContext,
  pod: VolumePod,
  { isPodMount = false }: VolumePlan,
): Promise<void> {
  const ended = pod.live.preparation?.ended;
  await Promise.all([workerOf(context, pod).remove(pod, { unmounts: isPodMount }), ended]);
}
