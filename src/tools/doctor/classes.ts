// Whether the settings under `nri` can have any effect on the classes that it names.
import type { NriConfig } from "../../platform/config/nri.ts";
import type { Config } from "../../platform/config/schema.ts";
import { type Cluster, connectCluster } from "../../platform/kubernetes/cluster.ts";
import { claimsOf } from "../../platform/kubernetes/pod-spec.ts";
import { quote } from "../../platform/util/escape.ts";
import { type Finding, note, patienceSeconds, warn } from "./finding.ts";

/** By class, the volumes of this node's pods. What cannot be read is left out. */
async function volumesInUse(cluster: Cluster, classes: string[], signal: AbortSignal) {
  const pods = await cluster.pods.all(signal).catch(() => []);
  const reads = claimsOf(pods).map(async ({ namespace, name }) => {
    const { volumeName, storageClass = "" } = await cluster.claim(namespace, name, signal);
    return volumeName && classes.includes(storageClass)
      ? [await cluster.persistentVolume(volumeName, signal)]
      : [];
  });
  return (await Promise.all(reads.map((read) => read.catch(() => [])))).flat();
}

export async function examineClasses(config: Config, nri: NriConfig): Promise<Finding[]> {
  const cluster = connectCluster(config, { warn() {} });
  const signal = AbortSignal.timeout(patienceSeconds * 1000);
  const inUse = volumesInUse(cluster, nri.storageClasses, signal);
  // A class of `local` volumes may have been named for its limits or figures alone.
  const stillServes = nri.track || [nri, ...nri.rules].some(({ limit }) => limit === "size");
  const findings = nri.storageClasses.map(async (name): Promise<Finding[]> => {
    const described = await cluster.storageClass(name, signal).catch(() => undefined);
    const volumes = (await inUse).filter(({ storageClassName }) => storageClassName === name);
    if (volumes.some(({ csi }) => csi)) {
      const detail = `class ${quote(name)} has a CSI driver, so nothing under nri has any effect on it`;
      return [warn("class", detail, "name that driver under csi instead")];
    }
    const makesLocal = described?.metadata?.annotations?.defaultVolumeType === "local";
    if (!makesLocal && !volumes.some(({ local }) => local)) return [];
    const detail = `class ${quote(name)} makes local volumes, which kubelet walks itself, so policy, modes, owner and exclude have no effect on it`;
    const remedy = "for those, use a class of hostPath volumes; see docs/local-volumes.md";
    return [(stillServes ? note : warn)("class", detail, remedy)];
  });
  return (await Promise.all(findings).finally(() => cluster.close())).flat();
}
