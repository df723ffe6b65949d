import { escapeName } from "../escape.ts";
import type { UsageResult } from "../request/results.ts";
import type { Root } from "../tree/root.ts";

export type Reading = { usage: UsageResult } | { unavailable: string };

// Others count what a server or a pool holds, or, as btrfs does, count no inodes.
const countsItsOwnUse = new Set(["xfs", "ext2", "ext3", "ext4", "f2fs", "jfs"]);

export function readStatfsUsage(root: Root): Reading {
  const { fsType } = root.mount;
  if (!root.isWholeFilesystem) return { unavailable: "it is only a part of its filesystem" };
  if (!countsItsOwnUse.has(fsType)) {
    return { unavailable: `${escapeName(fsType)} is not a local block filesystem that counts its inodes` };
  }
  const { blockSize, blocks, freeBlocks, inodes, freeInodes } = root.facts.statfs;
  const bytes = (blocks - freeBlocks) * blockSize;
  return { usage: { path: escapeName(root.path), bytes, inodes: inodes - freeInodes, method: "statfs" } };
}
