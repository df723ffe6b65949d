// What the container runtime's relabel of a volume costs, and whether a context= mount could replace it.
import type { Sample } from "../../platform/native/peek.ts";
import { whyNoLabelByMount } from "../../platform/tree/remount.ts";
import type { Root } from "../../platform/tree/root.ts";

/** What the node knows about a mount that keeps a label on each file. */
export interface FileLabels {
  /** Estimates of the runtime's walk: when every label is right, and when it writes each one. */
  readSeconds: number;
  writeSeconds: number;
  /** Why the daemon would not give this mount a context, whichever pod asks. */
  whyNoContext?: string;
  isStaged: boolean;
}

/** What the API server knows about the pod that uses it. */
export interface PodLabel {
  /** "unconfined" where the runtime labels nothing, and "random" where it picks a new level at each start. */
  level: "fixed" | "random" | "unconfined";
  asksForRelabel: boolean;
  /** Whether no second pod can come: the claim is ReadWriteOncePod, or the volume is inline. */
  isOnlyPod: boolean;
}

export interface LabelVerdict {
  relabelSeconds: number;
  /** Absent where nothing is relabelled. */
  labelByMount?: boolean;
  whyNotByMount?: string;
}

/** The processor's work for one entry, in stats of a cached inode. The runtime goes by full paths. */
const cachedStatsPerLabel = { read: 3, write: 8 };

export function fileLabelsOf(root: Root, sample: Sample): FileLabels | undefined {
  // kubelet's own test. The kernel leaves this option off a context= mount, and off NFS.
  if (!root.mount.superOptions.includes("seclabel")) return undefined;
  const { entries, listSeconds, listed, cachedStatSeconds } = sample;
  const seconds = (stats: number): number =>
    Number((entries * (listSeconds / Math.max(listed, 1) + stats * cachedStatSeconds)).toPrecision(3));
  return {
    readSeconds: seconds(cachedStatsPerLabel.read),
    writeSeconds: seconds(cachedStatsPerLabel.write),
    whyNoContext: whyNoLabelByMount(root.mount),
    isStaged: root.spellings.some((path) => path.endsWith("/globalmount")),
  };
}

function obstacleTo(labels: FileLabels, isCsi: boolean, pod?: PodLabel): string | undefined {
  if (!isCsi) return "it has no CSI driver";
  if (labels.whyNoContext) return labels.whyNoContext;
  if (!labels.isStaged && !pod?.isOnlyPod) return "it is neither staged nor ReadWriteOncePod";
  if (pod?.asksForRelabel) return "its pod has seLinuxChangePolicy: Recursive";
  if (pod?.level === "random") return "its pod has no SELinux level";
  return undefined;
}

/** A pod that was not read is taken to have a level. */
export function judgeLabel(labels: FileLabels | undefined, isCsi: boolean, pod?: PodLabel): LabelVerdict {
  if (!labels || pod?.level === "unconfined") return { relabelSeconds: 0 };
  const whyNotByMount = obstacleTo(labels, isCsi, pod);
  return {
    relabelSeconds: pod?.level === "random" ? labels.writeSeconds : labels.readSeconds,
    labelByMount: !whyNotByMount,
    whyNotByMount,
  };
}
