// What a pod asks of its volumes that kubelet does not pass on to a driver.

import { readFile } from "node:fs/promises";
import type { V1Container, V1ContainerStatus, V1Pod, V1PodSpec, V1Volume } from "@kubernetes/client-node";

/** kubelet hands these to a CSI driver, under a directory name that it makes up. */
const migratedSources = [
  "awsElasticBlockStore",
  "azureDisk",
  "azureFile",
  "cinder",
  "gcePersistentDisk",
  "portworxVolume",
  "rbd",
  "vsphereVolume",
] as const;

/** The parts of a pod that bear on its volumes. */
export interface Pod {
  /** That of its directory: a static pod's is in an annotation of its mirror pod. */
  uid: string;
  namespace: string;
  name: string;
  /** When kubelet took the pod on, in milliseconds since 1970. */
  startTime?: number;
  /** When a container last started, in milliseconds since 1970. Absent where the status does not tell. */
  lastStart?: number | "never";
  /** Set once the pod needs its volumes no more: it has finished, or was deleted and has no container running. */
  isOver?: true;
  /** Its `volumes` are those that volready may serve: claims, inline CSI volumes and emptyDirs. */
  spec: V1PodSpec;
}

export const uidOf = ({ metadata }: V1Pod): string =>
  metadata?.annotations?.["kubernetes.io/config.mirror"] ?? metadata?.uid ?? "";

export const hasFinished = ({ status }: V1Pod): boolean =>
  status?.phase === "Succeeded" || status?.phase === "Failed";

function lastStartOf(statuses: V1ContainerStatus[], phase: string | undefined): Pod["lastStart"] {
  const starts = statuses
    .flatMap(({ state, lastState }) => state?.running ?? state?.terminated ?? lastState?.terminated ?? [])
    .map(({ startedAt }) => (startedAt ? new Date(startedAt).getTime() : 0));
  if (starts.length > 0) return Math.max(...starts);
  return phase === "Pending" ? "never" : undefined;
}

export function summarize(pod: V1Pod): Pod {
  const { metadata = {}, spec, status } = pod;
  const { securityContext, hostPID, hostIPC, hostUsers, volumes } = spec ?? {};
  const statuses = [...(status?.initContainerStatuses ?? []), ...(status?.containerStatuses ?? [])];
  const slim = (containers: V1Container[] | undefined) =>
    (containers ?? []).map(({ name, securityContext, volumeMounts }) => ({
      name,
      securityContext,
      volumeMounts,
    }));
  return {
    uid: uidOf(pod),
    namespace: metadata.namespace ?? "default",
    name: metadata.name ?? "",
    startTime: status?.startTime && new Date(status.startTime).getTime(),
    lastStart: lastStartOf(statuses, status?.phase),
    isOver:
      hasFinished(pod) ||
      (metadata.deletionTimestamp && !statuses.some(({ state }) => state?.running)) ||
      undefined,
    spec: {
      securityContext,
      hostPID,
      hostIPC,
      hostUsers,
      volumes: volumes?.flatMap(slimVolume),
      initContainers: slim(spec?.initContainers),
      containers: slim(spec?.containers),
    },
  };
}

/** Drops attributes and claim templates, which may be large and may hold secrets. */
function slimVolume(volume: V1Volume): V1Volume | [] {
  const { name, csi, ephemeral, emptyDir } = volume;
  if (csi) return { name, csi: { driver: csi.driver } };
  if (ephemeral) return { name, ephemeral: {} };
  return emptyDir || hasOtherName(volume) ? volume : [];
}

const hasOtherName = (volume: V1Volume): boolean =>
  Boolean(volume.persistentVolumeClaim || volume.ephemeral) ||
  migratedSources.some((source) => volume[source]);

/** The claims that these pods name. */
export const claimsOf = (pods: Pod[]): { namespace: string; name: string }[] =>
  pods.flatMap((pod) =>
    (pod.spec.volumes ?? [])
      .flatMap((volume) => claimNameOf(pod, volume) ?? [])
      .map((name) => ({ namespace: pod.namespace, name })),
  );

