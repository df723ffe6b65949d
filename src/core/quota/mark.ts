// The mark on a root whose tree is not wholly tagged. It travels with the volume, and keeps every reader,
// with or without a daemon, from trusting the quota. It holds a version and the ID that was being given.
import type { Directory } from "../../platform/native/quota.ts";

export const markFor = (projectId: number): string => `1:${projectId}`;

export function projectInMark(mark: string | undefined): number | undefined {
  const id = Number(/^1:([1-9]\d{0,9})$/.exec(mark ?? "")?.[1]);
  return id < 2 ** 31 ? id : undefined;
}

/** Stays on a published volume when its record goes. It names the inode, so that a copy is not taken for it. */
export const ownerMarkFor = ({ projectId, inode }: Directory): string => `1:${projectId}:${inode}`;

/** The owner mark of a root in no project: its tree could not be tagged whole. */
export const isKnownUntaggable = (directory: Directory): boolean =>
  directory.projectId === 0 && directory.ownerMark === ownerMarkFor(directory);

/** The root's project ID, if a volready, on any node, gave it to the whole tree. */
export const ownProjectOf = (directory: Directory): number | undefined =>
  directory.mark === undefined && directory.ownerMark === ownerMarkFor(directory)
    ? directory.projectId || undefined
    : undefined;
