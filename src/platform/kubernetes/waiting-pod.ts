// NodeStage names no pod, so the pod that a volume is staged for is found through its claim.
import type { V1Container, V1SELinuxOptions, V1Volume } from "@kubernetes/client-node";
import { requestLimitMs } from "./client.ts";
import type { Cluster } from "./cluster.ts";
import { claimNameOf, type Pod, runtimeFileContext } from "./pod-spec.ts";
import { untilAborted } from "./shared-call.ts";
import { isDenied } from "./unreadable.ts";

type Reader = Pick<Cluster, "pods" | "claim" | "persistentVolume">;

interface WaitingPod {
  pod: Pod;
  /** That of the PersistentVolume. */
  volumeName: string;
  /** The entries of the pod's `volumes` that are this volume. */
  volumes: V1Volume[];
}

interface Binding {
  volumeName: string;
  driver?: string;
  volumeHandle?: string;
}

const claimsReadAtOnce = 8;

/** What each pod's claims are bound to, by the pod's UID and the claim's name. That cannot change under a pod. */
const knownBindings = new WeakMap<Reader, Map<string, Map<string, Promise<Binding | undefined>>>>();

function bindingsOf(cluster: Reader, pod: Pod): Map<string, Promise<Binding | undefined>> {
  const byPod = knownBindings.get(cluster) ?? new Map();
  if (!knownBindings.has(cluster)) {
    knownBindings.set(cluster, byPod);
    cluster.pods.onGone(({ uid }) => byPod.delete(uid));
  }
  if (!byPod.has(pod.uid)) byPod.set(pod.uid, new Map());
  return byPod.get(pod.uid);
}

/** Many stages share the read, so it has a deadline of its own. Undefined for a claim that is missing or unbound. */
async function readBinding(cluster: Reader, pod: Pod, claim: string): Promise<Binding | undefined> {
  const signal = AbortSignal.timeout(requestLimitMs);
  try {
    const { volumeName } = await cluster.claim(pod.namespace, claim, signal);
    if (!volumeName) return undefined;
    const { csi } = await cluster.persistentVolume(volumeName, signal);
    return { volumeName, driver: csi?.driver, volumeHandle: csi?.volumeHandle };
  } catch (error) {
    // To the Node authorizer, an object that does not exist is a forbidden one.
    if (isDenied(error)) return undefined;
    throw error;
  }
}

function bindingOf(cluster: Reader, pod: Pod, claim: string): Promise<Binding | undefined> {
  const bindings = bindingsOf(cluster, pod);
  const known = bindings.get(claim);
  if (known) return known;
  const reading = readBinding(cluster, pod, claim);
  bindings.set(claim, reading);
  reading.then(
    (binding) => binding ?? bindings.delete(claim),
    () => bindings.delete(claim),
  );
  return reading;
}

/** The pods that kubelet took on last are those that do not run yet. Deleted pods come after all others. */
const byLikelihood = (a: Pod, b: Pod): number =>
  Number(a.terminating ?? false) - Number(b.terminating ?? false) ||
  (b.startTime ?? Number.MAX_SAFE_INTEGER) - (a.startTime ?? Number.MAX_SAFE_INTEGER);

async function search(
  cluster: Reader,
  pods: Pod[],
  isWanted: (binding: Binding) => boolean,
  signal: AbortSignal,
): Promise<WaitingPod | undefined> {
  const uses = pods.sort(byLikelihood).flatMap((pod) => {
    const claims = new Set(pod.spec.volumes?.flatMap((volume) => claimNameOf(pod, volume) ?? []));
    return [...claims].map((claim) => ({ pod, claim }));
  });
  let failure: unknown;
  for (let next = 0; next < uses.length; next += claimsReadAtOnce) {
    const batch = uses
      .slice(next, next + claimsReadAtOnce)
      .map((use) => ({ ...use, read: bindingOf(cluster, use.pod, use.claim) }));
    for (const { pod, claim, read } of batch) {
      const binding = await untilAborted(read, signal).catch((error: unknown) => {
        if (signal.aborted) throw error;
        failure ??= error;
      });
      if (binding && isWanted(binding)) {
        const volumes = pod.spec.volumes?.filter((volume) => claimNameOf(pod, volume) === claim) ?? [];
        return { pod, volumeName: binding.volumeName, volumes };
      }
    }
  }
  // A claim that could not be read may be the one.
  if (failure) throw failure;
  return undefined;
}

/**
 * The newest pod of this node with a claim on the volume. Each claim and its PersistentVolume are read once in
 * a pod's life, however many volumes are staged. A handle is unique only within its `driver`. Throws
 * `PodUnreadable`.
 */
export async function findWaitingPod(
  cluster: Reader,
  volumeHandle: string,
  signal: AbortSignal,
  driver?: string,
): Promise<WaitingPod | undefined> {
  const isWanted = (binding: Binding): boolean =>
    binding.volumeHandle === volumeHandle && (driver ?? binding.driver) === binding.driver;
  const found = await search(cluster, await cluster.pods.all(signal), isWanted, signal);
  if (found && !found.pod.terminating) return found;
  // kubelet may have heard of the pod before we did. Asking for a pod that cannot exist makes a new list.
  await cluster.pods.find("", signal);
  return search(cluster, cluster.pods.cached(), isWanted, signal);
}

const mountsOf = ({ volumeMounts = [] }: V1Container, volumes: V1Volume[] | undefined) =>
  volumeMounts.filter((mount) => volumes?.some(({ name }) => name === mount.name));

const containersOf = ({ spec }: Pick<Pod, "spec">) => [...(spec.initContainers ?? []), ...spec.containers];

/**
 * The options of each confined container that mounts any of `volumes`. Where a container has its own, containerd
 * ignores the pod's. It also confines a pod with `hostPID` or `hostIPC`, which CRI-O does not.
 */
function confinementsOf(pod: Pick<Pod, "spec">, volumes: V1Volume[] | undefined): V1SELinuxOptions[] {
  return containersOf(pod)
    .filter((container) => !container.securityContext?.privileged && mountsOf(container, volumes).length > 0)
    .map(({ securityContext }) => securityContext?.seLinuxOptions ?? {})
    .map((own) => (Object.values(own).some(Boolean) ? own : (pod.spec.securityContext?.seLinuxOptions ?? {})))
    .filter(({ type }) => type !== "spc_t");
}

/** Whether a mount with any context serves the pod, under every runtime. */
export const isUnconfined = (pod: Pick<Pod, "spec">, volumes = pod.spec.volumes): boolean =>
  confinementsOf(pod, volumes).length === 0;

/** The `context=` with which each container can use `volumes`, if there is one and the pod allows it. */
export async function mountLabelOf(pod: Pick<Pod, "spec">, volumes: V1Volume[]): Promise<string | undefined> {
  if (pod.spec.securityContext?.seLinuxChangePolicy === "Recursive") return undefined;
  const [first, ...others] = confinementsOf(pod, volumes);
  if (!first?.level || others.some(({ level }) => level !== first.level)) return undefined;
  const { user, role, type } = await runtimeFileContext();
  return `${first.user || user}:${role}:${type}:${first.level}`;
}

/** For `mountAnew`. A `subPathExpr` is left out, since only kubelet can expand it. */
export const subPathsOf = (pod: Pick<Pod, "spec">, volumes: V1Volume[]): string[] =>
  containersOf(pod).flatMap((container) =>
    mountsOf(container, volumes).flatMap(({ subPath }) => subPath || []),
  );
