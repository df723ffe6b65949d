// Which `context=` on a volume's mount would serve a pod.
import type { V1SELinuxOptions, V1Volume } from "@kubernetes/client-node";
import { containersOf, mountsOf, type Pod, runtimeFileContext } from "./pod-spec.ts";

/**
 * The options of each confined container that mounts any of `volumes`. Where a container has its own, containerd
 * ignores the pod's. It also confines a pod with `hostPID` or `hostIPC`, which CRI-O does not.
 */
function confinementsOf(pod: Pick<Pod, "spec">, volumes: V1Volume[] = []): V1SELinuxOptions[] {
  return containersOf(pod.spec)
    .filter((container) => !container.securityContext?.privileged && mountsOf(container, volumes).length > 0)
    .map(({ securityContext }) => securityContext?.seLinuxOptions ?? {})
    .map((own) => (Object.values(own).some(Boolean) ? own : (pod.spec.securityContext?.seLinuxOptions ?? {})))
    .filter(({ type }) => type !== "spc_t");
}

/** Whether a mount with any context serves the pod, under every runtime. */
export const isUnconfined = (pod: Pick<Pod, "spec">, volumes = pod.spec.volumes): boolean =>
  confinementsOf(pod, volumes).length === 0;

export const getsNewLevel = (pod: Pick<Pod, "spec">, volumes: V1Volume[]): boolean =>
  confinementsOf(pod, volumes).some(({ level }) => !level);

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
  containersOf(pod.spec).flatMap((container) =>
    mountsOf(container, volumes).flatMap(({ subPath }) => subPath || []),
  );
