// What to do about each part, decided from the root alone.

import { labelsAgree, selinuxState } from "../host/selinux.ts";
import type { WalkOrder } from "../native/engine.ts";
import type { PrepareOptions } from "../schema/options.ts";
import type { SkipReason } from "../schema/results.ts";
import { contextOf } from "../tree/mountinfo.ts";
import type { Root } from "../tree/root.ts";
import { Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { addedModeBits, type DesiredState } from "./desired.ts";
import type { Mark } from "./mark.ts";
import type { MarkPart } from "./mark-format.ts";

export type Decision = "walk" | SkipReason;

/** A part that was not asked for is absent. */
export interface Decisions {
  ownership?: Decision;
  label?: Decision;
}

function ownershipParts({ group, owner }: DesiredState): MarkPart[] {
  const parts: MarkPart[] = ["ownership"];
  if (group !== undefined) parts.push("group");
  if (owner !== undefined) parts.push("owner");
  return parts;
}

function decideOwnership({ facts }: Root, desired: DesiredState, mark: Mark): Decision {
  const bits = addedModeBits[desired.modes][facts.isDirectory ? "directoryBits" : "fileBits"];
  const matches =
    (desired.group ?? facts.gid) === facts.gid &&
    (desired.owner ?? facts.uid) === facts.uid &&
    (facts.mode & bits) === bits;
  return matches && desired.policy !== "always" && !mark.coversAny(ownershipParts(desired))
    ? "root-matches"
    : "walk";
}

function decideLabel(root: Root, label: string, desired: DesiredState, mark: Mark): Decision {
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
  if (fixed || facts.labelError === "EOPNOTSUPP") return "unsupported";
  const matches = labelsAgree(facts.label, label);
  return matches && desired.policy !== "always" && !mark.coversAny(["label"]) ? "root-matches" : "walk";
}

export function decide(root: Root, desired: DesiredState, mark: Mark): Decisions {
  const decisions: Decisions = {};
  if (desired.group !== undefined || desired.owner !== undefined)
    decisions.ownership = decideOwnership(root, desired, mark);
  if (desired.label !== undefined) decisions.label = decideLabel(root, desired.label, desired, mark);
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

/** The native order for the parts that are to be walked. */
export function orderFor(
  task: WalkOrder["task"],
  root: Root,
  decisions: Decisions,
  desired: DesiredState,
  { project, bestEffort }: PrepareOptions,
): WalkOrder {
  const { group, owner, label, exclude } = desired;
  return {
    task,
    ...(decisions.ownership === "walk" && { group, owner, ...addedModeBits[desired.modes] }),
    ...(decisions.label === "walk" && { label }),
    keptModes: { whenPrivate: desired.modes === "keep-private" },
    projectId: project?.id,
    replacesProjectId: project?.replaces,
    exclude,
    guardLinks: !desired.allowOutsideLinks && (!showsEveryName(root) || exclude.length > 0),
    hasMountsBelow: root.hasMountsBelow,
    bestEffort,
  };
}
