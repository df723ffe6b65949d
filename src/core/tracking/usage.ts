// A fresh figure for a caller, helped by what is on record about the tree.

import type { WalkOptions } from "../../platform/schema/options.ts";
import type { UsageRequest } from "../../platform/schema/request.ts";
import type { UsageResult } from "../../platform/schema/results.ts";
import type { Opening } from "../../platform/tree/opener.ts";
import type { Root } from "../../platform/tree/root.ts";
import { absolutePath } from "../../platform/util/paths.ts";
import { judgeTags } from "../quota/support.ts";
import { type QuotaOptions, usageFrom } from "../usage/quota.ts";
import { usageOfRoot } from "../usage/usage.ts";
import type { Tracking } from "./context.ts";
import { quotasAreOff } from "./steps/eligibility.ts";
import { orErrno } from "./store/locate.ts";
import type { TrackedVolume } from "./store/volume.ts";

const taggedAt = ({ store }: Tracking, path: string): TrackedVolume | undefined =>
  store.at(path).find(({ seen, entry }) => seen && entry.project?.phase === "tagged");

export function usage(
  tracking: Tracking,
  root: Root,
  request: UsageRequest,
  options: WalkOptions,
): Promise<UsageResult> {
  const quotaOptions: QuotaOptions = {
    ...options,
    recordedProject: taggedAt(tracking, root.path)?.ownProjectId,
    withoutQuota: tracking.quotasOn ? undefined : quotasAreOff,
  };
  return usageOfRoot(root, request, quotaOptions);
}

/** One call into the addon. */
export async function usageOfTagged(
  tracking: Tracking,
  { path: spelt, method = "auto", compare }: UsageRequest,
  { trustedPrefix, inode }: Opening,
): Promise<UsageResult | undefined> {
  const path = absolutePath(spelt);
  const volume = taggedAt(tracking, path);
  const byQuota = method === "quota" || (method === "auto" && volume?.method?.by === "quota");
  if (!volume || !byQuota || compare || !tracking.quotasOn) return undefined;

  const facts = await orErrno(tracking.opener.inspect(path, { trustedPrefix }));
  if (typeof facts === "string" || facts.projectId !== volume.ownProjectId) return undefined;
  if (inode !== undefined && inode !== `${facts.device}:${facts.inode.split(".")[0]}`) return undefined;
  const verdict = judgeTags(facts);
  return "counters" in verdict ? usageFrom(path, facts, verdict.counters) : undefined;
}