export const claimNameOf = (pod: Pod, volume: V1Volume): string | undefined =>
  volume.ephemeral ? `${pod.name}-${volume.name}` : volume.persistentVolumeClaim?.claimName;

/**
 * The pod's volumes that may be the one in `directory`. Only an inline CSI volume gives the directory its own
 * name; the pod does not say which claim is bound to which PersistentVolume.
 */
export const volumesThatMayBe = ({ spec }: Pick<Pod, "spec">, directory: string): V1Volume[] =>
  (spec.volumes ?? []).filter((volume) => hasOtherName(volume) || (volume.csi && volume.name === directory));

/** The volume's claim, where the pod alone tells. */
export function onlyClaimOf(pod: Pod, directory: string): string | undefined {
  return agreed(volumesThatMayBe(pod, directory).map((volume) => claimNameOf(pod, volume)));
}

export const containersOf = (spec: V1PodSpec): V1Container[] => [
  ...(spec.initContainers ?? []),
  ...spec.containers,
];

export const mountsOf = ({ volumeMounts }: V1Container, volumes: V1Volume[]) =>
  (volumeMounts ?? []).filter((mount) => volumes.some(({ name }) => name === mount.name));

const agreed = <T>(values: T[]): T | undefined => (new Set(values).size === 1 ? values[0] : undefined);

export function changePolicyOf({ spec }: Pod): "on-root-mismatch" | "always" {
  return spec.securityContext?.fsGroupChangePolicy === "OnRootMismatch" ? "on-root-mismatch" : "always";
}

/** The user of the containers that mount any of `volumes`, if all name the same one. */
export function runAsUserOf({ spec }: Pod, volumes: V1Volume[]): number | undefined {
  return agreed(
    containersOf(spec)
      .filter((container) => mountsOf(container, volumes).length > 0)
      .map(({ securityContext }) => securityContext?.runAsUser ?? spec.securityContext?.runAsUser),
  );
}

/** The label that the runtime would give the whole of each of `volumes`, or undefined where that is not certain. */
export async function fileLabelOf(
  { spec }: Pick<Pod, "spec">,
  volumes: V1Volume[],
): Promise<string | undefined> {
  // The runtime does not confine a pod that shares these namespaces with the node.
  if (spec.hostPID || spec.hostIPC) return undefined;
  const containers = containersOf(spec);
  // The runtime relabels only a subPath, and the rest of the volume may belong to pods of other levels.
  const mounts = containers.flatMap((container) => mountsOf(container, volumes));
  if (mounts.some((mount) => mount.subPath || mount.subPathExpr)) return undefined;

  const runtime = await runtimeFileContext();
  return agreed(
    containers.map(({ securityContext }) => {
      // CRI-O's SelinuxLabel lays a container's options over the pod's, field by field.
      const option = (field: "user" | "type" | "level") =>
        securityContext?.seLinuxOptions?.[field] || spec.securityContext?.seLinuxOptions?.[field];
      if (securityContext?.privileged || option("type") === "spc_t" || !option("level")) return undefined;
      return `${option("user") || runtime.user}:${runtime.role}:${runtime.type}:${option("level")}`;
    }),
  );
}

export interface FileContext {
  user: string;
  role: string;
  type: string;
}

const readOrEmpty = (path: string): Promise<string> => readFile(path, "utf8").catch(() => "");

/** The context, less its level, that container runtimes give to volumes on this node. They read the same files. */
export async function runtimeFileContext(root = ""): Promise<FileContext> {
  const policy = /^SELINUXTYPE=\s*"?([\w.-]+)/m.exec(await readOrEmpty(`${root}/etc/selinux/config`))?.[1];
  const contexts =
    (await readOrEmpty(`${root}/usr/share/containers/selinux/contexts`)) ||
    (await readOrEmpty(`${root}/etc/selinux/${policy}/contexts/lxc_contexts`));
  const [, user = "system_u", role = "object_r", type = "container_file_t"] =
    /^\s*file\s*=\s*"?([\w.-]+):([\w.-]+):([\w.-]+)/m.exec(contexts) ?? [];
  return { user, role, type };
}
