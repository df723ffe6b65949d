// Decides what happens to a tree. `plan` reads nothing and writes nothing: `prepare.ts` takes the steps.
import type { PodRule } from "../../platform/native/engine.ts";
import type { DesiredProject } from "../../platform/schema/options.ts";
import type { IdMapping, WhyNotFaster } from "../../platform/schema/results.ts";
import { addedModeBits, type DesiredState } from "./desired.ts";
import { formatMapping, swapped } from "./mapping.ts";
import {
  formatMark,
  type Mark,
  type MarkPart,
  statusOf,
  unionOf,
  withStatus,
  worstOf,
} from "./mark-format.ts";
import type { Decisions, Observed, Order, Plan, Pod, Pods, Skip, ViewStep, Walk } from "./model.ts";
import { ownerSwapOf, planView } from "./plan-view.ts";
import { type Reading, read, setgid } from "./reading.ts";

/** A request may also ask for a project ID, which always takes a walk. */
export type Desired = DesiredState & { project?: DesiredProject };

interface Situation {
  observed: Observed;
  desired: Desired;
  pods: Pods;
  reading: Reading;
}

/** Why a part is walked, the gravest first. */
const walkReasons = [
  "interrupted",
  "root-differs",
  "policy-always",
  "other-group-served",
  "sweep-unfinished",
  "leftovers",
] as const satisfies WhyNotFaster[];
type WalkReason = (typeof walkReasons)[number];

const reasonOfStatus = {
  interrupted: "interrupted",
  sweep: "sweep-unfinished",
  leftovers: "leftovers",
} as const;

/** For these kubelet would walk now. For the others it would skip, and only earlier work is finished. */
const kubeletWalksFor = (reason: WalkReason): boolean =>
  reason === "root-differs" || reason === "policy-always" || reason === "other-group-served";

export function plan(observed: Observed, desired: Desired, pods: Pods): Plan {
  const reading = read(observed, desired, pods);
  const situation = { observed, desired, pods, reading };

  // 1. Give the mount the view that the pods need.
  const view = planView(observed, desired, pods, reading);
  if (typeof view === "object") return view;

  // 2. Skip if the root can be trusted for every part.
  const ofOwnership = reasonsToSetOwnership(situation);
  const ofLabel = reasonsToLabel(situation);
  const decisions: Decisions = {};
  if (reading.ownershipParts.length > 0)
    decisions.ownership = ofOwnership.length > 0 ? "walk" : "root-matches";
  if (desired.label !== undefined)
    decisions.label = reading.labelExemption ?? (ofLabel.length > 0 ? "walk" : "root-matches");
  const isMapped = pods.start !== undefined && reading.mapping !== undefined && reading.hasWantedIds;
  const verdict = { decisions, mapping: isMapped ? reading.mapping : undefined };
  if (ofOwnership.length === 0 && ofLabel.length === 0 && !desired.project) {
    return { action: "skip", ...verdict, mark: markAfterSkip(situation) };
  }

  // 3. Otherwise walk, and let the pods start ahead of the walk where the root is already right.
  const because = walkReasons.find((reason) => ofOwnership.includes(reason) || ofLabel.includes(reason));
  const headStart = headStartOf(situation, decisions, because);
  const headStartMs = typeof headStart === "number" ? headStart * 1000 : undefined;
  const walk = planWalk(situation, decisions, ofOwnership, headStartMs);
  if ("action" in walk) return walk;
  const whyNotFaster =
    (typeof headStart === "string" ? headStart : undefined) ?? view ?? because ?? "tagging";
  return {
    action: "walk",
    ...verdict,
    whyNotFaster,
    whyNotSkipped: because ?? "tagging",
    headStartMs,
    ...walk,
  };
}

function reasonsFor(
  { desired, pods, reading }: Situation,
  parts: MarkPart[],
  rootMatches: boolean,
): WalkReason[] {
  if (pods.occasion === "stage") return [];
  const status = statusOf(reading.owed, parts);
  if (pods.occasion === "resume") return status && status !== "interrupted" ? [reasonOfStatus[status]] : [];
  const reasons: WalkReason[] = [];
  if (!rootMatches) reasons.push("root-differs");
  if (desired.policy === "always") reasons.push("policy-always");
  // Leftovers wait for the next start, since the running pod may be using them as they are.
  if (status && !(status === "leftovers" && pods.occasion === "republish"))
    reasons.push(reasonOfStatus[status]);
  return reasons;
}

