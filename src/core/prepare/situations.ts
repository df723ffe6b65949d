// What a walk for the owner, group and modes does in each situation. `plan.ts` chooses one.
import type { PodRule } from "../../platform/native/engine.ts";
import type { IdMapping } from "../../platform/schema/results.ts";
import { swapped } from "./mapping.ts";
import { anyPodSince, statusOf, unionOf, withStatus } from "./mark-format.ts";
import type { Order, Pod, Pods, ViewStep, WalkReason, Work } from "./model.ts";
import { containersOf } from "./plan-needed.ts";
import { ownerSwapOf } from "./plan-view.ts";
import { mayOwn, type Situation, setgid, usersOf } from "./reading.ts";

/** For the other reasons kubelet would skip, and only earlier work is finished. */
export const kubeletWalksFor = (reason: WalkReason): boolean =>
  reason === "root-differs" || reason === "policy-always" || reason === "other-group-served";

export const podsRun = ({ occasion }: Pods): boolean => occasion === "republish" || occasion === "resume";

/** The root has another owner or group. Everything gets what kubelet would give it, while the pod waits. */
export function firstPass(situation: Situation): Work {
  const marking = interruption(situation, mayRemoveSetgid(situation));
  return { below: fullOrder(situation), root: rootOrder(situation), ...marking };
}

/** The same where no owner is set. If a mapping would swap owners, or the last one did, the walk does that on disk. */
export function changeOfGroup(situation: Situation): Work | ViewStep {
  const { observed, desired, pods, reading } = situation;
  const swap = pods.others.length === 0 ? ownerSwapOf(observed, desired, pods.start, reading) : undefined;
  if (swap && "action" in swap) return swap;
  return withOwnerSwap(situation, firstPass(situation), swap ?? reading.hiddenOwner);
}

/** Whether the last pod saw the wanted owner and group through a mapping, so that kubelet would skip. */
export function onlyEndsMapping(
  { observed, desired, pods, reading }: Situation,
  reasons: WalkReason[],
): boolean {
  const { lastMapping, mapping, missingBits, isHalfRegrouped, owed } = reading;
  if (pods.occasion !== "start" || mapping || !lastMapping || desired.policy === "always") return false;
  const owner = swapped(observed.root.uid, lastMapping.owner);
  if (lastMapping.group.shown !== desired.group || (desired.owner ?? owner) !== owner) return false;
  // Any other change of group removes the last mapping before its first write.
  return (
    isHalfRegrouped || (missingBits === 0 && (owed.pods !== undefined || !reasons.includes("interrupted")))
  );
}

/** kubelet would skip, but the last pod's mapping cannot be made again. The disk gets its IDs, and no wider mode. */
export function endOfMapping(situation: Situation, reasons: WalkReason[]): Work {
  const { desired, pods, reading } = situation;
  const { group } = desired;
  const below = { group, replacesGroup: reading.groupOnDisk };
  const first = firstPass(situation);
  const work = withOwnerSwap(
    situation,
    { ...first, below, mark: { ...first.mark, pods: reading.owed.pods }, keepsLastMapping: true },
    pods.others.length === 0 ? reading.lastMapping?.owner : undefined,
  );
  const owed = reasons.filter((reason) => !kubeletWalksFor(reason));
  if (owed.length === 0 || (reading.isHalfRegrouped && !reading.owed.pods)) return work;
  // What is owed goes first, because the change of group moves the ctimes that show the pods' own work.
  const onDisk = { ...situation, desired: { ...desired, group: reading.groupOnDisk, owner: undefined } };
  return { ...work, before: owedWork(onDisk, owed, false).below };
}

function withOwnerSwap(situation: Situation, work: Work, swap: IdMapping["owner"]): Work {
  if (!swap) return work;
  const owners = { owner: swap.shown, replacesOwner: swap.onDisk };
  return {
    ...work,
    below: { ...takenOverBy(swap.shown, situation, work.below), ...owners },
    root: { ...work.root, ...owners },
    mark: { ...work.mark, owner: swap.shown },
  };
}

/** The root has the right owner and group, and kubelet would walk all the same. Pods may start ahead of this walk. */
export function restart(situation: Situation, reasons: WalkReason[], maySweep: boolean): Work {
  const { pods } = situation;
  // kubelet may have started such a pod unseen since the last mapping, and that pod may rely on private entries.
  const mayHaveRun = reasons.filter(kubeletWalksFor).every((reason) => reason === "other-group-served");
  const rule = maySweep ? podRule(situation, { areRunning: mayHaveRun }) : undefined;
  const removesSetgid = !maySweep && mayRemoveSetgid(situation);
  const isTrusted = !removesSetgid && pods.occasion !== "request";
  return {
    below: { ...orderThroughMapping(situation), pods: rule },
    root: rootOrder(situation),
    ...(isTrusted ? { mark: sweepMark(situation, rule) } : interruption(situation, removesSetgid)),
  };
}

