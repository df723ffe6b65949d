// Decides what happens to a tree. `plan` reads nothing and writes nothing: `prepare.ts` takes the steps.
import type { IdMapping } from "../../platform/schema/results.ts";
import { formatMapping, swapped } from "./mapping.ts";
import {
  formatMark,
  type Mark,
  type MarkPart,
  statusOf,
  withStatus,
  withUsers,
  worstOf,
} from "./mark-format.ts";
import {
  type Decisions,
  type Observed,
  type Order,
  type Plan,
  type Pod,
  type Pods,
  type Skip,
  type ViewStep,
  type Walk,
  type WalkReason,
  type Work,
  walkReasons,
} from "./model.ts";
import { noteOnOtherGroups, reasonsWhereNeeded, whereNeeded } from "./plan-needed.ts";
import { planView } from "./plan-view.ts";
import { mayOwn, read, reasonOfStatus, type Situation, setgid, usersOf } from "./reading.ts";
import {
  behindRunningPod,
  changeOfGroup,
  endOfMapping,
  firstPass,
  groupOnDisk,
  kubeletWalksFor,
  onlyEndsMapping,
  owedWork,
  podsRun,
  restart,
} from "./situations.ts";

export function plan(observed: Observed, asked: Situation["desired"], pods: Pods): Plan {
  const asAsked = { observed, desired: asked, pods, reading: read(observed, asked, pods) };
  if (pods.occasion === "missed") return afterKubelet(asAsked);

  // 1. Give the mount the view that the pods need.
  const view = planView(asAsked);
  if (typeof view === "object") return view;

  const situation = withOwedOwner(withOwedGroup(asAsked));
  const { desired, reading } = situation;

  // 2. Skip if the root can be trusted for every part.
  const ofOwnership = reasonsToSetOwnership(situation);
  const ofLabel = reasonsToLabel(situation);
  const decisions: Decisions = {};
  if (reading.ownershipParts.length > 0)
    decisions.ownership = ofOwnership.length > 0 ? "walk" : "root-matches";
  if (desired.label !== undefined)
    decisions.label = reading.labelExemption ?? (ofLabel.length > 0 ? "walk" : "root-matches");
  const isMapped = pods.start !== undefined && reading.hasWantedIds;
  const verdict = {
    decisions,
    mapping: isMapped ? reading.mapping : undefined,
    note: desired.modes === "needed" ? noteOnOtherGroups(situation, ofOwnership.length > 0) : undefined,
  };
  if (ofOwnership.length === 0 && ofLabel.length === 0 && !desired.project) {
    return { action: "skip", ...verdict, mark: markAfterSkip(situation) };
  }

  // 3. Otherwise walk, and let the pods start ahead of the walk where the root is already right.
  const because = walkReasons.find((reason) => ofOwnership.includes(reason) || ofLabel.includes(reason));
  const headStart = headStartOf(situation, decisions, because);
  const headStartMs = typeof headStart === "number" ? headStart * 1000 : undefined;
  const maySweep = headStartMs !== undefined;
  const work = ofOwnership.length > 0 ? ownershipWork(situation, ofOwnership, maySweep) : undefined;
  if (work && "action" in work) return work;
  return {
    action: "walk",
    ...verdict,
    whyNotFaster: (typeof headStart === "string" ? headStart : undefined) ?? view ?? because ?? "tagging",
    whyNotSkipped: because ?? "tagging",
    headStartMs,
    waitsForListing:
      pods.occasion === "start" && !pods.served[0]?.kubeletNeverWalks && ofOwnership.some(kubeletWalksFor),
    ...walkOf(situation, work, decisions.label === "walk" ? desired.label : undefined, maySweep),
  };
}

function afterKubelet(situation: Situation): Skip {
  const { observed, desired, reading } = situation;
  const { isMapped, isReadOnly } = observed.mount;
  const hasGroupOnDisk = desired.group === observed.root.gid && !isMapped && !isReadOnly;
  const isStale = hasGroupOnDisk && reading.lastMapping && reading.lastMapping.group.shown !== desired.group;
  return {
    action: "skip",
    decisions: {},
    mark: markAfterSkip(situation),
    ...(isStale && { dropsLastMapping: true }),
  };
}

/** A pod that sets no group leaves the last pod's as it is. In two cases its own walk must finish that group. */
function withOwedGroup(situation: Situation): Situation {
  const { observed, desired: asked, pods, reading } = situation;
  const { root, mount } = observed;
  const { lastMapping, owed, labelExemption } = reading;
  if (asked.group !== undefined || !pods.start || mount.isReadOnly || pods.occasion === "stage")
    return situation;
  // The last pod's mapping could not be made for this pod, so the disk must get the group.
  const hidden = mount.isMapped || pods.occasion !== "start" ? undefined : lastMapping?.group.shown;
  // A label moves every ctime, and a later sweep would take that for the pods' own work.
  const labels =
    asked.label !== undefined && !labelExemption && (root.label !== asked.label || owed.parts.label);
  const group = hidden ?? (labels && owed.pods && owed.parts.group ? root.gid : undefined);
  const { modes = "kubelet" } = pods.start;
  if (group === undefined || modes === "needed") return situation;
  return asking(situation, { group, modes, policy: "on-root-mismatch" });
}

