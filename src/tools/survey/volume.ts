// One row of a survey: what the node measured, joined with what the API server knows.
import type { StrategyName } from "../../platform/schema/results.ts";
import { escapeName } from "../../platform/util/escape.ts";
import type { Answer } from "./apart.ts";
import { judgeLabel, type LabelVerdict } from "./label.ts";
import type { Measurement } from "./measure.ts";
import type { PodFacts } from "./pods.ts";
import type { Source, Target } from "./targets.ts";

export interface SurveyedVolume
  extends Omit<PodFacts, "label" | "readOnly">,
    Partial<Omit<Measurement, "inodes" | "kubeletSeconds" | "labels">>,
    Partial<LabelVerdict> {
  /** Only in the survey of a cluster. */
  node?: string;
  path: string;
  source: Source;
  volume: string;
  driver?: string;
  /** Both are null where there is a `problem`. */
  inodes: number | null;
  kubeletSeconds: number | null;
  /** How the pod's next start would be served. kubelet walks a `local` volume whatever volready does. */
  strategy?: Extract<StrategyName, "scanned" | "swept" | "walked" | "skipped"> | "kubelet" | "none";
  problem?: string;
}

/** The head start that a config is advised to have. A volume that is scanned within it needs none. */
export const headStartSeconds = 2;

/** Whether kubelet gives it neither an fsGroup nor a relabel, so that only the NRI plugin would prepare it. */
export const needsNri = ({ source }: { source: Source }): boolean =>
  source === "hostPath" || source === "nfs";

/** An unread pod is taken for the commonest kind, which has the root's group and no fsGroupChangePolicy. */
function strategyFor(volume: SurveyedVolume): SurveyedVolume["strategy"] {
  const { source, readOnly, preparedFor, fsGroup, policy, takesFsGroup, storageClass } = volume;
  if (readOnly || fsGroup === null) return "none";
  const rootMatches = preparedFor !== undefined && preparedFor === (fsGroup ?? preparedFor);
  if (needsNri(volume)) {
    if (!storageClass) return "none";
    return rootMatches ? "skipped" : "walked";
  }
  if (takesFsGroup === false) return "none";
  if (rootMatches && policy === "on-root-mismatch") return "skipped";
  if (source === "local") return "kubelet";
  if (!rootMatches) return "walked";
  return (volume.scanSeconds ?? Number.POSITIVE_INFINITY) <= headStartSeconds ? "scanned" : "swept";
}

export function surveyedVolume(
  target: Target,
  answer: Answer | undefined,
  facts: PodFacts = {},
): SurveyedVolume {
  const { path, source, volume, driver } = target;
  const { label, ...pod } = facts;
  const names = {
    path: escapeName(path),
    source,
    volume: escapeName(volume),
    driver: driver && escapeName(driver),
  };
  if (!answer || "problem" in answer) {
    const problem = answer?.problem ?? "it was not read";
    return { ...names, ...pod, inodes: null, estimated: true, kubeletSeconds: null, risks: [], problem };
  }
  const { labels, ...measured } = answer;
  const row = {
    ...names,
    ...pod,
    ...measured,
    ...judgeLabel(needsNri(target) ? undefined : labels, source === "csi", label),
    // The survey's pod mounts every hostPath read-only, and the node's own mount says nothing of the pod's.
    readOnly: pod.readOnly ?? (source !== "hostPath" && measured.readOnly),
  };
  return { ...row, strategy: strategyFor(row) };
}

export const isWalkedByKubelet = (volume: SurveyedVolume): boolean =>
  !needsNri(volume) && volume.strategy !== "none" && volume.strategy !== "skipped";

const waitOf = (volume: SurveyedVolume): number =>
  (isWalkedByKubelet(volume) ? (volume.kubeletSeconds ?? -1) : 0) + (volume.relabelSeconds ?? 0);

export const worstWaitFirst = (volumes: SurveyedVolume[]): SurveyedVolume[] =>
  [...volumes].sort((a, b) => waitOf(b) - waitOf(a) || (b.kubeletSeconds ?? 0) - (a.kubeletSeconds ?? 0));