/** kubelet would skip, but the mark shows unfinished work. What pods have done since it was due must stay. */
export function owedWork(situation: Situation, reasons: WalkReason[], maySweep: boolean): Work {
  const { desired, reading } = situation;
  // A walk for another owner has moved the ctimes too, and would have made this pod's root differ.
  const { owner } = reading.owed;
  const wasForOtherOwner = owner !== undefined && desired.owner !== undefined && owner !== desired.owner;
  const earlier = wasForOtherOwner ? undefined : reading.owed.pods;
  const rule = earlier || maySweep ? podRule(situation, { areRunning: false, earlier }) : undefined;
  const order = orderOnRightRoot(situation, reasons);
  // The walk is owed for the pods that have gone, so `keep-private` spares their entries.
  const isForGone = earlier && order.modes === "keep-private" && situation.pods.others.length === 0;
  const users = isForGone && (earlier.users?.map((uid) => ({ uid, groups: [] })) ?? [unknownUser]);
  return {
    below: { ...order, ...(users && { users }), pods: rule },
    root: rootOrder(situation),
    mark: owedMark(situation, rule),
  };
}

/** The pod runs already: kubelet asks for it again, or its sweep is taken up. What it has done must stay. */
export function behindRunningPod(situation: Situation, reasons: WalkReason[], maySweep: boolean): Work {
  const { observed, pods, reading } = situation;
  const { uid, mode } = observed.root;
  const rule = podRule(situation, { areRunning: true, earlier: reading.owed.pods });
  const below = {
    ...(reading.hasWantedIds ? orderOnRightRoot(situation, reasons) : fullOrder(situation)),
    pods: rule,
  };
  // The pod may have made its root private, as PostgreSQL does if its data is there.
  const isRootPrivate = uid !== 0 && mayOwn(pods.served, uid) && (mode & 0o7) === 0;
  const root = isRootPrivate || pods.occasion === "resume" ? undefined : rootOrder(situation);
  if (!reasons.some(kubeletWalksFor)) return { below, root, mark: owedMark(situation, rule) };

  const removesSetgid = root !== undefined && !maySweep && mayRemoveSetgid(situation);
  if (reading.hasWantedIds && !removesSetgid) return { below, root, mark: sweepMark(situation, rule) };
  return { below, root, ...interruption(situation, removesSetgid) };
}

// What the entries get.

const rootOrder = ({ desired: { group, owner, modes } }: Situation): Order => ({ group, owner, modes });

const unknownUser = { groups: [] };

function fullOrder(situation: Situation): Order {
  const order = rootOrder(situation);
  if (order.modes !== "keep-private") return order;
  // A pod that sets no group may be finishing the walk of those that do.
  const { served, others } = situation.pods;
  const owners =
    served[0]?.group === undefined ? others.filter(({ isAhead, group }) => isAhead && group) : [];
  const containers = (owners.length > 0 ? owners : served).flatMap(containersOf);
  const writers = containers.filter(({ writes }) => writes);
  const users = writers.length > 0 ? writers : containers;
  if (users.length === 0 || users.some(({ uid }) => uid === undefined))
    return { ...order, users: [unknownUser] };
  // Root is denied nothing, and it may go on as the user who owns the data, as PostgreSQL's image does.
  return { ...order, users: users.every(({ uid }) => uid === 0) ? [...users, unknownUser] : users };
}

/**
 * A user who has taken over another's files needs no wider mode on them, and a database refuses one. A pod of any
 * other user needs kubelet's modes.
 */
function takenOverBy(uid: number | undefined, { desired, pods }: Situation, order: Order): Order {
  const isTheirs = uid !== undefined && uid === (desired.owner ?? pods.start?.runAsUser);
  const isShared = usersOf(pods.others)?.some((other) => other !== uid) ?? true;
  if (!isTheirs || isShared || order.modes !== "kubelet") return order;
  return { ...order, modes: "take-over", users: [{ uid, groups: [] }] };
}

const orderThroughMapping = (situation: Situation): Order =>
  takenOverBy(situation.reading.mapping?.owner?.shown, situation, fullOrder(situation));

function orderOnRightRoot(situation: Situation, reasons: WalkReason[]): Work["below"] {
  const { group, owner, modes } = situation.desired;
  const { owed, groupOnDisk } = situation.reading;
  // kubelet has finished the rest of an interrupted walk.
  if (!reasons.some(kubeletWalksFor) && !statusOf(owed, ["ownership", "group"])) return { owner };
  if (reasons.some((reason) => reason !== "leftovers")) return orderThroughMapping(situation);
  if (owed.leftovers && owed.group === groupOnDisk && (owed.owner === owner || !owed.parts.owner))
    return { ...orderThroughMapping(situation), leftovers: owed.leftovers };
  // Without a list, a wrong ID shows a leftover. It may also be a pod's own work, so private entries stay so.
  return {
    group,
    owner,
    modes: modes === "kubelet" ? "keep-private" : modes,
    users: [unknownUser],
    keptGroups: group === undefined ? [] : [group],
  };
}

