// The mark says what is unfinished in a tree. Its text is short, so that it usually fits inside the root's inode:
//
//   v3:ownership=sweep,group=sweep,label@1700000000000;users=1000,1001;group=2000;unsettled;left=[["key",0,0,256]]
//
// Version 1 had only the parts, and version 2 also their statuses and the time. Both are read, and never written.

/**
 * Any complete ownership walk clears `ownership`. It clears `group` and `owner` only if it sets them:
 * a walk for a group does nothing for files that an interrupted job left with two owners.
 */
export const markParts = ["ownership", "group", "owner", "label"] as const;
export type MarkPart = (typeof markParts)[number];

/**
 * The worst first. `interrupted`: some entries were never seen, so a pod must wait for a walk. `sweep`: the root
 * is right, and a pod may start ahead of the walk. `leftovers`: every entry was seen, and some could not be changed.
 */
export const markStatuses = ["interrupted", "sweep", "leftovers"] as const;
export type MarkStatus = (typeof markStatuses)[number];

/** User IDs. Undefined stands for every user. */
export type Users = number[] | undefined;

/** An entry that could not be changed, as the walk left it on disk. Its path is escaped. */
export type Leftover = [path: string, uid: number, gid: number, mode: number];

export interface Mark {
  parts: Partial<Record<MarkPart, MarkStatus>>;
  /** The pods that have run since the walk was due, and the time from which changes may be theirs. */
  pods?: { since: number; users: Users };
  /** The group that the root has on disk whenever it has its setgid bit. With another, kubelet has walked since. */
  group?: number;
  /** The owner that the walk was setting. */
  owner?: number;
  /** The root lacks its setgid bit until the walk ends. Its text is `unsettled`. */
  setgidRemoved?: boolean;
  /** Absent where they were too many to list. */
  leftovers?: Leftover[];
}

export const noMark: Mark = { parts: {} };

/** Stands for a mark that cannot be read. */
export const damagedMark = "";

export function unionOf(...lists: Users[]): Users {
  if (lists.includes(undefined)) return undefined;
  return [...new Set(lists.flatMap((list) => list ?? []))].sort((a, b) => a - b);
}

/** No status clears the parts. */
export function withStatus(mark: Mark, parts: readonly MarkPart[], status: MarkStatus | undefined): Mark {
  const changed = { ...mark.parts };
  for (const part of parts) changed[part] = status;
  return { ...mark, parts: changed };
}

/** The mark must name the users of a pod that starts while a walk stays owed. */
export const withUsers = (mark: Mark, users: Users): Mark => ({
  ...mark,
  pods: mark.pods && { ...mark.pods, users: unionOf(mark.pods.users, users) },
});

/** kubelet trusts a root that has its group and its setgid bit, and may start any pod on it while volready is away. */
export const anyPodSince = (since: number): Mark["pods"] => ({ since, users: undefined });

/** The worst status of any of `parts`. */
export const statusOf = (mark: Mark, parts: readonly MarkPart[]): MarkStatus | undefined =>
  markStatuses.find((status) => parts.some((part) => mark.parts[part] === status));

/** One mark that owes all that these owe. */
export function worstOf(all: Mark[]): Mark {
  const marks = all.filter((mark) => statusOf(mark, markParts));
  const [first = noMark] = marks;
  if (marks.every((mark) => mark === first || formatMark(mark) === formatMark(first))) return first;
  const worst = (part: MarkPart): MarkStatus | undefined =>
    markStatuses.find((status) => marks.some(({ parts }) => parts[part] === status));
  const pods = marks.flatMap((mark) => mark.pods ?? []);
  const since = Math.min(...pods.map((each) => each.since));
  return {
    parts: Object.fromEntries(markParts.map((part) => [part, worst(part)])),
    pods: pods.length > 0 ? { since, users: unionOf(...pods.map(({ users }) => users)) } : undefined,
  };
}

/** Undefined where nothing is unfinished. Details that the statuses give no meaning are left out. */
export function formatMark(mark: Mark): string | undefined {
  const { parts, group, owner } = mark;
  const words = markParts.flatMap((part) =>
    parts[part] === "interrupted" ? part : parts[part] ? `${part}=${parts[part]}` : [],
  );
  if (words.length === 0) return undefined;
  const status = parts.ownership;
  const pods =
    (statusOf(mark, ["ownership", "owner"]) ?? "leftovers") === "leftovers" ? undefined : mark.pods;
  const setgidRemoved = status === "interrupted" && mark.setgidRemoved;
  const leftovers = status === "leftovers" && mark.leftovers;
  const fields = [
    `v3:${words.join(",")}${pods ? `@${Math.max(0, Math.floor(pods.since))}` : ""}`,
    pods?.users && `users=${pods.users.join(",")}`,
    status && group !== undefined && `group=${group}`,
    (leftovers || setgidRemoved || (pods && status === "interrupted")) &&
      owner !== undefined &&
      `owner=${owner}`,
    setgidRemoved && "unsettled",
    leftovers && `left=${JSON.stringify(leftovers)}`,
  ];
  return fields.filter(Boolean).join(";");
}

const partPattern = `(?:${markParts.join("|")})(?:=(?:sweep|leftovers))?`;
const markPattern = new RegExp(
  `^v[123]:(?<list>${partPattern}(?:,${partPattern})*)(?:@(?<since>\\d{1,15}))?(?:;users=(?<users>(?:\\d{1,10}(?:,\\d{1,10})*)?))?` +
    "(?:;group=(?<group>\\d{1,10}))?(?:;owner=(?<owner>\\d{1,10}))?(?<unsettled>;unsettled)?(?:;left=(?<left>.*))?$",
);

function parseLeftovers(json: string): Leftover[] | undefined {
  const isLeftover = (item: unknown): boolean =>
    Array.isArray(item) && item.map((field) => typeof field).join() === "string,number,number,number";
  try {
    const list: unknown = JSON.parse(json);
    return Array.isArray(list) && list.every(isLeftover) ? list : undefined;
  } catch {
    return undefined;
  }
}

/** A damaged mark, or one of a later version, trusts nothing. */
export function parseMark(text: string): Mark {
  const { list, since, users, group, owner, unsettled, left } = markPattern.exec(text)?.groups ?? {};
  if (list === undefined) return withStatus(noMark, markParts, "interrupted");
  const words = list.split(",").map((word) => word.split("="));
  const parts = Object.fromEntries(words.map(([part, status = "interrupted"]) => [part, status]));
  // Version 2 has a time whatever the statuses, but only that of a sweep was meant to spare changes.
  const hasPods = since !== undefined && (text.startsWith("v3") || parts.ownership === "sweep");
  return {
    parts,
    ...(hasPods && {
      pods: {
        since: Number(since),
        users: users?.match(/\d+/g)?.map(Number) ?? (users === "" ? [] : undefined),
      },
    }),
    ...(group !== undefined && { group: Number(group) }),
    ...(owner !== undefined && { owner: Number(owner) }),
    ...(unsettled !== undefined && { setgidRemoved: true }),
    ...(left !== undefined && { leftovers: parseLeftovers(left) }),
  };
}
