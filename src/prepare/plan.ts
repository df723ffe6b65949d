// What to do about each part, decided from the root alone.
import { Refusal } from "../errors.ts";
import { quote } from "../escape.ts";
import type { WalkOrder } from "../native/engine.ts";
import type { PrepareOptions } from "../request/options.ts";
import type { SkipReason } from "../request/results.ts";
import { contextOf } from "../tree/mountinfo.ts";
import type { Root } from "../tree/root.ts";
import { labelsAgree, selinuxState } from "./label.ts";
import type { Mark } from "./mark.ts";
import type { MarkPart } from "./mark-format.ts";
import { addedModeBits, type Wishes } from "./wishes.ts";

export type Decision = "walk" | SkipReason;

/** A part that was not asked for is absent. */
export interface Plan {
  ownership?: Decision;
  label?: Decision;
}

function ownershipParts({ group, owner }: Wishes): MarkPart[] {
  const parts: MarkPart[] = ["ownership"];
  if (group !== undefined) parts.push("group");
  if (owner !== undefined) parts.push("owner");
  return parts;
}

function decideOwnership({ facts }: Root, wishes: Wishes, mark: Mark): Decision {
  const bits = addedModeBits[wishes.modes][facts.isDirectory ? "directoryBits" : "fileBits"];
  const matches =
    (wishes.group ?? facts.gid) === facts.gid &&
    (wishes.owner ?? facts.uid) === facts.uid &&
    (facts.mode & bits) === bits;
  return matches && wishes.policy !== "always" && !mark.coversAny(ownershipParts(wishes))
    ? "root-matches"
    : "walk";
}

function decideLabel(root: Root, label: string, wishes: Wishes, mark: Mark): Decision {
  if (wishes.superPrivileged) return "super-privileged";
  const { mount, facts } = root;
  const forced = contextOf(mount);
  if (forced !== undefined) {
    if (labelsAgree(forced, label)) return "context-mount";
    throw new Refusal(
      "unsupported",
      `${quote(root.path)} is mounted with context=${quote(forced)}, so its files cannot get ${quote(label)}; ` +
        "ask for that label, or mount it again",
    );
  }
  // Under SELinux every file shows a label, even one that cannot be set.
  const fixed = mount.device !== "" && !mount.superOptions.includes("seclabel") && selinuxState() !== "off";
  if (fixed || facts.labelError === "EOPNOTSUPP") return "unsupported";
  const matches = labelsAgree(facts.label, label);
  return matches && wishes.policy !== "always" && !mark.coversAny(["label"]) ? "root-matches" : "walk";
}

export function planFor(root: Root, wishes: Wishes, mark: Mark): Plan {
  const plan: Plan = {};
  if (wishes.group !== undefined || wishes.owner !== undefined)
    plan.ownership = decideOwnership(root, wishes, mark);
  if (wishes.label !== undefined) plan.label = decideLabel(root, wishes.label, wishes, mark);
  return plan;
}

export function walkedParts(plan: Plan, wishes: Wishes): MarkPart[] {
  return [
    ...(plan.ownership === "walk" ? ownershipParts(wishes) : []),
    ...(plan.label === "walk" ? (["label"] as const) : []),
  ];
}

// A network or FUSE mount looks whole even where it shows one directory of its server.
const selfContained = new Set(["xfs", "ext2", "ext3", "ext4", "btrfs", "f2fs", "zfs", "tmpfs", "overlay"]);
const showsEveryName = (root: Root): boolean =>
  root.isWholeFilesystem && selfContained.has(root.mount.fsType);

/** The native order for the parts that the plan walks. */
export function orderFor(
  task: WalkOrder["task"],
  root: Root,
  plan: Plan,
  wishes: Wishes,
  { project, bestEffort }: PrepareOptions,
): WalkOrder {
  const { group, owner, label, exclude } = wishes;
  return {
    task,
    ...(plan.ownership === "walk" && { group, owner, ...addedModeBits[wishes.modes] }),
    ...(plan.label === "walk" && { label }),
    projectId: project?.id,
    replacesProjectId: project?.replaces,
    exclude,
    guardLinks: !wishes.allowOutsideLinks && (!showsEveryName(root) || exclude.length > 0),
    hasMountsBelow: root.hasMountsBelow,
    bestEffort,
  };
}
