// Decides which of a pod's volumes are served, and what each needs. A path comes from a PersistentVolume, which
// only an administrator or a provisioner can write, or from kubelet's own layout. Nothing that the pod's author
// wrote, such as a hostPath or a subPath, and no mount that the runtime reports, ever becomes a path.
import type { V1PersistentVolumeSpec, V1Volume } from "@kubernetes/client-node";
import type { PodPlan } from "../../core/records/record.ts";
import { bytesIn } from "../../core/tracking/sizes.ts";
import type { Size } from "../../core/tracking/store/record.ts";
import type { Claim, PodIdentity } from "../../platform/kubernetes/cluster.ts";
import { claimNameOf, type Pod } from "../../platform/kubernetes/pod-spec.ts";
import { accessOf, type PodAccess, usersOf } from "../../platform/kubernetes/pod-users.ts";
import { firstRule, ownershipFor, resolveSettings, type Warn } from "../../platform/kubernetes/settings.ts";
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
  onServer?: string;
}

export interface VolumePlan extends Pick<Source, "path" | "isPodMount">, Pick<PodPlan, "users" | "size"> {
  /** Its name among the pod's volumes. */
  name: string;
  pod: PodIdentity;
  trustedPrefix: string;
  /** The same for every pod that has this volume: its path on the node, or on its server. */
  directory: string;
  /** Its PersistentVolume. */
  volumeName?: string;
  access: PodAccess;
  /** With neither this nor `track`, the pod needs nothing, but other pods' walks must keep its access. */
  request?: PrepareRequest;
  track: boolean;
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
  const access = accessOf(pod, entries);
  const [entry] = entries;
  const found = entry && access.containers.length > 0 && (await findSource(context, pod, entry, signal));
  if (!entry || !found) return undefined;

  const { source, claim, size } = found;
  const identity = { namespace: pod.namespace, name: pod.name, uid: pod.uid, claim: claim?.name };
  const tell: Warn = (reason, message) => warn(context, identity, reason, message);
  const rule = await firstRule(config.rules, { pod: async () => pod, claim: async () => claim });
  const settings = resolveSettings(config, { rule, annotations: claim?.annotations }, tell);
  const { track, exclude } = settings;
  const readOnly = source.readOnly || entries.every((each) => each.persistentVolumeClaim?.readOnly);
  const group = source.hasGroup || readOnly ? undefined : access.fsGroup;
  const needsNothing = group === undefined && !track;
  if (needsNothing && source.hasGroup) return undefined;
  try {
    const { trustedPrefix } = services.allowedPaths.admit(source.path);
    const path = absolutePath(source.path);
    return {
      name: entry.name,
      path,
      directory: source.onServer ?? path,
      volumeName: claim?.volumeName,
      isPodMount: source.isPodMount,
      pod: identity,
      trustedPrefix,
      access,
      users: readOnly ? [] : usersOf(pod),
      request:
        group === undefined
          ? undefined
          : { path, group, exclude, ...ownershipFor(settings, pod, entries, tell) },
      track,
      size: settings.isLimited ? size : undefined,
    };
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    const message = `${subjectOf({ name: entry.name, pod: identity })} is left as it is: ${explanationOf(error)}`;
    if (!needsNothing) warn(context, identity, "VolumeNotPrepared", message);
    return undefined;
  }
}

/** Undefined for a volume that is not served. */
async function findSource(
  { config, services }: PluginContext,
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
  const claim = await services.cluster.claim(pod.namespace, claimName, signal);
  const { volumeName, storageClass = "" } = claim;
  if (!volumeName || !config.storageClasses.includes(storageClass)) return undefined;
  const volume = await services.cluster.persistentVolume(volumeName, signal);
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
  if (nfs)
    return {
      path: mountOf("nfs"),
      isPodMount: true,
      readOnly: nfs.readOnly,
      onServer: `${nfs.server}:${nfs.path}`,
    };
  if (!local) return undefined;
  return isAtOrBelow(local.path, "/dev")
    ? { path: mountOf("local-volume"), hasGroup: true, isPodMount: true }
    : { path: local.path, hasGroup: true };
}

/**
 * What the pod asks of the volume, given the containers that the runtime has described, by name. Undefined if it asks
 * nothing before the first of them.
 */
export function podPlanOf(volume: VolumePlan, described: Map<string, Container>): PodPlan | undefined {
  const { path, request, track, pod, users, size } = volume;
  const containers = volume.access.containers.map((container) => {
    const user = described.get(container.name)?.user;
    if (!user) return container;
    return {
      ...container,
      uid: user.uid,
      groups: [...container.groups, ...user.groups],
      lacksPrimaryGroup: false,
    };
  });
  const begun = containers.filter(({ name }) => described.has(name));
  // These modes go by the pod's users. So they wait for one that the runtime has yet to name, until a container needs them.
  const goesByUsers = request?.modes === "needed" || request?.modes === "keep-private";
  const lacksUser = containers.some(
    ({ name, uid, writes }) => writes && uid === undefined && !described.has(name),
  );
  const isNeededNow = begun.some(({ uid, writes }) => request?.modes !== "needed" || (writes && uid !== 0));
  const waits = goesByUsers && lacksUser && !isNeededNow;
  if (begun.length === 0 && (waits || !(request || track))) return undefined;
  return {
    request: { path, ...(!waits && request), track },
    pod,
    users,
    access: { ...volume.access, containers },
    size,
  };
}

/** False if the container's mounts show that it has not this volume. kubelet names its own mounts after the volume. */
export function mayMount({ sources }: Container, { path, volumeName = "" }: VolumePlan): boolean {
  const names = [namesOf(path).at(-1), volumeName];
  return sources?.some((source) => namesOf(source).some((name) => names.includes(name))) ?? true;
}

/**
 * False if the container's mounts show that none of its volumes is served, so that it need not wait for the API
 * server. They cannot show more: a subPath hides its volume, and the runtime resolves symlinks.
 */
export function mayUseServedVolume(
  { config }: PluginContext,
  { uid }: Pick<Pod, "uid">,
  { sources }: Container,
): boolean {
  const servesClaims = config.storageClasses.length > 0;
  if (!sources) return true;
  return sources.some((source) => {
    const [, inPod] = source.split(`/pods/${uid}/`);
    if (inPod === undefined) return servesClaims;
    const [directory, plugin] = namesOf(inPod);
    if (directory !== "volumes") return directory === "volume-subpaths";
    if (plugin === "kubernetes.io~empty-dir") return config.emptyDir;
    return servesClaims && (plugin === "kubernetes.io~nfs" || plugin === "kubernetes.io~local-volume");
  });
}
