import type { WalkOptions } from "../../platform/schema/options.ts";
import type { UsageRequest } from "../../platform/schema/request.ts";
import type { UsageResult } from "../../platform/schema/results.ts";
import type { Root } from "../../platform/tree/root.ts";
import { scanFor } from "../../platform/tree/scan.ts";
import { runWalk, toFailure } from "../../platform/tree/walk.ts";
import { errnoOf, messageOf, Refusal } from "../../platform/util/errors.ts";
import { escapeName, quote } from "../../platform/util/escape.ts";
import { countsItsOwnUse } from "../quota/estimate.ts";
import { explainDifference, readQuotaUsage } from "./quota.ts";

const mostListed = 100;

function insistOn(reading: Reading, method: string, root: Root): UsageResult {
  if ("usage" in reading) return reading.usage;
  throw new Refusal("unsupported", `${method} cannot measure ${quote(root.path)}: ${reading.unavailable}`, {
    path: root.path,
    remedy: "the method walk can",
  });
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
    throw new Refusal("invalid-request", "compare sets quota beside walk", {
      remedy: "leave out the method statfs",
    });
  }
  if (compare) return compareQuotaWithWalk(root, options);
  if (method === "quota") return insistOn(await readQuotaUsage(root, options), method, root);
  if (method === "statfs") return insistOn(readStatfsUsage(root), method, root);
  if (method === "auto") {
    const [quota, statfs] = [await readQuotaUsage(root, options), readStatfsUsage(root)];
    // A quota counts shared extents once for each file. But that is the figure that a limit is held against.
    const isLimited = "usage" in quota && (quota.usage.limitBytes || quota.usage.limitInodes);
    for (const reading of isLimited ? [quota] : [statfs, quota]) {
      if ("usage" in reading) return reading.usage;
    }
  }
  return walkUsage(root, options);
}

export type Reading = { usage: UsageResult } | { unavailable: string };

export function readStatfsUsage(root: Root): Reading {
  const { fsType } = root.mount;
  if (!root.isWholeFilesystem) return { unavailable: "it is only a part of its filesystem" };
  if (!countsItsOwnUse.has(fsType)) {
    return { unavailable: `${escapeName(fsType)} is not a local block filesystem that counts its inodes` };
  }
  return { usage: { path: escapeName(root.path), ...usedOf(root.facts.statfs), method: "statfs" } };
}

export function usedOf(statfs: Root["facts"]["statfs"]): Pick<UsageResult, "bytes" | "inodes"> {
  const { blockSize, blocks, freeBlocks, inodes, freeInodes } = statfs;
  return { bytes: (blocks - freeBlocks) * blockSize, inodes: inodes - freeInodes };
}

/** Rejects with the signal's reason if it is stopped, since half a figure is no figure. */
async function walkUsage(root: Root, options: WalkOptions = {}): Promise<UsageResult> {
  await options.beforeWalk?.();
  const order = { task: "usage", ...scanFor(root) } as const;
  const report = await runWalk(root, order, options).catch((error: unknown) => {
    if (errnoOf(error) === undefined) throw error;
    throw new Refusal("unavailable", `cannot walk ${quote(root.path)}: ${messageOf(error)}`, {
      path: root.path,
      remedy: "try again",
    });
  });
  options.signal?.throwIfAborted();
  const { bytes, inodes, failed, failures, mounts } = report;
  return {
    path: escapeName(root.path),
    bytes,
    inodes,
    method: "walk",
    ...(failed > 0 && { failed, failures: failures.slice(0, mostListed).map(toFailure) }),
    ...(mounts.length > 0 && { mountsSkipped: mounts.slice(0, mostListed).map(escapeName).sort() }),
  };
}
