// Brings a CSI volume's record in line with what can be seen: the mount table, kubelet's directories and the pod
// cache. So a call that passed the daemon by costs nothing. It runs at each attach and reload, every few seconds,
// and before a pod is planned beside others.
import { existsSync } from "node:fs";
import { uptime } from "node:os";
import { dirname, join } from "node:path";
import type { Cluster } from "../../platform/kubernetes/cluster.ts";
import { isMountPoint, mendMount } from "../../platform/tree/mount-points.ts";
import { systemClock } from "../../platform/util/clock.ts";
import { kubeletNames } from "../../platform/util/paths.ts";
import { hasStarted, isUnanswered, type VolumePod } from "../records/record.ts";
import type { WorkerContext } from "./context.ts";
import type { VolumeWorker } from "./worker.ts";

const statusWaitMs = 2000;
const listWaitMs = 10_000;
/** kubelet pauses for at most 122 s between two tries. */
const longestSilenceMs = 300_000;

/** kubelet makes this directory for the pod's first container, and so only after it has had all its volumes. */
export const hasContainers = (target: string): boolean => existsSync(join(target, "../../../../containers"));

/**
 * Whether a container of the target's pod has started since the node booted. Undefined where that is not known.
 * The cache of pods may lag behind kubelet, so the pod's directory is looked at too.
 */
export async function isSeenRunning(cluster: Cluster, target: string): Promise<boolean | undefined> {
  if (!cluster.configured) return undefined;
  const pod = await cluster.pods
    .read({ uid: kubeletNames(target).podUid }, AbortSignal.timeout(statusWaitMs))
    .catch(() => undefined);
  if (pod?.lastStart === "never") return hasContainers(target) ? undefined : false;
  // After a reboot, the status still tells of the containers that ran before it.
  return (pod?.lastStart ?? 0) > Date.now() - uptime() * 1000 || undefined;
}

/** False where that is not known. A pod that was never read may be another node's. */
async function isOver(cluster: Cluster, { plan }: VolumePod): Promise<boolean> {
  if (!cluster.configured || !plan.pod) return false;
  return cluster.pods.find(plan.pod.uid, AbortSignal.timeout(listWaitMs)).then(
    (pod) => pod === undefined || pod.isOver === true,
    () => false,
  );
}

/** A target need not be a mount point, and one that is none is safe to look at. */
async function hasLeft({ id: target, state, live }: VolumePod): Promise<boolean> {
  if (await isMountPoint(target)) return false;
  if (state.is === "ahead" || state.is === "running") return !existsSync(target);
  // kubelet makes the directory above before its first call, and the driver may be mounting at this moment.
  const mayAskAgain =
    state.is === "waiting" && systemClock.elapsed() - (live.askedAt ?? 0) < longestSilenceMs;
  return !mayAskAgain && !existsSync(dirname(target));
}

/** Drops the pods whose targets have gone, and a stage that has gone. It asks the API server nothing. */
export async function reconcileMounts(worker: VolumeWorker): Promise<void> {
  const { volume } = worker;
  for (const pod of [...volume.pods.values()]) {
    if (pod.live.calls === 0 && (await hasLeft(pod)) && pod.live.calls === 0) await worker.remove(pod);
  }
  const path = volume.stage?.path;
  if (!path || volume.stageTurns.busy) return;
  await worker.inStageTurn(path, async (stage) => {
    const isMounted = (await mendMount(stage.mountPoint)) === "mounted";
    // A stage that volready has lost is mounted again by the next publish, for as long as kubelet wants it.
    const isLost = stage.isRemounting && existsSync(dirname(path));
    if (isMounted && stage.isRemounting) await worker.noteStage(stage);
    else if (!isMounted && !isLost) await worker.noteStage(undefined);
  });
}

interface Findings {
  /** kubelet has started these while the daemon was away. */
  missed: VolumePod[];
  /**
   * kubelet may have forgotten these: an earlier daemon died while it held their publish, and they have since been
   * deleted. Nobody else would unpublish them, and their disks could never move.
   */
  forgotten: VolumePod[];
}

/** Once `signal` is aborted, no sweep is taken up. */
export async function reconcile(
  { services: { cluster } }: WorkerContext,
  worker: VolumeWorker,
  signal: AbortSignal,
): Promise<Findings> {
  await reconcileMounts(worker);
  const findings: Findings = { missed: [], forgotten: [] };
  for (const pod of [...worker.volume.pods.values()]) {
    const isBetweenCalls = (): boolean => worker.has(pod) && pod.live.calls === 0 && !signal.aborted;
    if (pod.state.is === "ahead" && isBetweenCalls() && !pod.live.preparation) await worker.takeUp(pod);
    if (pod.isRemounting && isBetweenCalls() && !pod.live.preparation) await mendMount(pod.id);
    // kubelet's next try for a pod may have gone straight to the driver.
    if (!hasStarted(pod) && isBetweenCalls() && (await isSeenRunning(cluster, pod.id)) && isBetweenCalls()) {
      await worker.noteMissed(pod);
      findings.missed.push(pod);
    }
    // Whatever this daemon has been asked, it sees to the end.
    const isUnattended = (): boolean => isBetweenCalls() && pod.live.askedAt === undefined;
    if (!isUnattended() || pod.state.is === "running") continue;
    const neverStarted = (): boolean => isUnanswered(pod) && !hasContainers(pod.id);
    if (neverStarted() && (await isOver(cluster, pod)) && neverStarted() && isUnattended())
      findings.forgotten.push(pod);
  }
  return findings;
}