/** Whose changes the walk leaves alone. `earlier` are the pods that have run since it was due. */
function podRule(
  situation: Situation,
  { areRunning, earlier }: { areRunning: boolean; earlier?: Situation["reading"]["owed"]["pods"] },
): PodRule | undefined {
  const { served, others } = situation.pods;
  const users = unionOf(usersOf([...served, ...others]), earlier ? earlier.users : []);
  if (users?.length === 0) return undefined;
  const alreadyAhead = earlier ? others.filter((pod) => pod.isAhead || pod.group === "unknown") : [];
  // A pod that kubelet only asks for again is not ahead of another pod's sweep.
  const startsAhead = (pod: Pod): boolean =>
    pod.since === undefined || pod.isAhead === true || alreadyAhead.length === 0;
  const ahead = [...served.filter(startsAhead), ...alreadyAhead];
  const since = podsRun(situation.pods) ? runningSince(situation) : earlier?.since;
  return {
    users,
    usersAhead: ahead.length > 0 ? usersOf(ahead) : users,
    // The clock may have been set back since.
    since: since === undefined ? undefined : Math.min(situation.observed.now, since),
    unseen: earlier && { from: earlier.since, until: situation.observed.now },
    areRunning: areRunning || alreadyAhead.length > 0,
  };
}

/** The time from which a ctime shows the work of the running pods, if there is one. */
function runningSince({ pods, reading }: Situation): number | undefined {
  const earlier = reading.owed.pods;
  // A walk for another group has moved the ctimes too.
  const hadItsGroup = !pods.served.some((pod) => pod.kubeletNeverWalks);
  if (hadItsGroup && (!reading.hasWantedIds || (reading.mark.setgidRemoved && !earlier))) return undefined;
  if (earlier || pods.occasion === "resume") return earlier?.since;
  const starts = [...pods.served, ...pods.others].flatMap((pod) => pod.since ?? []);
  return starts.length > 0 ? Math.min(...starts) : undefined;
}

// What the mark says during the walk.

/**
 * kubelet cannot read the mark, but its own root test fails without the setgid bit. A root that has the right group
 * keeps that bit, as under kubelet, since any pod's new files inherit their group by it.
 */
function mayRemoveSetgid({ observed: { root }, desired: { group, modes }, pods }: Situation): boolean {
  const [changesGroup, lacksBit] = [group !== root.gid, (root.mode & setgid) === 0];
  // Under `keep` no walk gives the bit back.
  const losesNothing = modes === "keep" ? changesGroup && lacksBit : changesGroup || lacksBit;
  return group !== undefined && losesNothing && !pods.served[0]?.kubeletNeverWalks;
}

export const groupOnDisk = ({ desired: { group }, reading }: Situation): number | undefined =>
  group === undefined ? undefined : swapped(group, reading.mapping?.group);

/** For a tree that no pod may use until the walk has ended. */
function interruption(situation: Situation, removesSetgid: boolean): Pick<Work, "mark" | "removesSetgid"> {
  const { observed, desired, pods, reading } = situation;
  const { mark, ownershipParts, hasWantedIds } = reading;
  // Under `keep` the root stays as it is until the end, so any other group there shows a finished walk.
  const keepsRoot = desired.modes === "keep" && desired.owner === undefined;
  const formerGroup = keepsRoot ? reading.groupOnDisk : undefined;
  const isTrusted = !removesSetgid && desired.group === observed.root.gid && pods.occasion !== "request";
  return {
    removesSetgid,
    mark: {
      ...withStatus(mark, ownershipParts, "interrupted"),
      group: removesSetgid || hasWantedIds ? groupOnDisk(situation) : formerGroup,
      owner: desired.owner,
      setgidRemoved: removesSetgid,
      pods: isTrusted ? anyPodSince(observed.now) : undefined,
    },
  };
}

/** For a tree that pods may use during the walk. What they do must be spared. */
function sweepMark(situation: Situation, rule: PodRule | undefined): Work["mark"] {
  const { mark, owed, ownershipParts } = situation.reading;
  const status = statusOf(owed, ownershipParts) === "interrupted" ? "interrupted" : "sweep";
  return {
    ...withStatus(mark, ownershipParts, status),
    group: groupOnDisk(situation),
    owner: situation.desired.owner,
    setgidRemoved: false,
    pods: rule ?? anyPodSince(situation.observed.now),
  };
}

/** Work that was owed keeps its status, so that a second interruption widens no more than the first. */
function owedMark(situation: Situation, rule: PodRule | undefined): Work["mark"] {
  const { mark } = situation.reading;
  return { ...mark, group: groupOnDisk(situation), pods: rule ?? mark.pods };
}
