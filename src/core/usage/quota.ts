import { type Counters, type ProjectFacts, quotaAddon } from "../../platform/native/quota.ts";
import type { WalkOptions } from "../../platform/schema/options.ts";
import type { UsageResult } from "../../platform/schema/results.ts";
import type { Root } from "../../platform/tree/root.ts";
import { escapeName } from "../../platform/util/escape.ts";
import { judgeProject, whyNoQuotasOn } from "../quota/support.ts";

export interface QuotaOptions extends WalkOptions {
  /** A project that is on record as starting at this root. */
  recordedProject?: number;
  /** Why no quota may be read at all. */
  withoutQuota?: string;
}

/** The counters of the project that is exactly this tree, or why there are none. */
export async function readQuotaUsage(
  root: Root,
  options: QuotaOptions = {},
): Promise<{ usage: UsageResult } | { unavailable: string }> {
  const unavailable = options.withoutQuota ?? whyNoQuotasOn(root.mount.fsType);
  if (unavailable) return { unavailable };
  if (!root.facts.isDirectory) return { unavailable: "only a directory can be a project" };
  const facts = await quotaAddon().projectFacts(root.handle);
  const verdict = await judgeProject(root, facts, options.recordedProject);
  return "unavailable" in verdict ? verdict : { usage: usageFrom(root.path, facts, verdict.counters) };
}

export function usageFrom(path: string, { quota, projectId }: ProjectFacts, counters: Counters): UsageResult {
  const { bytes, inodes } = counters;
  const limits = quota.enforcing && limitsOf(counters);
  return { path: escapeName(path), bytes, inodes, method: "quota", ...limits, projectId };
}

export function limitsOf(counters: Counters): Pick<UsageResult, "limitBytes" | "limitInodes"> {
  const { limitBytes, limitInodes } = counters;
  return { ...(limitBytes > 0 && { limitBytes }), ...(limitInodes > 0 && { limitInodes }) };
}

type Figure = Pick<UsageResult, "bytes" | "inodes">;

export function explainDifference(quota: Figure, walk: Figure): string {
  const [bytes, inodes] = [quota.bytes - walk.bytes, quota.inodes - walk.inodes];
  if (bytes === 0 && inodes === 0) return "The quota and the walk agree.";
  const gap = (count: number, unit: string): string =>
    `${Math.abs(count)} ${count < 0 ? "fewer" : "more"} ${unit}`;
  const gaps = [bytes && gap(bytes, "bytes"), inodes && gap(inodes, "inodes")].filter(Boolean).join(" and ");
  const sentences = [`The quota counts ${gaps} than the walk.`];
  if (bytes > 0 || inodes > 0) {
    sentences.push(
      "Only the quota sees files that are deleted but still open (`lsof +L1` lists them), " +
        "and files that were moved out of the tree.",
    );
  }
  if (bytes < 0 || inodes < 0) {
    sentences.push(
      "Only the walk sees entries without the project's ID: symlinks, FIFOs and devices that are older than " +
        "the project, and files whose owner changed their ID.",
    );
  }
  return [...sentences, "Writes during the walk also make them differ."].join(" ");
}