/** A walk for the group moves ctimes too, so it must also finish the owner that the root has got already. */
function withOwedOwner(situation: Situation): Situation {
  const { observed, desired, pods, reading } = situation;
  const { parts, owner } = reading.owed;
  const isOwed = parts.owner === "sweep" || (parts.owner === "leftovers" && owner === observed.root.uid);
  const setsOnlyGroup = pods.start && desired.group !== undefined && desired.owner === undefined;
  return isOwed && setsOnlyGroup ? asking(situation, { owner: observed.root.uid }) : situation;
}

function asking(
  { observed, desired: asked, pods }: Situation,
  more: Partial<Situation["desired"]>,
): Situation {
  const desired = { ...asked, ...more };
  return { observed, desired, pods, reading: read(observed, desired, pods) };
}

/** Chooses the situation. */
function ownershipWork(situation: Situation, reasons: WalkReason[], maySweep: boolean): Work | ViewStep {
  const { desired, pods, reading } = situation;
  if (desired.modes === "needed") return whereNeeded(situation, reasons);
  if (podsRun(pods)) return behindRunningPod(situation, reasons, maySweep);
  if (!reasons.some(kubeletWalksFor)) return owedWork(situation, reasons, maySweep);
  if (reading.hasWantedIds && !reading.hiddenOwner) return restart(situation, reasons, maySweep);
  if (onlyEndsMapping(situation, reasons)) return endOfMapping(situation, reasons);
  return desired.owner === undefined ? changeOfGroup(situation) : firstPass(situation);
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
  const { desired, pods, reading } = situation;
  const { hasWantedIds, missingBits, lastGroup, hiddenOwner, ownershipParts } = reading;
  if (ownershipParts.length === 0) return [];
  if (desired.modes === "needed") return reasonsWhereNeeded(situation);
  if (!hasWantedIds && podsRun(pods) && !mayTakeVolume(situation)) return [];
  const reasons = reasonsFor(situation, ownershipParts, hasWantedIds && missingBits === 0 && !hiddenOwner);
  // kubelet would have given the root the last pod's group, and so would find it wrong now.
  const isNewGroup = desired.group !== undefined && desired.group !== lastGroup && !podsRun(pods);
  return isNewGroup && pods.occasion !== "stage" ? [...reasons, "other-group-served"] : reasons;
}

/** A running pod does not take the volume back from the pod that has it now, nor undo its own change of group. */
function mayTakeVolume({ observed: { root, mount }, pods }: Situation): boolean {
  const neverHadIt = pods.served[0]?.kubeletNeverWalks && root.uid === 0;
  // Where either mount is mapped, this root does not show whether the other pod has its group.
  const mayHaveIt = ({ group, ownView }: Pod): boolean =>
    group === root.gid ||
    group === "unknown" ||
    ownView !== undefined ||
    (mount.isMapped === true && group !== undefined);
  const isTaken = pods.others.some(mayHaveIt);
  return pods.occasion !== "resume" && !isTaken && (neverHadIt || !mayOwn(pods.served, root.uid));
}

function reasonsToLabel(situation: Situation): WalkReason[] {
  const { observed, desired, pods, reading } = situation;
  const matches = observed.root.label === desired.label;
  if (desired.label === undefined || reading.labelExemption) return [];
  // The runtime relabels only when a container starts, so a running pod never takes the label back either.
  const since = pods.served[0]?.since ?? 0;
  const isTaken =
    !matches ||
    pods.others.some(
      (pod) => (pod.label ?? desired.label) !== desired.label && (pod.since ?? since) >= since,
    );
  if (pods.occasion === "republish" || (pods.occasion === "resume" && isTaken)) return [];
  return reasonsFor(situation, ["label"], matches);
}

/** The stored mark is replaced if it lacks a user, or still has what kubelet has finished. */
function markAfterSkip({ observed, pods, reading }: Situation): Skip["mark"] {
  if (observed.mount.isReadOnly || pods.occasion === "stage") return undefined;
  const updated = withUsers(reading.mark, usersOf(pods.served));
  return formatMark(updated) === formatMark(worstOf(observed.marks)) ? undefined : updated;
}

