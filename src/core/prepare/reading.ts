// What a root, its mark and its last mapping say of a tree. Both planners start from this.
import type { DesiredProject } from "../../platform/schema/options.ts";
import type { IdMapping } from "../../platform/schema/results.ts";
import { Refusal } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import { addedModeBits, type DesiredState } from "./desired.ts";
import { swapped } from "./mapping.ts";
import { type Mark, type MarkPart, unionOf, withStatus, withUsers, worstOf } from "./mark-format.ts";
import type { Decision, Observed, Pod, Pods } from "./model.ts";

export const setgid = 0o2000;

export const usersOf = (pods: Pod[]): Pod["users"] => unionOf(...pods.map(({ users }) => users));

export const mayOwn = (pods: Pod[], uid: number): boolean => usersOf(pods)?.includes(uid) ?? true;

export const reasonOfStatus = {
  interrupted: "interrupted",
  sweep: "sweep-unfinished",
  leftovers: "leftovers",
} as const;

export interface Reading {
  /** The root's own mark, less what kubelet has finished since. */
  mark: Mark;
  /** The same with the marks above: a job on a directory above has left this tree just as unfinished. */
  owed: Mark;
  /** The parts of the mark that bear on the owner, group and modes that are asked for. */
  ownershipParts: MarkPart[];
  hasWantedIds: boolean;
  /** Those of kubelet's mode bits that the root lacks. */
  missingBits: number;
  /** That of the observed mount. */
  mapping?: IdMapping;
  groupOnDisk: number;
  /** An unfinished walk has given some entries another group than the root has on disk. */
  isHalfRegrouped: boolean;
  /** Absent if the disk has been given to another group since. */
  lastMapping?: IdMapping;
  /** The group that the last pod saw at the root. */
  lastGroup: number;
  /** The last mapping showed this pod's user as the owner of files that this mount does not. */
  hiddenOwner?: IdMapping["owner"];
  /** Why no file can or need be labelled, if so. */
  labelExemption?: Exclude<Decision, "walk">;
}

/** All that a plan is made from. */
export interface Situation {
  observed: Observed;
  /** A request may also ask for a project ID, which always takes a walk. */
  desired: DesiredState & { project?: DesiredProject };
  pods: Pods;
  reading: Reading;
}

/**
 * kubelet changes the root last, and always sets its setgid bit. So a walk has ended since ours if that bit was
 * missing and is back, or if the root has another group. On NFS that may have been another node's, beside ours.
 */
function lessFinished(mark: Mark, { root, mount }: Observed, groupOnDisk: number): Mark {
  const hasOtherGroup = mark.group !== undefined && mark.group !== groupOnDisk;
  const hasChanged =
    mount.storage === "nfs" ? mark.setgidRemoved && !hasOtherGroup : mark.setgidRemoved || hasOtherGroup;
  const isFinished = hasChanged && (root.mode & 0o2550) === 0o2550;
  if (!isFinished) return mark;
  // Some drivers make the root 2777 at each mount. Entries may then still have the group that was being set.
  const mayBeDrivers = mark.setgidRemoved && hasOtherGroup && (root.mode & 0o7) === 0o7;
  if (!mayBeDrivers) return withStatus(mark, ["ownership", "group"], undefined);
  return withStatus({ parts: mark.parts }, ["ownership", "group"], "leftovers");
}

/** Throws where a request asks for another label than the mount's context. For a pod, that context stands. */
function labelExemptionOf({ mount }: Observed, desired: DesiredState, pods: Pods): Reading["labelExemption"] {
  if (desired.label === undefined) return undefined;
  if (desired.superPrivileged) return "super-privileged";
  if (mount.context === undefined) return mount.takesLabels ? undefined : "unsupported";
  if (mount.context === desired.label || pods.occasion !== "request") return "context-mount";
  throw new Refusal(
    "unsupported",
    `the tree is mounted with context=${quote(mount.context)}, so its files cannot get ${quote(desired.label)}`,
    { remedy: "ask for that label, or mount it again" },
  );
}

export function read(observed: Observed, desired: DesiredState, pods: Pods): Reading {
  const { root, mount, lastMapping } = observed;
  const { group, owner } = desired;
  // The paths of leftovers above lead from another root.
  const above = observed.marksAbove.map(({ parts, pods }) => ({ parts, pods }));
  const mapping = mount.isMapped ? (pods.view?.mapping ?? lastMapping) : undefined;
  const groupOnDisk = swapped(root.gid, mapping?.group);
  // Through a mapping that is on no record, the root does not show whether kubelet has walked.
  const isHidden = mount.isMapped && !pods.view?.mapping && mapping?.group.shown !== root.gid;
  const mark = worstOf(
    observed.marks.map((own) => (isHidden ? own : lessFinished(own, observed, groupOnDisk))),
  );
  const ownershipParts: MarkPart[] = group === undefined && owner === undefined ? [] : ["ownership"];
  if (group !== undefined) ownershipParts.push("group");
  if (owner !== undefined) ownershipParts.push("owner");
  const validMapping = lastMapping?.group.onDisk === groupOnDisk ? lastMapping : undefined;
  const swap = validMapping?.owner;
  const isOnlyPod = pods.occasion === "start" && pods.others.length === 0;
  const hidesOwner =
    swap && isOnlyPod && !mount.isMapped && owner === undefined && mayOwn(pods.served, swap.shown);
  const owed = worstOf([mark, ...above]);
  return {
    mark,
    // The mark names the pods' users as the last mapping showed them.
    owed:
      swap && !mount.isMapped && owed.pods?.users?.includes(swap.shown)
        ? withUsers(owed, [swap.onDisk])
        : owed,
    ownershipParts,
    hasWantedIds: (group ?? root.gid) === root.gid && (owner ?? root.uid) === root.uid,
    missingBits: addedModeBits[desired.modes][root.isDirectory ? "directoryBits" : "fileBits"] & ~root.mode,
    mapping,
    groupOnDisk,
    isHalfRegrouped: (mark.group ?? groupOnDisk) !== groupOnDisk,
    lastMapping: validMapping,
    lastGroup: validMapping?.group.shown ?? groupOnDisk,
    hiddenOwner: hidesOwner ? swap : undefined,
    labelExemption: labelExemptionOf(observed, desired, pods),
  };
}
