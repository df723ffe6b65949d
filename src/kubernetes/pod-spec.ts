// What a pod asks of its volumes that kubelet does not pass on to a driver.

import { readFile } from "node:fs/promises";
import type { V1Container, V1Pod, V1PodSpec } from "@kubernetes/client-node";

export function changePolicyOf({ spec }: V1Pod): "on-root-mismatch" | "always" {
  return spec?.securityContext?.fsGroupChangePolicy === "OnRootMismatch" ? "on-root-mismatch" : "always";
}

/**
 * The label that the runtime would give the whole volume, or undefined where that is not certain.
 * `volume` is its directory's name under the pod: that of an inline volume, or of a PersistentVolume.
 */
export async function fileLabelOf({ spec }: V1Pod, volume: string): Promise<string | undefined> {
  // The runtime does not confine a pod that shares these namespaces with the node.
  if (!spec || spec.hostPID || spec.hostIPC) return undefined;
  const containers = [...(spec.initContainers ?? []), ...spec.containers];
  if (mayUseSubPath(spec, containers, volume)) return undefined;

  const runtime = await runtimeFileContext();
  const labels = containers.map(({ securityContext }) => {
    const options = securityContext?.seLinuxOptions ?? spec.securityContext?.seLinuxOptions;
    if (securityContext?.privileged || options?.type === "spc_t" || !options?.level) return undefined;
    return `${options.user || runtime.user}:${runtime.role}:${runtime.type}:${options.level}`;
  });
  return labels.every((label) => label === labels[0]) ? labels[0] : undefined;
}

/**
 * The runtime relabels only a subPath, and the rest of the volume may belong to pods of other levels.
 * The pod does not say which claim is bound to this volume, so every claim counts.
 */
function mayUseSubPath(spec: V1PodSpec, containers: V1Container[], volume: string): boolean {
  const candidates = (spec.volumes ?? [])
    .filter((entry) => entry.persistentVolumeClaim || entry.ephemeral || entry.name === volume)
    .map(({ name }) => name);
  return containers
    .flatMap(({ volumeMounts }) => volumeMounts ?? [])
    .some((mount) => candidates.includes(mount.name) && Boolean(mount.subPath || mount.subPathExpr));
}

/** The user of the containers that may mount the volume, if they agree. */
export function runAsUserOf({ spec }: V1Pod, volume: string): number | undefined {
  const candidates = (spec?.volumes ?? [])
    .filter((entry) => entry.persistentVolumeClaim || entry.ephemeral || entry.name === volume)
    .map(({ name }) => name);
  const users = [...(spec?.initContainers ?? []), ...(spec?.containers ?? [])]
    .filter(({ volumeMounts }) => volumeMounts?.some(({ name }) => candidates.includes(name)))
    .map(({ securityContext }) => securityContext?.runAsUser ?? spec?.securityContext?.runAsUser);
  return users.every((user) => user === users[0]) ? users[0] : undefined;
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
