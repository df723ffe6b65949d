// Decides which of a pod's volumes are served, and what each needs. A path comes from a PersistentVolume, which
// only an administrator or a provisioner can write, or from kubelet's own layout. Nothing that the pod's author
// wrote, such as a hostPath or a subPath, and no mount that the runtime reports, ever becomes a path.
import type { V1PersistentVolumeSpec, V1Volume } from "@kubernetes/client-node";
import { bytesIn } from "../../core/volumes/sizes.ts";
import type { Size } from "../../core/volumes/store/record.ts";
import type { Claim, PodIdentity } from "../../platform/kubernetes/cluster.ts";
import { changePolicyOf, claimNameOf, type Pod, runAsUserOf } from "../../platform/kubernetes/pod-spec.ts";
import { usersOf } from "../../platform/kubernetes/pod-users.ts";
import {
  firstRule,
  ignoredOverrides,
  readOverrides,
  settingsFor,
} from "../../platform/kubernetes/settings.ts";
import type { PrepareRequest } from "../../platform/schema/request.ts";
import { groupBy } from "../../platform/util/collections.ts";
import { explanationOf, Refusal } from "../../platform/util/errors.ts";
import { absolutePath, isAtOrBelow, namesOf } from "../../platform/util/paths.ts";
import type { PluginContext } from "./context.ts";
import type { Container } from "./messages.ts";
import { subjectOf, warn } from "./report.ts";

interface Source {
  path: string;
  /** kubelet applies `fsGroup` to this kind of volume by itself. */
  hasGroup?: boolean;
  /** kubelet mounts it for this pod alone, and unmounts it once the pod has stopped. */
  isPodMount?: boolean;
  readOnly?: boolean;
}

export interface VolumePlan extends Pick<Source, "path" | "isPodMount"> {
  /** Its name among the pod's volumes. */
  name: string;
  pod: PodIdentity;
  trustedPrefix: string;
  /** The containers that mount it. */
  containers: string[];
  /** Those who may change the volume on the pod's behalf. Absent for every user. */
  users?: number[];
  request?: PrepareRequest;
  track: boolean;
  size?: Size;
}

const directoryOf = (kubeletDir: string, { uid }: Pick<Pod, "uid">, plugin: string, name: string): string =>
  `${kubeletDir}/pods/${uid}/volumes/kubernetes.io~${plugin}/${name}`;

/** Throws `PodUnreadable`. A volume that is refused is left out, with an event. */
export async function planPod(context: PluginContext, pod: Pod, signal: AbortSignal): Promise<VolumePlan[]> {
  // A pod may list one claim under several names.
  const byVolume = groupBy(pod.spec.volumes ?? [], (entry) => claimNameOf(pod, entry) ?? entry);
  const plans = Array.from(byVolume.values(), (entries) => planVolume(context, pod, entries, signal));
  return (await Promise.all(plans)).flatMap((plan) => plan ?? []);
}

async function planVolume(
  context: PluginContext,
  pod: Pod,
  entries: V1Volume[],
  signal: AbortSignal,
): Promise<VolumePlan | undefined> {
  const { config, services } = context;
  const { spec } = pod;
  const containers = [...(spec.initContainers ?? []), ...spec.containers]
    .filter(({ volumeMounts }) =>
      volumeMounts?.some((mount) => entries.some(({ name }) => name === mount.name)),
    )
    .map(({ name }) => name);
  const [entry] = entries;
  const found = entry && containers.length > 0 ? await findSource(context, pod, entry, signal) : undefined;
  if (!entry || !found) return undefined;

  const { source, claim, size } = found;
  const identity = { namespace: pod.namespace, name: pod.name, uid: pod.uid, claim: claim?.name };
  const tell = (reason: string, message: string): void =>
    warn(context, identity, reason, `${subjectOf({ name: entry.name, pod: identity })} ${message}`);
  try {
    const annotations = claim?.annotations ?? new Map<string, string>();
    for (const text of ignoredOverrides(annotations, "claim's annotation", config.allowAttributes)) {
      warn(context, identity, "IgnoredSetting", text);
    }
    const overrides = readOverrides(annotations, "claim's annotation", config.allowAttributes);
    const rule = await firstRule(config.rules, { pod: async () => pod, claim: async () => claim });
    const settings = settingsFor(config, rule, overrides);
    const isLimited = settings.limit === "size";
    const track = isLimited || (overrides.track ?? config.track);
    const readOnly = source.readOnly || entries.every((each) => each.persistentVolumeClaim?.readOnly);
    const group = source.hasGroup || readOnly ? undefined : spec.securityContext?.fsGroup;
    if (group === undefined && !track) return undefined;

    const { trustedPrefix } = services.allowedPaths.admit(source.path);
    const path = absolutePath(source.path);
    const setsOwner = group !== undefined && settings.owner === "pod";
    const owner = setsOwner ? runAsUserOf(pod, entries) : undefined;
    if (setsOwner && owner === undefined) {
      tell(
        "OwnerUnclear",
        "keeps its owner: the containers that mount it do not all name the same runAsUser",
      );
    }
    const { modes, exclude } = settings;
    const policy = settings.policy === "pod" ? changePolicyOf(pod) : settings.policy;
    return {
      name: entry.name,
      path,
      isPodMount: source.isPodMount,
      pod: identity,
      trustedPrefix,
      containers,
      users: usersOf(pod),
      request: group === undefined ? undefined : { path, group, owner, policy, modes, exclude },
      track,
      size: isLimited ? size : undefined,
    };
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    tell("VolumeNotPrepared", `is left as it is: ${explanationOf(error)}`);
    return undefined;
  }
}