function reasonsToSetOwnership(situation: Situation): WalkReason[] {
  const { observed, desired, pods, reading } = situation;
  const { hasWantedIds, missingBits, lastMapping, ownershipParts } = reading;
  if (ownershipParts.length === 0) return [];
  if (!hasWantedIds && podsRun(pods)) {
    // A running pod does not take the volume back from the pod that has it now, nor undo its own change.
    const isTaken = pods.others.some(({ group }) => group === observed.root.gid || group === "unknown");
    if (pods.occasion === "resume" || isTaken || owns(pods.served, observed.root.uid)) return [];
  }
  const reasons = reasonsFor(situation, ownershipParts, hasWantedIds && missingBits === 0);
  // kubelet would have given the root the last pod's group, and so would find it wrong now.
  const lastGroup = lastMapping?.group.shown ?? reading.groupOnDisk;
  const isNewGroup = desired.group !== undefined && desired.group !== lastGroup && !podsRun(pods);
  return isNewGroup && pods.occasion !== "stage" ? [...reasons, "other-group-served"] : reasons;
}

function reasonsToLabel(situation: Situation): WalkReason[] {
  const { observed, desired, pods, reading } = situation;
  const matches = observed.root.label === desired.label;
  if (desired.label === undefined || reading.labelExemption) return [];
  // The runtime relabels only when a container starts, so a running pod never takes the label back either.
  if (pods.occasion === "republish" || (pods.occasion === "resume" && !matches)) return [];
  return reasonsFor(situation, ["label"], matches);
}

const podsRun = ({ occasion }: Pods): boolean => occasion === "republish" || occasion === "resume";
const owns = (pods: Pod[], uid: number): boolean => pods.some(({ users }) => users?.includes(uid) ?? true);
const usersOf = (pods: Pod[]): Pod["users"] => unionOf(...pods.map(({ users }) => users));

/** The mark must name the users of a pod that starts while a walk stays owed. */
function markWithUsers({ pods, reading: { mark } }: Situation): Mark {
  const users = unionOf(mark.pods?.users, usersOf(pods.served));
  return { ...mark, pods: mark.pods && { ...mark.pods, users } };
}

/** The stored mark is replaced if it lacks a user, or still has what kubelet has finished. */
function markAfterSkip(situation: Situation): Skip["mark"] {
  const { observed, pods } = situation;
  if (observed.marks.length === 0 || observed.mount.isReadOnly || pods.occasion === "stage") return undefined;
  const updated = markWithUsers(situation);
  return formatMark(updated) === formatMark(worstOf(observed.marks)) ? undefined : updated;
}

/** In seconds, or why there is none where a user might have hoped for one. */
function headStartOf(
  { observed, desired, pods, reading }: Situation,
  decisions: Decisions,
  because: WalkReason | undefined,
): number | "no-head-start" | undefined {
  const { start, occasion } = pods;
  const needsRelabel = decisions.label === "walk" && observed.root.label !== desired.label;
  const rootIsRight = observed.root.isDirectory && reading.hasWantedIds && !needsRelabel;
  if (occasion === "request" || !rootIsRight || because === "interrupted") return undefined;
  if (occasion === "resume" || (podsRun(pods) && because === "sweep-unfinished")) return 0;
  // A mapping is there to spare the pod a walk, so the sweep that it owes never makes the pod wait.
  const followsMapping =
    (start?.idmap ?? "off") !== "off" &&
    (statusOf(reading.owed, reading.ownershipParts) === "sweep" ||
      (reading.lastMapping !== undefined && reading.lastMapping.group.shown !== desired.group));
  return start?.backgroundAfterSeconds ?? (followsMapping ? 0 : "no-head-start");
}

