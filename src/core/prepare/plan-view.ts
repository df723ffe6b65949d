// Plans a volume's view: the `context=` and the ID mapping that its mount shows in place of what is on disk.
//
// The view belongs to the volume, so it changes only at the stage, while no pod has the volume. A target gets a
// view of its own only where the stage's would lock a running pod out, or would show the wrong group.
import type { IdMapping, WhyNotFaster } from "../../platform/schema/results.ts";
import type { DesiredState } from "./desired.ts";
import { formatMapping } from "./mapping.ts";
import { statusOf, withStatus, withUsers } from "./mark-format.ts";
import type { Observed, Pod, PodStart, ViewStep } from "./model.ts";
import { type Situation as AnySituation, type Reading, usersOf } from "./reading.ts";

interface Situation extends AnySituation {
  start: PodStart;
  /** The mount is the volume's own, and no other pod has the volume. */
  isFree: boolean;
}

/** A step, or why the group is not served by a mapping, or nothing if the view is right as it is. */
export function planView({
  observed,
  desired,
  pods,
  reading,
}: AnySituation): ViewStep | WhyNotFaster | undefined {
  const { start, occasion, others } = pods;
  if (!start || (occasion !== "stage" && occasion !== "start")) return undefined;
  const isFree = (occasion === "stage" || start.isOnlyTarget === true) && others.length === 0;
  const situation = { observed, desired, pods, reading, start, isFree };
  return planContext(situation) ?? planMapping(situation);
}

function waitFor(pod: Pod | undefined, problem: string): ViewStep {
  const holder = pod ? (pod.name ? `pod ${pod.name}` : "another pod") : undefined;
  const until = holder
    ? `${holder} has the volume, so this pod waits until it has gone`
    : "its mount could not be changed";
  return { action: "wait", problem: `${problem}, and ${until}` };
}

/** The context that volready has set on the mount. One from kubelet or the driver is never changed. */
function ourContext({ observed: { mount }, pods: { view } }: Situation): string | undefined {
  return mount.context === view?.context || mount.context === view?.formerContext ? mount.context : undefined;
}

function planContext(situation: Situation): ViewStep | undefined {
  const { observed, pods, start, isFree } = situation;
  const { mount } = observed;
  const current = ourContext(situation);
  if (start.context === "any" || mount.context !== current) return undefined;
  const wanted = current !== undefined || mount.takesContext ? start.context : undefined;
  if (wanted === current) return undefined;
  if (isFree && !pods.failed?.includes("context"))
    return { action: "remount", change: "context", context: wanted };
  // With no context the files are labelled one by one, which serves any pod.
  if (current === undefined) return undefined;
  return waitFor(
    pods.others[0],
    `the volume is mounted with the SELinux context ${current}, which would deny this pod`,
  );
}

function planMapping(situation: Situation): ViewStep | WhyNotFaster | undefined {
  const { observed, desired, pods, reading, start, isFree } = situation;
  const { root, mount } = observed;
  const { lastGroup } = reading;
  const hasFailed = pods.failed?.includes("mapping") ?? false;
  const unmap: ViewStep = { action: "remount", change: "mapping", context: mount.context };
  // A pod that sets no group sees the group that the last pod left, as it would under kubelet.
  const group = desired.group ?? lastGroup;
  const owner = shownOwnerOf(situation, group);
  if (owner === "unknown") return { action: "sample-owners" };
  const isRight = root.gid === group && owner === "right";

  const mustBePlain = start.inUserNamespace || start.idmap === "off" || !isRight;
  if (mount.isMapped && isFree && mustBePlain && !hasFailed) return unmap;
  if (mount.isMapped && start.inUserNamespace) {
    const holder = pods.others.find(({ isUnmapped }) => !isUnmapped);
    if (!holder && !hasFailed) return pods.occasion === "start" ? unmap : undefined;
    return waitFor(holder, "the volume's mount is ID-mapped, which a pod with hostUsers: false cannot use");
  }
  if (isRight || (pods.occasion === "stage" && !isFree && !start.inUserNamespace)) return undefined;

  // A walk would change the group on disk, and such a pod would then see the old group in place of its own.
  const peer = peerOf(situation, group);
  // kubelet would skip for the last pod's group, and a walk through an earlier pod's mapping would widen every mode.
  const hidesLastGroup = mount.isMapped && group === lastGroup;
  const obstacle = peer || hidesLastGroup ? forcedObstacle(situation, group) : obstacleOf(situation, group);
  if (obstacle && peer && (desired.group !== undefined || !mount.isReadOnly)) {
    return waitFor(peer, `this pod cannot use the ID mapping that gives the volume group ${group}`);
  }
  if (obstacle) return desired.group === undefined ? undefined : obstacle;
  // No walk can stand in for the mapping of a pod that shares one, or that sets no group.
  return mount.isMapped
    ? unmap
    : mapStep(situation, group, peer !== undefined || desired.group === undefined);
}

