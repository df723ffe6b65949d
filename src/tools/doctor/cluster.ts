// Reads from the API server what a publish would, with this process's environment.
import { needsPods, type ProxyEntry, readsPods } from "../../platform/config/csi.ts";
import type { Config } from "../../platform/config/schema.ts";
import { type Cluster, connectCluster } from "../../platform/kubernetes/cluster.ts";
import { claimsOf, type Pod } from "../../platform/kubernetes/pod-spec.ts";
import { PodUnreadable } from "../../platform/kubernetes/unreadable.ts";
import { messageOf } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import { counted } from "../../platform/util/format.ts";
import { type Finding, fail, fine, patienceSeconds, warn } from "./finding.ts";

const patiently = (): AbortSignal => AbortSignal.timeout(patienceSeconds * 1000);

export async function examineCluster(config: Config): Promise<Finding[]> {
  const entries = (config.csi ?? []).filter(({ passthrough }) => !passthrough);
  if (entries.length === 0) return [];
  const cluster = connectCluster(config, { warn() {} });
  try {
    const [{ findings, pods }, readsVolumes] = await Promise.all([
      examinePods(cluster, entries),
      Promise.all(entries.map((entry) => looksAtAccessModes(cluster, entry))),
    ]);
    const readsClaims = entries.some(
      ({ allowAttributes, rules }) => allowAttributes.length > 0 || rules.some((rule) => rule.storageClasses),
    );
    const needsVolume = readsVolumes.includes(true);
    const claim = readsClaims || needsVolume ? await examineClaim(cluster, pods) : {};
    if (readsClaims && claim.finding) findings.push(claim.finding);
    if (needsVolume) findings.push(await examineAccessModes(cluster, claim.volumeName));
    return findings;
  } finally {
    cluster.close();
  }
}

async function examinePods(
  cluster: Cluster,
  entries: ProxyEntry[],
): Promise<{ findings: Finding[]; pods: Pod[] }> {
  if (!cluster.configured) return { findings: [], pods: [] };
  try {
    const signal = patiently();
    const pods = await cluster.pods.all(signal);
    const node = `node ${quote(await cluster.nodeName(signal))}`;
    const finding =
      pods.length > 0
        ? fine("pods", `read ${counted(pods.length, "pod", "pods")} of ${node}`)
        : warn("pods", `the API server lists no pod on ${node}`, "if it has any, set kubernetes.nodeName");
    return { findings: [finding], pods };
  } catch (error) {
    const loss = entries.some(readsPods) ? "so volready stands aside" : "so they get no events";
    const finding = (entries.some(needsPods) ? fail : warn)(
      "pods",
      `pods cannot be read, ${loss}: ${messageOf(error)}`,
      "check kubernetes.kubeconfig, and that it may get, list and watch pods",
    );
    return { findings: [finding], pods: [] };
  }
}

/** A CSIDriver that cannot be read keeps the daemon from attaching, which the daemon reports. */
async function looksAtAccessModes(
  cluster: Cluster,
  { fsGroupPolicy, driver = "" }: ProxyEntry,
): Promise<boolean> {
  const policy = fsGroupPolicy ?? (await cluster.fsGroupPolicyOf(driver, patiently()).catch(() => undefined));
  return policy === "ReadWriteOnceWithFSType";
}

async function examineClaim(
  cluster: Cluster,
  pods: Pod[],
): Promise<{ finding?: Finding; volumeName?: string }> {
  const [first] = claimsOf(pods);
  if (!first) return {};
  try {
    const { volumeName } = await cluster.claim(first.namespace, first.name, patiently());
    return { volumeName, finding: fine("claims", `read claim ${quote(first.name)}`) };
  } catch (error) {
    const detail = `annotations and storage classes are not known: ${messageOf(error)}`;
    return { finding: warn("claims", detail, "let volready get persistentvolumeclaims") };
  }
}

/** The Node authorizer forbids any PersistentVolume but those of the node's pods, so one of those is best. */
async function examineAccessModes(cluster: Cluster, volumeName: string | undefined): Promise<Finding> {
  try {
    await cluster.accessModesOf(volumeName ?? "volready-doctor", patiently());
  } catch (error) {
    if (!(error instanceof PodUnreadable && error.status === 404)) {
      const loss = "a PersistentVolume that lists ReadWriteOnce after another access mode gets no group";
      const retry = volumeName
        ? ""
        : "; with kubelet's own credentials, try again once a pod here has a claim";
      const remedy = cluster.configured
        ? `let volready get persistentvolumes${retry}`
        : "add a kubernetes section";
      return warn("access-modes", `under ReadWriteOnceWithFSType, ${loss}: ${messageOf(error)}`, remedy);
    }
  }
  return fine("access-modes", "PersistentVolumes can be read");
}
