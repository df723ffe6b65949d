// Whose volume each target is, and what its pod asks for. The survey does without whatever cannot be read.
import type {
  V1Container,
  V1CSIDriver,
  V1PersistentVolume,
  V1PersistentVolumeClaim,
  V1PersistentVolumeSpec,
  V1Pod,
  V1Volume,
} from "@kubernetes/client-node";
import { type ApiClient, apiPath } from "../../platform/kubernetes/client.ts";
import { listAll, objectReader } from "../../platform/kubernetes/one-off.ts";
import {
  changePolicyOf,
  claimNameOf,
  onlyClaimOf,
  summarize,
  uidOf,
  volumesThatMayBe,
} from "../../platform/kubernetes/pod-spec.ts";
import { accessOf, type ContainerUser } from "../../platform/kubernetes/pod-users.ts";
import { messageOf } from "../../platform/util/errors.ts";
import { escapeName } from "../../platform/util/escape.ts";
import type { PodLabel } from "./label.ts";
import type { Target } from "./targets.ts";

/** What a pod may do with its volume that fails on an ID-mapped mount. */
export type MappingRisk = "nfs-export" | "overlay-layer";

export interface PodFacts {
  pod?: { namespace: string; name: string; claim?: string };
  storageClass?: string;
  /** Null for a pod that has none; absent if the pod was not read. */
  fsGroup?: number | null;
  /** Those that mount the volume. */
  containers?: Omit<ContainerUser, "name">[];
  policy?: "on-root-mismatch" | "always";
  /** False where kubelet applies no fsGroup to this kind of volume; absent if that was not read. */
  takesFsGroup?: boolean;
  mappingRisk?: MappingRisk;
  /** Set where the pod asks for the claim read-only. */
  readOnly?: true;
  label?: PodLabel;
}

interface NodePods {
  /** The claims of running pods that kubelet's directory does not show. Their paths are the node's. */
  hostPaths: Target[];
  factsOf(target: Target): Promise<PodFacts | undefined>;
  /** Why something could not be read. `factsOf` may add to them. */
  problems: Set<string>;
}

/** One entry of a pod's `volumes`, with the objects behind it. */
interface Use {
  entry: V1Volume;
  /** The name of its directory under the pod's. */
  volume: string;
  persistent?: V1PersistentVolumeSpec;
}

const nfsPort = 2049;

function containersUsing({ spec }: V1Pod, use?: Use): V1Container[] {
  const all = [...(spec?.initContainers ?? []), ...(spec?.containers ?? [])];
  return use
    ? all.filter(({ volumeMounts }) => volumeMounts?.some(({ name }) => name === use.entry.name))
    : all;
}

/** Both need CAP_SYS_ADMIN, and the pod's spec shows no more than that. */
function mappingRiskOf(containers: V1Container[]): MappingRisk | undefined {
  const able = containers.filter(
    ({ securityContext }) =>
      securityContext?.privileged ||
      securityContext?.capabilities?.add?.some((name) => /^(CAP_)?(SYS_ADMIN|ALL)$/i.test(name)),
  );
  if (able.length === 0) return undefined;
  const servesNfs = able.some(({ ports }) => ports?.some(({ containerPort }) => containerPort === nfsPort));
  return servesNfs ? "nfs-export" : "overlay-layer";
}

function labelOf({ spec }: V1Pod, containers: V1Container[], use?: Use): PodLabel {
  const option = ({ securityContext }: V1Container, field: "type" | "level") =>
    securityContext?.seLinuxOptions?.[field] || spec?.securityContext?.seLinuxOptions?.[field];
  const confined = containers.filter(
    (each) => !each.securityContext?.privileged && option(each, "type") !== "spc_t",
  );
  const isConfined = confined.length > 0 && !spec?.hostPID && !spec?.hostIPC;
  const level = confined.every((each) => option(each, "level")) ? "fixed" : "random";
  return {
    level: isConfined ? level : "unconfined",
    asksForRelabel: spec?.securityContext?.seLinuxChangePolicy === "Recursive",
    isOnlyPod: Boolean(use?.entry.csi || use?.persistent?.accessModes?.includes("ReadWriteOncePod")),
  };
}