/** Whether the mount, as it is, shows the owners that the pod should see. A sample of the tree may have to tell. */
function shownOwnerOf(
  { observed, desired, reading, start, isFree }: Situation,
  group: number,
): "right" | "wrong" | "unknown" {
  const { mapping, lastMapping } = reading;
  if (!observed.mount.isMapped) {
    // What a user has made through a mapping has the former owner on disk, whichever group comes next.
    const last = start.idmap === "group-and-owner" ? lastMapping?.owner?.shown : undefined;
    return last !== undefined && last === (desired.owner ?? start.runAsUser ?? last) ? "wrong" : "right";
  }
  if (!mapping?.owner) return "right";
  // A stage that a rollout has kept may swap owners for the last pod's user.
  const { shown } = mapping.owner;
  const isForOtherUser = isFree && desired.group !== undefined && shown !== (start.runAsUser || shown);
  if (isForOtherUser && observed.usualOwner !== null)
    return observed.usualOwner === undefined ? "unknown" : "wrong";
  // kubelet may have given the disk the group that the mapping shows, so that the root looks right by chance. Our own
  // walk through the mapping leaves a last mapping, and its pod relies on this view.
  const wasWalkedThrough = lastMapping?.owner !== undefined && lastMapping.group.shown === group;
  return mapping.group.shown === group || wasWalkedThrough ? "right" : "wrong";
}

/** Another pod that sees this group, or may, through its own view. */
function peerOf({ pods, reading }: Situation, group: number): Pod | undefined {
  // No pod maps ID 0, nor a group that an unfinished walk is putting on disk.
  if (reading.groupOnDisk === 0 || group === 0 || (reading.isHalfRegrouped && reading.mark.group === group))
    return undefined;
  return pods.others.find(
    (other) =>
      !other.isUnmapped &&
      (other.ownView === group || (other.group === "unknown" && reading.lastMapping?.group.shown === group)),
  );
}

/** What even a mapping that must be made cannot get past. */
function forcedObstacle(
  { observed, pods, reading, start }: Situation,
  group: number,
): WhyNotFaster | undefined {
  if (start.inUserNamespace) return "user-namespace";
  if (pods.failed?.includes("mapping") || observed.mount.storage !== "block") return "mapping-failed";
  if (!observed.mount.isReplaceable) return "not-a-mount";
  if (reading.groupOnDisk === 0 || group === 0) return "id-zero";
  return undefined;
}