function planWalk(
  situation: Situation,
  decisions: Decisions,
  reasons: WalkReason[],
  headStartMs: number | undefined,
): Omit<Walk, "action" | "decisions" | "whyNotFaster" | "whyNotSkipped"> | ViewStep {
  const { observed, desired, pods, reading } = situation;
  const { root, mount } = observed;
  const setsOwnership = decisions.ownership === "walk";
  const maySweep = headStartMs !== undefined;
  const isOwed = setsOwnership && !reasons.some(kubeletWalksFor);

  const ownership = setsOwnership ? ownershipOrder(situation, reasons) : {};
  if ("action" in ownership) return ownership;
  const rest: Order = {
    label: decisions.label === "walk" ? desired.label : undefined,
    projectId: desired.project?.id,
    replacesProjectId: desired.project?.replaces,
  };
  const rule = podRuleOf(situation, isOwed, maySweep);
  const isWhole = rest.label !== undefined || desired.project !== undefined;
  const passes: Walk["passes"] =
    "leftovers" in ownership && isWhole
      ? [ownership, rest].map((order) => ({ ...order, pods: rule }))
      : [{ ...ownership, ...rest, pods: rule }];

  // A running pod may have made its root private, as PostgreSQL does if its data is there.
  const isRootPrivate =
    podsRun(pods) && owns(pods.served, root.uid) && root.uid !== 0 && (root.mode & 0o7) === 0;
  const setsRoot = setsOwnership && !isRootPrivate && pods.occasion !== "resume";
  const { owner, replacesOwner, group = desired.group } = ownership;
  const rootOwnership = setsRoot ? { owner, replacesOwner, group, ...addedModeBits[desired.modes] } : {};

  // kubelet cannot read the mark, but its own root test fails without the setgid bit. Running pods need that bit,
  // so it goes only if they lose the volume anyway, or if there are none.
  const isAlone = pods.occasion === "start" && pods.others.length === 0 && mount.storage === "block";
  const canUnsettle = setsRoot && desired.group !== undefined && desired.modes !== "keep" && !maySweep;
  const hasSetgid = (root.mode & setgid) !== 0;
  const unsettled = canUnsettle && (!hasSetgid || desired.group !== root.gid || (isAlone && !isOwed));

  const labelParts: MarkPart[] = decisions.label === "walk" ? ["label"] : [];
  const parts = setsOwnership ? [...reading.ownershipParts, ...labelParts] : labelParts;
  return {
    passes: desired.rootOnly ? [] : passes,
    through: reading.mapping,
    rootOrder: { ...rootOwnership, ...rest },
    parts,
    mark: setsOwnership ? reading.mark : markWithUsers(situation),
    during: markDuring(situation, { setsOwnership, isOwed, unsettled, maySweep }, labelParts, rule, owner),
    // A mark changes the root, and an NFS client then looks up again every name that it had listed there
    // (nfs_check_verifier). So where a write is certain, the mark goes before the listing.
    marksFirst:
      mount.storage === "nfs" &&
      root.isDirectory &&
      !maySweep &&
      (reasons.includes("root-differs") || (rest.label ?? root.label) !== root.label),
    dropsSetgid: unsettled && hasSetgid,
    lastMapping: setsOwnership ? lastMappingAfter(situation) : undefined,
    rootBits: maySweep && setsRoot ? reading.missingBits : 0,
  };
}

/** What the entries below the root get, pods aside. */
function ownershipOrder(
  { observed, desired, pods, reading }: Situation,
  reasons: WalkReason[],
): Walk["passes"][number] | ViewStep {
  const { group, owner, modes } = desired;
  const { owed, lastMapping } = reading;
  const full = { group, owner, ...addedModeBits[modes], keepsPrivate: modes === "keep-private" };
  // A user who has taken over another's files needs no wider mode on them, and a database refuses one.
  if (reading.hasWantedIds) {
    const order = { ...full, privateOwner: reading.mapping?.owner?.shown };
    if (reasons.some((reason) => reason !== "leftovers")) return order;
    const isListed = owed.leftovers && owed.group === reading.groupOnDisk && owed.owner === owner;
    // Without a list, a wrong ID shows a leftover. It may also be a pod's own work, so private entries stay so.
    return isListed
      ? { ...order, leftovers: owed.leftovers }
      : { ...order, onlyWrongIds: true, keepsPrivate: true };
  }
  if (pods.occasion !== "start" || (pods.start?.idmap ?? "off") === "off" || owner !== undefined) return full;

  // The volume could not be mapped, so the walk makes on disk the change that a mapping would have shown.
  const swap = pods.others.length === 0 ? ownerSwapOf(observed, desired, pods.start, reading) : undefined;
  if (swap && "action" in swap) return swap;
  const takeOver = swap && { owner: swap.shown, replacesOwner: swap.onDisk, privateOwner: swap.shown };
  // If the last pod had this group through a mapping, kubelet would skip, so no mode is widened.
  const kubeletSkips =
    lastMapping?.group.shown === group &&
    !reading.mapping &&
    reading.missingBits === 0 &&
    reasons.length === 1;
  return kubeletSkips ? { group, replacesGroup: reading.groupOnDisk, ...takeOver } : { ...full, ...takeOver };
}

