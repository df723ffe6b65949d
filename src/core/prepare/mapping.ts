// The last ID mapping that a pod started with is kept in the xattr `trusted.volready.mapping` of the root. A mapping
// leaves the root's group on disk as it was, so the xattr stands in for the group that kubelet would have put there.
// Version 1 is the groups, on disk and shown, and then any users: `v1:2000>3000` or `v1:2000>3000,999>1000`.
import type { IdMapping } from "../../platform/schema/results.ts";

export function formatMapping(mapping: IdMapping | undefined): string | undefined {
  if (!mapping) return undefined;
  return `v1:${[mapping.group, mapping.owner].flatMap((swap) => (swap ? `${swap.onDisk}>${swap.shown}` : []))}`;
}

/** A damaged text counts as none. */
export function parseMapping(text: string | undefined): IdMapping | undefined {
  const match = /^v1:(\d{1,10})>(\d{1,10})(?:,(\d{1,10})>(\d{1,10}))?$/.exec(text ?? "");
  if (!match) return undefined;
  const swapAt = (at: number): IdMapping["group"] => ({
    onDisk: Number(match[at]),
    shown: Number(match[at + 1]),
  });
  return { group: swapAt(1), ...(match[3] && { owner: swapAt(3) }) };
}

/** A mapping swaps two IDs, so this leads from the disk to the mount and back. */
export const swapped = (id: number, swap: IdMapping["group"] | undefined): number =>
  id === swap?.onDisk ? swap.shown : id === swap?.shown ? swap.onDisk : id;
