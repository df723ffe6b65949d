// Version 1 of the mark: `v1:` and the unfinished parts, such as `v1:ownership,group,label`.
// It is short so that it fits inside the inode.

/**
 * Any complete ownership walk clears `ownership`. It clears `group` and `owner` only if it sets them:
 * a walk for a group does nothing for files that an interrupted job left with two owners.
 */
export const markParts = ["ownership", "group", "owner", "label"] as const;
export type MarkPart = (typeof markParts)[number];

export function formatMark(parts: readonly MarkPart[]): string {
  return `v1:${markParts.filter((part) => parts.includes(part)).join(",")}`;
}

/** A damaged mark, or one from a later version, trusts nothing. */
export function parseMark(text: string): MarkPart[] {
  const parts = markParts.filter((part) => text.slice("v1:".length).split(",").includes(part));
  return parts.length > 0 && formatMark(parts) === text ? parts : [...markParts];
}