/** Whose changes the walk leaves alone: those of the pods that run now, or have run since it was due. */
function podRuleOf(
  { observed, pods, reading }: Situation,
  isOwed: boolean,
  maySweep: boolean,
): PodRule | undefined {
  const { served, others } = pods;
  const running = podsRun(pods);
  const earlier = isOwed || running ? reading.owed.pods : undefined;
  if (!earlier && !running && !maySweep) return undefined;

  const users = unionOf(usersOf([...served, ...others]), earlier ? earlier.users : []);
  if (users?.length === 0) return undefined;
  const starts = pods.occasion === "republish" ? [...served, ...others].map((pod) => pod.since) : [];
  // A walk for another group has moved the ctimes too, so they no longer show what the pods have changed.
  const hadItsGroup = running && !served.some((pod) => pod.kubeletNeverWalks);
  const wasRegrouped = hadItsGroup && (!reading.hasWantedIds || (reading.mark.unsettled && !earlier));
  const times = wasRegrouped ? [] : earlier ? [earlier.since] : starts.filter((time) => time !== undefined);
  const alreadyAhead = earlier ? others.filter((pod) => pod.isAhead || pod.group === "unknown") : [];
  const ahead = [...served, ...alreadyAhead];
  return {
    users,
    usersAhead: ahead.length > 0 ? usersOf(ahead) : users,
    // The clock may have been set back since.
    since: times.length > 0 ? Math.min(observed.now, ...times) : undefined,
    areRunning: running || alreadyAhead.length > 0,
  };
}

function markDuring(
  situation: Situation,
  walk: Record<"setsOwnership" | "isOwed" | "unsettled" | "maySweep", boolean>,
  labelParts: MarkPart[],
  rule: PodRule | undefined,
  owner: number | undefined,
): Walk["during"] {
  const { observed, desired, pods, reading } = situation;
  const { owed, ownershipParts } = reading;
  const mark = walk.setsOwnership ? reading.mark : markWithUsers(situation);
  const labelled = withStatus(mark, labelParts, walk.maySweep ? "sweep" : "interrupted");
  if (!walk.setsOwnership) return labelled;
  const namesGroup = desired.group !== undefined && (walk.unsettled || reading.hasWantedIds);
  const group = namesGroup ? swapped(desired.group ?? 0, reading.mapping?.group) : undefined;
  // Work that was owed keeps its status, so that a second interruption widens no more than the first.
  if (walk.isOwed) return { ...labelled, group, pods: rule ?? mark.pods };

  const ids = { group, owner, unsettled: walk.unsettled };
  const keepsRoot = pods.occasion !== "request" && reading.hasWantedIds && !walk.unsettled;
  if (!keepsRoot) return { ...withStatus(labelled, ownershipParts, "interrupted"), ...ids, pods: undefined };
  // kubelet trusts this root, so pods may start on it while volready is away. What they do must be spared.
  const status = statusOf(owed, ownershipParts) === "interrupted" ? "interrupted" : "sweep";
  const spared = rule ?? { since: observed.now, users: undefined };
  return { ...withStatus(labelled, ownershipParts, status), ...ids, pods: spared };
}

/** After the walk, the last mapping must be the one through which this group sees the tree, if there is one. */
function lastMappingAfter({ observed, desired: { group }, pods, reading }: Situation): Walk["lastMapping"] {
  if (group === undefined || (podsRun(pods) && reading.hasWantedIds)) return undefined;
  const onDisk = swapped(group, reading.mapping?.group);
  const replacement: IdMapping | undefined =
    onDisk === group ? undefined : { ...reading.mapping, group: { onDisk, shown: group } };
  return formatMapping(replacement) === formatMapping(observed.lastMapping) ? undefined : { replacement };
}
