// What to do about each part, decided from the root alone.

import { labelsAgree, selinuxState } from "../host/selinux.ts";
import type { StateOrder } from "../native/engine.ts";
import type { PodStart, PrepareOptions } from "../schema/options.ts";
import type { SkipReason, WhyNotFaster } from "../schema/results.ts";
import { contextOf } from "../tree/mountinfo.ts";
import type { Root } from "../tree/root.ts";
import { scanFor } from "../tree/scan.ts";
import { Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { addedModeBits, type DesiredState } from "./desired.ts";
import { lastMappingOf } from "./mapping.ts";
import type { Mark, Unfinished } from "./mark.ts";
import type { MarkPart } from "./mark-format.ts";

export type Decision = "walk" | SkipReason;

/** A part that was not asked for is absent. */
export interface Decisions {
  ownership?: Decision;
  label?: Decision;
  /** Why some part is walked: the gravest reason. */
  because?: WalkReason;
  /** Set where ownership is walked only to finish earlier work. kubelet would skip, so modes are spared. */
  owed?: Unfinished;
}

/** The gravest first. */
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

const gravest = (...reasons: (WalkReason | false | undefined)[]): WalkReason | undefined =>
  walkReasons.find((reason) => reasons.includes(reason));

export function ownershipParts({ group, owner }: DesiredState): MarkPart[] {
  const parts: MarkPart[] = ["ownership"];
  if (group !== undefined) parts.push("group");
  if (owner !== undefined) parts.push("owner");
  return parts;
}

export const hasWantedIds = (
  { facts }: Root,
  { group = facts.gid, owner = facts.uid }: DesiredState,
): boolean => group === facts.gid && owner === facts.uid;

/** Those of kubelet's bits that the root does not have. */
export function missingModeBits({ facts }: Root, { modes }: DesiredState): number {
  return addedModeBits[modes][facts.isDirectory ? "directoryBits" : "fileBits"] & ~facts.mode;
}

/** Whether the last pod had another group, through a mapped mount. kubelet would find that group at the root. */
export function servedOtherGroup(root: Root, { group }: DesiredState): boolean {
  const served = lastMappingOf(root)?.group.shown;
  return group !== undefined && served !== undefined && served !== group;
}

function whyWalk(
  matches: boolean,
  { policy }: DesiredState,
  unfinished?: Unfinished,
): WalkReason | undefined {
  return gravest(
    !matches && "root-differs",
    policy === "always" && "policy-always",
    unfinished && reasonOfStatus[unfinished.status],
  );
}

/** Why the label cannot or need not be set here at all. */
function labelExemption(root: Root, label: string, desired: DesiredState): SkipReason | undefined {
  if (desired.superPrivileged) return "super-privileged";
  const { mount, facts } = root;
  const forced = contextOf(mount);
  if (forced !== undefined) {
    if (labelsAgree(forced, label)) return "context-mount";
    throw new Refusal(
      "unsupported",
      `${quote(root.path)} is mounted with context=${quote(forced)}, so its files cannot get ${quote(label)}`,
      { path: root.path, remedy: "ask for that label, or mount it again" },
    );
  }
  // Under SELinux every file shows a label, even one that cannot be set.
  const fixed = mount.device !== "" && !mount.superOptions.includes("seclabel") && selinuxState() !== "off";
  return fixed || facts.labelError === "EOPNOTSUPP" ? "unsupported" : undefined;
}

export function decide(root: Root, desired: DesiredState, mark: Mark, start?: PodStart): Decisions {
  const decisions: Decisions = {};
  if (desired.group !== undefined || desired.owner !== undefined) {
    const unfinished = mark.unfinished(ownershipParts(desired));
    const matches = hasWantedIds(root, desired) && missingModeBits(root, desired) === 0;
    const isNewGroup = !start?.running && servedOtherGroup(root, desired);
    const because = gravest(whyWalk(matches, desired, unfinished), isNewGroup && "other-group-served");
    const isOwed = because === "sweep-unfinished" || because === "leftovers";
    Object.assign(decisions, {
      ownership: because ? "walk" : "root-matches",
      because,
      owed: isOwed ? unfinished : undefined,
    });
  }
  if (desired.label !== undefined) {
    const exemption = labelExemption(root, desired.label, desired);
    const because = exemption
      ? undefined
      : whyWalk(labelsAgree(root.facts.label, desired.label), desired, mark.unfinished(["label"]));
    decisions.label = exemption ?? (because ? "walk" : "root-matches");
    decisions.because = gravest(decisions.because, because);
  }
  return decisions;
}

export function walkedParts(decisions: Decisions, desired: DesiredState): MarkPart[] {
  return [
    ...(decisions.ownership === "walk" ? ownershipParts(desired) : []),
    ...(decisions.label === "walk" ? (["label"] as const) : []),
  ];
}

// A network or FUSE mount looks whole even where it shows one directory of its server.
const selfContained = new Set(["xfs", "ext2", "ext3", "ext4", "btrfs", "f2fs", "zfs", "tmpfs", "overlay"]);
const showsEveryName = (root: Root): boolean =>
  root.isWholeFilesystem && selfContained.has(root.mount.fsType);

function keptModesFor(root: Root, { owed }: Decisions, desired: DesiredState): Partial<StateOrder> {
  // A user who got the previous one's files through a mapping needs no wider mode, and a database refuses one.
  const isMapped = !servedOtherGroup(root, desired);
  return {
    keepsPrivate: desired.modes === "keep-private" || owed?.status === "leftovers",
    privateOwner: isMapped ? lastMappingOf(root)?.owner?.shown : undefined,
    onlyWrongIds: owed?.status === "leftovers",
    pods: owed?.status === "sweep" ? { since: owed.since, areRunning: true } : undefined,
  };
}

/** The native order for the parts that are to be walked. */
export function orderFor(
  task: StateOrder["task"],
  root: Root,
  decisions: Decisions,
  desired: DesiredState,
  { project, bestEffort }: PrepareOptions,
): StateOrder {
  const { group, owner, label, exclude } = desired;
  return {
    task,
    ...(decisions.ownership === "walk" && { group, owner, ...addedModeBits[desired.modes] }),
    ...(decisions.label === "walk" && { label }),
    ...scanFor(root),
    ...keptModesFor(root, decisions, desired),
    projectId: project?.id,
    replacesProjectId: project?.replaces,
    exclude,
    guardLinks: !desired.allowOutsideLinks && (!showsEveryName(root) || exclude.length > 0),
    hasMountsBelow: root.hasMountsBelow,
    bestEffort,
  };
}