function describe(object: V1Pod, { volume, source }: Target, use?: Use): PodFacts {
  const pod = summarize(object);
  const claim = use ? claimNameOf(pod, use.entry) : onlyClaimOf(pod, volume);
  const storageClass = use?.persistent?.storageClassName;
  const containers = containersUsing(object, use);
  return {
    pod: {
      namespace: escapeName(pod.namespace),
      name: escapeName(pod.name),
      claim: claim && escapeName(claim),
    },
    storageClass: storageClass ? escapeName(storageClass) : undefined,
    fsGroup: pod.spec.securityContext?.fsGroup ?? null,
    containers: accessOf(pod, use ? [use.entry] : volumesThatMayBe(pod, volume)).containers.map(
      ({ name: _, ...user }) => user,
    ),
    policy: changePolicyOf(pod),
    mappingRisk: source === "csi" ? mappingRiskOf(containers) : undefined,
    readOnly: use?.entry.persistentVolumeClaim?.readOnly || undefined,
    label: labelOf(object, containers, use),
  };
}

/** Reads no more than the Node authorizer lets a kubelet read. Throws if the pods cannot be listed. */
export async function readPods(client: ApiClient, node: string, signal: AbortSignal): Promise<NodePods> {
  const read = objectReader(client, signal);
  const problems = new Set<string>();
  const noted = (error: unknown): undefined => void problems.add(messageOf(error));

  async function useOf(pod: V1Pod, entry: V1Volume): Promise<Use | undefined> {
    const summary = summarize(pod);
    const name = claimNameOf(summary, entry);
    if (!name) return entry.csi || entry.nfs ? { entry, volume: entry.name } : undefined;
    const claim = await read<V1PersistentVolumeClaim>(
      apiPath`/api/v1/namespaces/${summary.namespace}/persistentvolumeclaims/${name}`,
    );
    const volume = claim?.spec?.volumeName;
    if (!volume) return undefined;
    const persistent = await read<V1PersistentVolume>(apiPath`/api/v1/persistentvolumes/${volume}`).catch(
      noted,
    );
    return { entry, volume, persistent: persistent?.spec };
  }

  /** As supportsFSGroup in kubelet's csi_mounter.go, but for its test that the volume names an fsType. */
  async function takesFsGroup({ source, driver }: Target, use?: Use): Promise<boolean | undefined> {
    if (source !== "csi") return source === "local";
    if (!driver) return undefined;
    const object = await read<V1CSIDriver>(apiPath`/apis/storage.k8s.io/v1/csidrivers/${driver}`);
    const policy = object?.spec?.fsGroupPolicy ?? "ReadWriteOnceWithFSType";
    if (policy !== "ReadWriteOnceWithFSType") return policy === "File";
    return use?.persistent?.accessModes?.some((mode) => mode.startsWith("ReadWriteOnce"));
  }

  const fieldSelector = `spec.nodeName=${node},status.phase!=Succeeded,status.phase!=Failed`;
  const pods = new Map<string, { pod: V1Pod; uses: Use[] }>();
  const reads = (await listAll<V1Pod>(client, "/api/v1/pods", { fieldSelector }, signal)).map(async (pod) => {
    const uses = await Promise.all((pod.spec?.volumes ?? []).map((entry) => useOf(pod, entry).catch(noted)));
    pods.set(uidOf(pod), { pod, uses: uses.filter((use) => use !== undefined) });
  });
  await Promise.all(reads);

  return {
    problems,
    hostPaths: [...pods].flatMap(([podUid, { pod, uses }]) =>
      uses.flatMap(({ volume, persistent }): Target | [] => {
        const { path, type } = persistent?.hostPath ?? {};
        const isDirectory = !type || type.startsWith("Directory");
        return path && isDirectory && pod.status?.phase === "Running"
          ? { path, source: "hostPath", podUid, volume }
          : [];
      }),
    ),
    async factsOf(target) {
      const { pod, uses } = pods.get(target.podUid) ?? {};
      if (!pod) return undefined;
      const use = uses?.find(({ volume }) => volume === target.volume);
      return { ...describe(pod, target, use), takesFsGroup: await takesFsGroup(target, use).catch(noted) };
    },
  };
}
