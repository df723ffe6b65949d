// A fresh figure for a caller, helped by what is on record about the tree.

import { quotaAddon } from "../native/quota.ts";
import { judgeTags } from "../quota/support.ts";
import type { WalkOptions } from "../schema/options.ts";
import type { UsageRequest } from "../schema/request.ts";
import type { UsageResult } from "../schema/results.ts";
import type { Opening } from "../tree/opener.ts";
import { type Root, splitByTrust } from "../tree/root.ts";
import { type QuotaOptions, usageFrom } from "../usage/quota.ts";
import { usageOfRoot } from "../usage/usage.ts";
import { Refusal } from "../util/errors.ts";
import { absolutePath } from "../util/paths.ts";
import type { Context } from "./context.ts";
import { quotasAreOff } from "./steps/eligibility.ts";

function recordedProjectAt({ store }: Context, path: string): number | undefined {
  const project = store.at(path).find((volume) => volume.seen)?.entry.project;
  return project?.phase === "tagged" ? project.id : undefined;
}

export function usage(
  context: Context,
  root: Root,
  request: UsageRequest,
  options: WalkOptions,
): Promise<UsageResult> {
  const quotaOptions: QuotaOptions = {
    ...options,
    recordedProject: recordedProjectAt(context, root.path),
    withoutQuota: context.config.mode === "off" ? quotasAreOff : undefined,
  };
  return usageOfRoot(root, request, quotaOptions);
}

/** One call into the addon, which spares the mount table: on a full node, that costs more than all the rest. */
export async function usageOfTagged(
  context: Context,
  { path: spelt, method = "auto", compare }: UsageRequest,
  { trustedPrefix, inode }: Opening,
): Promise<UsageResult | undefined> {
  if (compare || (method !== "auto" && method !== "quota") || context.config.mode === "off") return undefined;
  const path = absolutePath(spelt);
  const recorded = recordedProjectAt(context, path);
  if (recorded === undefined) return undefined;

  const { prefix, names } = splitByTrust(path, trustedPrefix);
  const facts = await context.opener
    .call(path, () => quotaAddon().projectFactsAt(prefix, names))
    .catch((error: unknown) => {
      if (error instanceof Refusal) throw error;
    });
  if (facts?.projectId !== recorded) return undefined;
  if (inode !== undefined && inode !== `${facts.device}:${facts.inode.split(".")[0]}`) return undefined;
  const verdict = judgeTags(facts);
  return "counters" in verdict ? usageFrom(path, facts, verdict.counters) : undefined;
}
