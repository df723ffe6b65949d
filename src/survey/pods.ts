// Whose volume each target is, and what its pod asks for. The survey does without whatever cannot be read.
import { readdir } from "node:fs/promises";
import { type Cluster, connectCluster } from "../kubernetes/cluster.ts";
import { changePolicyOf, onlyClaimOf } from "../kubernetes/pod-spec.ts";
import { PodVolume } from "../kubernetes/pod-volume.ts";
import { messageOf } from "../util/errors.ts";
import { escapeName } from "../util/escape.ts";
import { nodeRootOf, type Target } from "./targets.ts";

export interface PodFacts {
  pod?: { namespace: string; name: string; claim?: string };
  /** Null for a pod that has none; absent if the pod was not read. */
  fsGroup?: number | null;
  policy?: "on-root-mismatch" | "always";
  /** False where the driver's fsGroupPolicy keeps kubelet from applying an fsGroup; absent if that was not read. */
  takesFsGroup?: boolean;
}

const patienceMs = 5000;

/** kubelet names a pod's log directory NAMESPACE_NAME_UID, which takes no credentials to read. */
async function namesFromLogs(nodeRoot: string): Promise<Map<string | undefined, PodFacts>> {
  const directories = await readdir(`${nodeRoot}/var/log/pods`).catch(() => []);
  return new Map(
    directories.map((directory) => {
      const [namespace = "", name = "", uid] = escapeName(directory).split("_");
      return [uid, { pod: { namespace, name } }];
    }),
  );
}

/** As supportsFSGroup in kubelet's csi_mounter.go, but for its test that the volume names an fsType. */
async function takesFsGroup(
  cluster: Cluster,
  { driver, volume }: Target,
  signal: AbortSignal,
): Promise<boolean | undefined> {
  if (!driver) return undefined;
  const policy = await cluster.fsGroupPolicyOf(driver, signal);
  if (policy !== "ReadWriteOnceWithFSType") return policy === "File";
  return (await cluster.accessModesOf(volume, signal)).some((mode) => mode.startsWith("ReadWriteOnce"));
}

async function factsOf(cluster: Cluster, target: Target, signal: AbortSignal): Promise<PodFacts> {
  const use = new PodVolume(cluster, { uid: target.podUid }, target.volume, signal);
  const pod = await use.pod();
  const unknown = (): undefined => undefined;
  const claim = onlyClaimOf(pod, target.volume) ?? (await use.claim().catch(unknown))?.name;
  return {
    pod: {
      namespace: escapeName(pod.namespace),
      name: escapeName(pod.name),
      claim: claim && escapeName(claim),
    },
    fsGroup: pod.spec.securityContext?.fsGroup ?? null,
    policy: changePolicyOf(pod),
    takesFsGroup: await takesFsGroup(cluster, target, signal).catch(unknown),
  };
}

/** The facts of each target, in order, and why some pod could not be read. */
export async function readPods(
  targets: Target[],
  { kubeletDir, kubeconfig }: { kubeletDir: string; kubeconfig?: string },
): Promise<{ facts: PodFacts[]; problem?: string }> {
  const cluster = connectCluster({ kubeletDir, kubernetes: { kubeconfig } }, { warn() {} });
  const signal = AbortSignal.timeout(patienceMs);
  const fromLogs = await namesFromLogs(nodeRootOf(kubeletDir));
  let problem: string | undefined;
  const reads = targets.map((target) =>
    factsOf(cluster, target, signal).catch((error: unknown) => {
      problem ??= messageOf(error);
      return fromLogs.get(target.podUid) ?? {};
    }),
  );
  const facts = await Promise.all(reads);
  cluster.close();
  return { facts, problem };
}