/** Undefined for a volume that is not served. */
async function findSource(
  { config, services, cluster }: PluginContext,
  pod: Pod,
  entry: V1Volume,
  signal: AbortSignal,
): Promise<{ source: Source; claim?: Claim; size?: Size } | undefined> {
  const { kubeletDir } = services.config;
  // kubelet sizes an emptyDir in memory by itself.
  if (config.emptyDir && entry.emptyDir && !entry.emptyDir.medium) {
    const bytes = bytesIn(entry.emptyDir.sizeLimit);
    const path = directoryOf(kubeletDir, pod, "empty-dir", entry.name);
    return { source: { path, hasGroup: true }, size: bytes ? { bytes } : undefined };
  }

  const claimName = claimNameOf(pod, entry);
  if (!claimName || config.storageClasses.length === 0) return undefined;
  const claim = await cluster().claim(pod.namespace, claimName, signal);
  const { volumeName, storageClass = "" } = claim;
  if (!volumeName || !config.storageClasses.includes(storageClass)) return undefined;
  const volume = await cluster().persistentVolume(volumeName, signal);
  // A claim's author can name any volume and any class. Only the volume's side of the binding can be trusted.
  const isBound = volume.claimRef?.namespace === pod.namespace && volume.claimRef.name === claimName;
  if (!isBound || volume.storageClassName !== storageClass) return undefined;
  const source = sourceOf(volume, (plugin) => directoryOf(kubeletDir, pod, plugin, volumeName));
  return (
    source && {
      source,
      claim,
      size: { bytes: bytesIn(volume.capacity?.storage), persistentVolume: volumeName },
    }
  );
}

function sourceOf(
  { hostPath, nfs, local }: V1PersistentVolumeSpec,
  mountOf: (plugin: string) => string,
): Source | undefined {
  if (hostPath && (!hostPath.type || hostPath.type.startsWith("Directory"))) return { path: hostPath.path };
  if (nfs) return { path: mountOf("nfs"), isPodMount: true, readOnly: nfs.readOnly };
  if (!local) return undefined;
  return isAtOrBelow(local.path, "/dev")
    ? { path: mountOf("local-volume"), hasGroup: true, isPodMount: true }
    : { path: local.path, hasGroup: true };
}

/** What the runtime mounts into every container. */
const runtimeMounts = new Set([
  "/etc/hostname",
  "/etc/resolv.conf",
  "/dev/shm",
  "/run/.containerenv",
  "/run/secrets",
]);

/**
 * False if the container's mounts show that none of its volumes is served, so that it need not wait for the API
 * server. They cannot show more: a subPath hides its volume, and the runtime resolves symlinks.
 */
export function mayUseServedVolume(
  { config }: PluginContext,
  { uid }: Pick<Pod, "uid">,
  { mounts }: Container,
): boolean {
  const servesClaims = config.storageClasses.length > 0;
  return mounts.some(({ source, destination }) => {
    if (!source.startsWith("/") || runtimeMounts.has(destination)) return false;
    const [, inPod] = source.split(`/pods/${uid}/`);
    if (inPod === undefined) return servesClaims;
    const [directory, plugin] = namesOf(inPod);
    if (directory !== "volumes") return directory === "volume-subpaths";
    if (plugin === "kubernetes.io~empty-dir") return config.emptyDir;
    return servesClaims && (plugin === "kubernetes.io~nfs" || plugin === "kubernetes.io~local-volume");
  });
}
