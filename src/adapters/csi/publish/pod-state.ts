// Whether the pod of a target runs, or is over, where volready has not seen that for itself. The cache of pods may
// lag behind kubelet, so the pod's directory is looked at too.
import { existsSync } from "node:fs";
import { uptime } from "node:os";
import { join } from "node:path";
import type { Cluster } from "../../../platform/kubernetes/cluster.ts";
import { podUidOf } from "../plan.ts";

const statusWaitMs = 2000;
const listWaitMs = 10_000;

/** kubelet makes this directory for the pod's first container, and so only after it has had all its volumes. */
const hasContainers = (target: string): boolean => existsSync(join(target, "../../../../containers"));

/** Whether a container of the pod has started since the node booted. Undefined where that is not known. */
export async function hasStarted(cluster: Cluster, target: string): Promise<boolean | undefined> {
  if (!cluster.configured) return undefined;
  const pod = await cluster.pods
    .read({ uid: podUidOf(target) }, AbortSignal.timeout(statusWaitMs))
    .catch(() => undefined);
  if (pod?.lastStart === "never") return hasContainers(target) ? undefined : false;
  // After a reboot, the status still tells of the containers that ran before it.
  return (pod?.lastStart ?? 0) > Date.now() - uptime() * 1000 || undefined;
}

/** Whether the pod has ended before kubelet gave it any container. False where that is not known. */
export async function endedUnstarted(cluster: Cluster, target: string): Promise<boolean> {
  const uid = podUidOf(target);
  if (!cluster.configured || !uid || hasContainers(target)) return false;
  const isOver = await cluster.pods.find(uid, AbortSignal.timeout(listWaitMs)).then(
    (pod) => pod === undefined || pod.isOver === true,
    () => false,
  );
  return isOver && !hasContainers(target);
}