/** In seconds, or why there is none where a user might have hoped for one. */
function headStartOf(
  { observed, desired, pods, reading }: Situation,
  decisions: Decisions,
  because: WalkReason | undefined,
): number | "no-head-start" | "needs-relabel" | undefined {
  const { start, occasion } = pods;
  const needsRelabel = decisions.label === "walk" && observed.root.label !== desired.label;
  const rootIsRight =
    observed.root.isDirectory && reading.hasWantedIds && !reading.hiddenOwner && !needsRelabel;
  if (occasion === "request" || desired.modes === "needed") return undefined;
  const isInterrupted = because === "interrupted" || reading.isHalfRegrouped;
  if (!rootIsRight || isInterrupted) return undefined;
  if (occasion === "resume" || (podsRun(pods) && because === "sweep-unfinished")) return 0;
  // A mapping is there to spare the pod a walk, so the sweep that it owes never makes the pod wait.
  const followsMapping =
    (start?.idmap ?? "off") !== "off" &&
    reading.lastMapping !== undefined &&
    (statusOf(reading.owed, reading.ownershipParts) === "sweep" ||
      reading.lastMapping.group.shown !== desired.group);
  const seconds = start?.backgroundAfterSeconds ?? (followsMapping ? 0 : undefined);
  if (seconds === undefined) return "no-head-start";
  // A sweep would take the relabel's ctimes for the pod's own work. The pod waits on its file count in any case.
  const isRelabelled =
    start?.getsNewLevel && observed.mount.hasSeclabel && observed.mount.context === undefined;
  if (isRelabelled && occasion === "start") return "needs-relabel";
  // Leftovers that the mark does not list are found by their wrong IDs, and there may be many.
  return occasion === "start" && because === "leftovers" && !reading.owed.leftovers ? undefined : seconds;
}

/** Adds the label and the project ID to the work for the ownership, if there is any. */
function walkOf(
  situation: Situation,
  work: Work | undefined,
  label: string | undefined,
  maySweep: boolean,
): Omit<Walk, "action" | "decisions" | "whyNotFaster" | "whyNotSkipped" | "waitsForListing"> {
  const { observed, desired, pods, reading } = situation;
  const { root, mount } = observed;
  const rest: Order = { label, projectId: desired.project?.id, replacesProjectId: desired.project?.replaces };
  // Only a walk that has a rule for pods counts the wrong entries that its head start meets.
  const users = usersOf([...pods.served, ...pods.others]);
  const below = work?.below ?? { pods: maySweep ? { users, areRunning: podsRun(pods) } : undefined };
  const visitsAll = below.leftovers === undefined && below.modes !== "needed";
  const isOnePass = visitsAll || (label === undefined && !desired.project);
  const passes = isOnePass ? [{ ...below, ...rest }] : [below, { ...rest, pods: below.pods }];
  if (work?.before) passes.unshift(work.before);

  const labelParts: MarkPart[] = label === undefined ? [] : ["label"];
  const mark = work ? reading.mark : withUsers(reading.mark, usersOf(pods.served));
  const during = work?.mark ?? mark;
  const labelStatus = withStatus(during as Mark, labelParts, maySweep ? "sweep" : "interrupted").parts;
  // A mark changes the root, and an NFS client then looks up again every name that it had listed there
  // (nfs_check_verifier). So where a write is certain, the mark goes before the listing.
  const changesRoot = work !== undefined && (!reading.hasWantedIds || reading.missingBits !== 0);
  const isWriteCertain = changesRoot || (label ?? root.label) !== root.label;
  // kubelet widens modes even where the group cannot be set. Where it is no yardstick, that would be harm.
  const isGroupFirst = desired.modes === "needed" || pods.served[0]?.kubeletNeverWalks === true;
  // An interrupted change of group has moved ctimes that this walk takes for the pods' own work.
  const sparesMixedGroups =
    mark.parts.group === "interrupted" && !mark.pods && below.pods?.since !== undefined;
  return {
    passes: desired.rootOnly ? [] : passes,
    through: reading.mapping,
    rootOrder: { ...work?.root, ...rest },
    parts: work ? [...reading.ownershipParts, ...labelParts] : labelParts,
    mark,
    during: { ...during, parts: labelStatus },
    users: below.pods ? below.pods.users : users,
    staysDue: pods.occasion === "republish" && (mark.leftovers !== undefined || sparesMixedGroups),
    marksFirst: mount.storage === "nfs" && root.isDirectory && !maySweep && isWriteCertain,
    dropsSetgid: work?.removesSetgid === true && (root.mode & setgid) !== 0,
    isGroupFirst,
    groupAfter: work && desired.modes !== "needed" ? groupOnDisk(situation) : during.group,
    probesGroup: isGroupFirst && changesRoot && mount.storage !== "block",
    served: work?.served,
    lastMapping: work && lastMappingAfter(situation, work),
    rootBits: maySweep && work?.root ? reading.missingBits : 0,
  };
}

/** After the walk, the last mapping must be the one through which this group sees the tree, if there is one. */
function lastMappingAfter(
  { observed, desired: { group }, pods, reading }: Situation,
  work: Work,
): Walk["lastMapping"] {
  if (group === undefined || (podsRun(pods) && reading.hasWantedIds)) return undefined;
  const onDisk = swapped(group, reading.mapping?.group);
  const replacement: IdMapping | undefined =
    onDisk === group && !reading.mapping?.owner
      ? undefined
      : { ...reading.mapping, group: { onDisk, shown: group } };
  if (formatMapping(replacement) === formatMapping(observed.lastMapping)) return undefined;
  return { replacement, when: work.keepsLastMapping ? "last" : "first" };
}
