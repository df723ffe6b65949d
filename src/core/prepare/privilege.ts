import { hasCapability } from "../../platform/host/capabilities.ts";
import { selinuxState } from "../../platform/host/selinux.ts";
import type { Root } from "../../platform/tree/root.ts";
import { Refusal } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import type { DesiredState } from "./desired.ts";
import type { Decisions } from "./model.ts";

function lacking(root: Root, decisions: Decisions, { group, owner }: DesiredState): string | undefined {
  const uid = process.geteuid?.();
  if (decisions.ownership === "walk" && !hasCapability("CAP_CHOWN")) {
    if (owner !== undefined && owner !== uid) return `give files to user ${owner}`;
    if (group !== undefined && !process.getgroups?.().includes(group)) {
      return `give files to group ${group}, which you are not in`;
    }
  }
  if (root.facts.uid !== uid && !hasCapability("CAP_FOWNER")) {
    return `change ${quote(root.path)}, which belongs to user ${root.facts.uid}`;
  }
  if (decisions.label === "walk" && selinuxState() === "off" && !hasCapability("CAP_SYS_ADMIN")) {
    return "write labels while SELinux is off";
  }
  return undefined;
}

/** Refuses a walk that the kernel is sure to refuse, before it has changed anything. */
export function refuseWithoutPrivilege(root: Root, decisions: Decisions, desired: DesiredState): void {
  const what = lacking(root, decisions, desired);
  if (what) throw new Refusal("forbidden-path", `no privilege to ${what}`, { remedy: "run as root" });
}