function obstacleOf(situation: Situation, group: number): WhyNotFaster | undefined {
  const { observed, desired, pods, reading, start, isFree } = situation;
  const { root, mount } = observed;
  if (start.idmap === "off") return "idmap-off";
  if (start.idmapUnavailable) return "idmap-unavailable";
  const isLast = reading.lastMapping?.group.shown === group && !reading.isHalfRegrouped;
  const obstacle = forcedObstacle(situation, group) ?? (isLast ? undefined : obstacleToNew(situation));
  if (obstacle) return obstacle;
  // The mapping would swap the entry's ID too, and so take the access that it gives.
  if (root.hasNamedAcl) return "named-acl";
  const canSwapOwner =
    pods.others.length === 0 && start.idmap === "group-and-owner" && root.uid !== 0 && desired.owner !== 0;
  if ((desired.owner ?? root.uid) !== root.uid && !canSwapOwner) return "needs-owner";
  // Its sweep could not be put on record.
  if (mount.isReadOnly && !isLast && desired.group !== undefined) return "mapping-failed";
  const savesAnother = pods.others.some((other) => other.group !== undefined && other.group !== group);
  return isFree || savesAnother || desired.group === undefined ? undefined : "not-staged";
}

function obstacleToNew({ observed, desired, reading }: Situation): WhyNotFaster | undefined {
  const relabels = desired.label !== undefined && !reading.labelExemption;
  const status = statusOf(
    reading.owed,
    relabels ? [...reading.ownershipParts, "label"] : reading.ownershipParts,
  );
  if (status === "interrupted" || status === "leftovers") return status;
  if (reading.isHalfRegrouped) return "interrupted";
  // Some drivers chmod the root at each publish. If it has a last mapping, the tree was prepared earlier.
  if (reading.missingBits !== 0 && !reading.lastMapping) return "root-unprepared";
  return relabels && observed.root.label !== desired.label ? "needs-relabel" : undefined;
}

/** Whose files the pod's user is to take over under `group-and-owner`, or the step that finds that out. */
export function ownerSwapOf(
  { root, usualOwner }: Observed,
  desired: DesiredState,
  start: PodStart | undefined,
  { lastMapping, mark }: Reading,
): IdMapping["owner"] | ViewStep {
  const shown = start?.idmap === "group-and-owner" ? (desired.owner ?? start.runAsUser) : undefined;
  if (!shown) return undefined;
  const known = lastMapping?.owner?.shown === shown ? lastMapping.owner.onDisk : usualOwner;
  const onDisk = desired.owner === undefined ? known : root.uid;
  // An interrupted walk may have given the user a part of the tree already.
  const except = mark.setgidRemoved && mark.owner === shown ? shown : undefined;
  if (onDisk === undefined) return { action: "sample-owners", except };
  return onDisk && onDisk !== shown ? { onDisk, shown } : undefined;
}

function mapStep(
  { observed, desired, pods, reading, start }: Situation,
  group: number,
  isForced: boolean,
): ViewStep {
  const { lastMapping, mark, ownershipParts } = reading;
  const isUserUnknown = start.idmap === "group-and-owner" && !start.runAsUser && !desired.owner;
  // Pods that run together see the same owners. Otherwise the files of two users would get one owner on disk.
  const choosesOwner =
    !isForced && pods.others.length === 0 && !isUserUnknown && observed.usualOwner !== null;
  const owner = choosesOwner ? ownerSwapOf(observed, desired, start, reading) : lastMapping?.owner;
  if (owner && "action" in owner) return owner;
  const mapping = { group: { onDisk: observed.root.gid, shown: group }, ...(owner && { owner }) };
  if (formatMapping(mapping) === formatMapping(lastMapping)) return { action: "map", mapping, isForced };
  // Only the owner differs, for which kubelet would not walk. The earlier pods' files now show as this pod's.
  if (lastMapping?.group.shown === group && desired.owner === undefined)
    return { action: "map", mapping, mark: withUsers(mark, usersOf(pods.served)), isForced };
  // kubelet would walk now, so a sweep is owed from this moment.
  const users = usersOf([...pods.served, ...pods.others]);
  const status = statusOf(mark, ownershipParts) === "interrupted" ? "interrupted" : "sweep";
  const since = observed.now;
  const owing = {
    ...withStatus(mark, ownershipParts, status),
    group: observed.root.gid,
    pods: { since, users },
  };
  return { action: "map", mapping, mark: owing, isForced };
}
