// The text of the mark, which is short so that it fits inside the inode.
//
// Version 1 lists the parts that were interrupted: `v1:ownership,group,label`. Version 2 is written only where a
// part is unfinished in another way: `v2:ownership=sweep,group=sweep,label@1700000000000`. A release that knows
// only version 1 takes it for damaged, and so walks.

/**
 * Any complete ownership walk clears `ownership`. It clears `group` and `owner` only if it sets them:
 * a walk for a group does nothing for files that an interrupted job left with two owners.
 */
export const markParts = ["ownership", "group", "owner", "label"] as const;
export type MarkPart = (typeof markParts)[number];

/**
 * The worst first. `interrupted`: nothing is known. `sweep`: a pod started on a matching root, and the walk
 * behind it has not ended. `leftovers`: the walk ran to its end, but some entries failed.
 */
export const markStatuses = ["interrupted", "sweep", "leftovers"] as const;
export type MarkStatus = (typeof markStatuses)[number];

export interface MarkState {
  parts: Partial<Record<MarkPart, MarkStatus>>;
  /** When the pod started that a sweep or leftovers lie behind: milliseconds, by the storage's clock. */
  since?: number;
}

/** Stands for a mark that cannot be read. */
export const damagedMark = "";

export function formatMark(parts: readonly MarkPart[]): string {
  return `v1:${markParts.filter((part) => parts.includes(part)).join(",")}`;
}

/** A damaged mark, or one from a later version, trusts nothing. */
export function parseMark(text: string): MarkPart[] {
  const parts = markParts.filter((part) => text.slice("v1:".length).split(",").includes(part));
  return parts.length > 0 && formatMark(parts) === text ? parts : [...markParts];
}

export const withStatus = (parts: readonly MarkPart[], status: MarkStatus | undefined): MarkState["parts"] =>
  Object.fromEntries(parts.map((part) => [part, status]));

/** Each part at its worst, and the earliest time. */
export function worstOf(states: MarkState[]): MarkState {
  const worst = (part: MarkPart): MarkStatus | undefined =>
    markStatuses.find((status) => states.some(({ parts }) => parts[part] === status));
  const times = states.flatMap(({ since }) => since ?? []);
  return {
    parts: Object.fromEntries(markParts.map((part) => [part, worst(part)])),
    since: times.length > 0 ? Math.min(...times) : undefined,
  };
}

/** Undefined where nothing is unfinished. */
export function formatState({ parts, since = 0 }: MarkState): string | undefined {
  const marked = markParts.filter((part) => parts[part]);
  if (marked.length === 0) return undefined;
  if (marked.every((part) => parts[part] === "interrupted")) return formatMark(marked);
  const words = marked.map((part) => (parts[part] === "interrupted" ? part : `${part}=${parts[part]}`));
  return `v2:${words.join(",")}@${since}`;
}

export function parseState(text: string | undefined): MarkState {
  if (text === undefined) return { parts: {} };
  const [, list = "", since] = /^v2:(.*)@(\d{1,15})$/.exec(text) ?? [];
  const words = list.split(",");
  const statusOf = (part: MarkPart): MarkStatus | undefined =>
    words.includes(part) ? "interrupted" : markStatuses.find((status) => words.includes(`${part}=${status}`));
  const state = {
    parts: Object.fromEntries(markParts.map((part) => [part, statusOf(part)])),
    since: Number(since),
  };
  return formatState(state) === text ? state : { parts: withStatus(parseMark(text), "interrupted") };
}
