// One row of a survey: what the node measured, joined with what the API server knows.
import type { StrategyName } from "../../platform/schema/results.ts";
import { groupBy } from "../../platform/util/collections.ts";
import { escapeName } from "../../platform/util/escape.ts";
import type { Answer } from "./apart.ts";
import { judgeLabel, type LabelVerdict } from "./label.ts";
import type { Measurement } from "./measure.ts";
import type { PodFacts } from "./pods.ts";
import type { Source, Target } from "./targets.ts";

export interface Advice {
  /** Whether volready is worth installing for this claim. */
  gains: boolean;
  /** Estimates for the next start: today, and under volready with default settings. */
  waitSeconds: number;
  defaultWaitSeconds: number;
  /** Absent where fast starts do not apply. */
  fastStartsAreSafe?: boolean;
  /** Each becomes the claim's annotation `volready/KEY`. */
  settings: { modes?: "keep-private"; backgroundAfterSeconds?: number; policy?: "always" };
  needsLabelByMount?: boolean;
  /** All of the above, and the reasons, in whole sentences. */
  verdict: string[];
}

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
  /** How the pod's next start would be served, with the advice followed. kubelet walks a `local` volume whatever volready does. */
  strategy?: Extract<StrategyName, "scanned" | "swept" | "walked" | "skipped"> | "kubelet" | "none";
  /** The same for all pods of one claim. */
  advice?: Advice;
  problem?: string;
}

export type Claim = [SurveyedVolume, ...SurveyedVolume[]];

/** Whether kubelet gives it neither an fsGroup nor a relabel, so that only the NRI plugin would prepare it. */
export const needsNri = ({ source }: { source: Source }): boolean =>
  source === "hostPath" || source === "nfs";

export const rootMatches = ({ preparedFor, fsGroup }: SurveyedVolume): boolean =>
  preparedFor !== undefined && preparedFor === (fsGroup ?? preparedFor);

/** With default settings. An unread pod is taken for the commonest kind, which has the root's group and no fsGroupChangePolicy. */
function strategyFor(volume: SurveyedVolume): SurveyedVolume["strategy"] {
  const { source, readOnly, fsGroup, policy, takesFsGroup, storageClass } = volume;
  if (readOnly || fsGroup === null) return "none";
  if (needsNri(volume)) {
    if (!storageClass) return "none";
    return rootMatches(volume) ? "skipped" : "walked";
  }
  if (takesFsGroup === false) return "none";
  if (rootMatches(volume) && policy === "on-root-mismatch") return "skipped";
  if (source === "local") return "kubelet";
  return rootMatches(volume) && volume.scanSeconds !== undefined ? "scanned" : "walked";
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

export const waitOf = (volume: SurveyedVolume): number =>
  (isWalkedByKubelet(volume) ? (volume.kubeletSeconds ?? -1) : 0) + (volume.relabelSeconds ?? 0);

export const worstWaitFirst = (volumes: SurveyedVolume[]): SurveyedVolume[] =>
  [...volumes].sort((a, b) => waitOf(b) - waitOf(a) || (b.kubeletSeconds ?? 0) - (a.kubeletSeconds ?? 0));

/** A claim has one row for each pod that uses it. Both the claims and their rows stay in order. */
export const byClaim = (volumes: SurveyedVolume[]): Claim[] =>
  [
    ...groupBy(volumes, (row) => (row.pod?.claim ? `${row.pod.namespace}/${row.pod.claim}` : row)).values(),
  ] as Claim[];
