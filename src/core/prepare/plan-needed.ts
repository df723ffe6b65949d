// Plans `modes: needed`: who the pod's users are, whose entries must stay, and whether the last walk still holds.
// What one entry gets is decided in native/ops/desired.h.
import type { ContainerUser } from "../../platform/kubernetes/pod-users.ts";
import { statusOf, withStatus } from "./mark-format.ts";
import type { Pod, WalkReason, Work } from "./model.ts";
import { reasonOfStatus, type Situation } from "./reading.ts";
import type { Served } from "./served.ts";

/** A pod that could not be read counts as one container of an unknown user. */
export const containersOf = ({ access, group, users }: Pod): ContainerUser[] =>
  access?.containers ?? [
    { name: "", groups: typeof group === "number" ? [group] : [], writes: users?.length !== 0 },
  ];

const writersOf = ({ pods }: Situation): ContainerUser[] =>
  pods.served.flatMap(containersOf).filter(({ writes }) => writes);

/** An image gives its user a group of the same number, and a user that it does not know gets group 0. */
const withEachLikelyGroup = (user: ContainerUser): ContainerUser[] =>
  user.lacksPrimaryGroup && user.uid
    ? [user.uid, 0].map((group) => ({ ...user, groups: [...user.groups, group] }))
    : [user];

/** The containers that only read, and those of other pods. A walk must take no access from them. */
const bystandersOf = ({ pods }: Situation): ContainerUser[] =>
  [
    ...pods.served.flatMap(containersOf).filter(({ writes }) => !writes),
    ...pods.others.flatMap(containersOf),
  ].flatMap(withEachLikelyGroup);

const hasOnlyRoot = (situation: Situation): boolean => writersOf(situation).every(({ uid }) => uid === 0);

/** The fsGroups of the other pods. kubelet has given the root the group of a pod that is known only by its mount. */
function keptGroupsOf({ observed: { root }, desired, pods }: Situation): number[] {
  const ofStranger = pods.served[0]?.kubeletNeverWalks || root.gid === 0 ? undefined : root.gid;
  const groups = pods.others.map(({ access, group }) =>
    group === "unknown" ? ofStranger : (access?.fsGroup ?? group),
  );
  return [...new Set(groups)].flatMap((group) => (group === desired.group ? [] : (group ?? [])));
}

/** All that decides whether the root is left as it is. The group and mode of the pod's own root do not. */
function keptRootOf(situation: Situation): string {
  const { uid, gid, mode } = situation.observed.root;
  const uidsOf = (containers: ContainerUser[]) => [...new Set(containers.map((each) => each.uid))].sort();
  const users = uidsOf(writersOf(situation));
  const isOwn = uid !== 0 && (users.includes(uid) || users.includes(undefined));
  const rest = isOwn ? [] : [gid, mode, uidsOf(bystandersOf(situation))];
  return JSON.stringify([situation.desired.owner, users, uid, ...rest]);
}

export function reasonsWhereNeeded(situation: Situation): WalkReason[] {
  const { observed, desired, pods, reading } = situation;
  if (pods.occasion === "stage" || pods.occasion === "resume" || hasOnlyRoot(situation)) return [];
  const last = observed.served?.group === desired.group ? observed.served : undefined;
  const hasKubeletsRoot = reading.hasWantedIds && reading.missingBits === 0;
  const keptGroups = keptGroupsOf(situation);
  const status = statusOf(reading.owed, reading.ownershipParts);

  const reasons: WalkReason[] = [];
  if (!hasKubeletsRoot && last?.keptRoot !== keptRootOf(situation)) reasons.push("root-differs");
  if (desired.policy === "always") reasons.push("policy-always");
  if (pods.occasion === "start" && last?.keptGroups.some((group) => !keptGroups.includes(group)))
    reasons.push("other-group-served");
  if (status && (status !== "leftovers" || pods.occasion === "start")) reasons.push(reasonOfStatus[status]);
  return reasons;
}

/** The same walk serves a pod that waits and one that runs, since a pod's own entries never change. */
export function whereNeeded(situation: Situation, reasons: WalkReason[]): Work {
  const { desired, reading } = situation;
  const { group = 0, owner } = desired;
  const keptGroups = keptGroupsOf(situation);
  const users = writersOf(situation);
  const otherUsers = bystandersOf(situation);
  const order = { group, owner, modes: "needed" as const, users, otherUsers, keptGroups };
  const onlyLeftovers = reasons.every((reason) => reason === "leftovers");
  const served: Served = { group, keptGroups, keptRoot: keptRootOf(situation) };
  return {
    below: { ...order, leftovers: onlyLeftovers ? reading.owed.leftovers : undefined },
    root: order,
    // The root need not get the group, so the mark names none.
    mark: withStatus({ parts: reading.mark.parts }, reading.ownershipParts, "interrupted"),
    served,
  };
}

/** What the pod is told where another pod's group may be in its way. */
export function noteOnOtherGroups(situation: Situation, walks: boolean): string | undefined {
  const groups = keptGroupsOf(situation);
  if (hasOnlyRoot(situation) || !groups.some((group) => walks || group === situation.observed.root.gid))
    return undefined;
  return `A pod of another fsGroup runs on it, so the entries of group ${groups.join(" and ")} were left as they are, and this pod may be unable to use them`;
}
