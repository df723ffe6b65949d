import { Refusal } from "../errors.ts";
import { quote } from "../escape.ts";
import type { WalkOptions } from "../request/options.ts";
import type { UsageResult } from "../request/results.ts";
import type { UsageRequest } from "../request/schema.ts";
import type { Root } from "../tree/root.ts";
import { explainDifference, readQuotaUsage } from "./quota.ts";
import { type Reading, readStatfsUsage } from "./statfs.ts";
import { walkUsage } from "./walk.ts";

function insistOn(reading: Reading, method: string, root: Root): UsageResult {
  if ("usage" in reading) return reading.usage;
  throw new Refusal(
    "unsupported",
    `${method} cannot measure ${quote(root.path)}: ${reading.unavailable}; the method walk can`,
  );
}

async function compareQuotaWithWalk(root: Root, options: WalkOptions): Promise<UsageResult> {
  const usage = insistOn(await readQuotaUsage(root, options), "quota", root);
  const { bytes, inodes, failed, failures } = await walkUsage(root, options);
  const quota = { bytes: usage.bytes, inodes: usage.inodes };
  const walk = { bytes, inodes };
  const compare = { quota, walk, explanation: explainDifference(quota, walk) };
  return { ...usage, ...(failed !== undefined && { failed, failures }), compare };
}

export async function usageOfRoot(
  root: Root,
  { method = "auto", compare }: Omit<UsageRequest, "path">,
  options: WalkOptions = {},
): Promise<UsageResult> {
  if (compare && method === "statfs") {
    throw new Refusal("invalid-request", "compare sets quota beside walk; leave out the method statfs");
  }
  if (compare) return compareQuotaWithWalk(root, options);
  if (method === "quota") return insistOn(await readQuotaUsage(root, options), method, root);
  if (method === "statfs") return insistOn(readStatfsUsage(root), method, root);
  if (method === "auto") {
    for (const reading of [await readQuotaUsage(root, options), readStatfsUsage(root)]) {
      if ("usage" in reading) return reading.usage;
    }
  }
  return walkUsage(root, options);
}
