import { readFileSync } from "node:fs";
import { Refusal } from "../errors.ts";
import { quote } from "../escape.ts";
import type { Root } from "../tree/root.ts";
import { selinuxState } from "./label.ts";
import type { Plan } from "./plan.ts";
import type { Wishes } from "./wishes.ts";

const capabilityBits = { CAP_CHOWN: 0n, CAP_FOWNER: 3n, CAP_SYS_ADMIN: 21n } as const;

function has(capability: keyof typeof capabilityBits): boolean {
  const effective = /^CapEff:\s*([0-9a-f]+)$/m.exec(readFileSync("/proc/self/status", "latin1"))?.[1] ?? "0";
  return ((BigInt(`0x${effective}`) >> capabilityBits[capability]) & 1n) === 1n;
}

function lacking(root: Root, plan: Plan, { group, owner }: Wishes): string | undefined {
  const uid = process.geteuid?.();
  if (plan.ownership === "walk" && !has("CAP_CHOWN")) {
    if (owner !== undefined && owner !== uid) return `give files to user ${owner}`;
    if (group !== undefined && !process.getgroups?.().includes(group)) {
      return `give files to group ${group}, which you are not in`;
    }
  }
  if (root.facts.uid !== uid && !has("CAP_FOWNER")) {
    return `change ${quote(root.path)}, which belongs to user ${root.facts.uid}`;
  }
  if (plan.label === "walk" && selinuxState() === "off" && !has("CAP_SYS_ADMIN")) {
    return "write labels while SELinux is off";
  }
  return undefined;
}

/** Refuses a walk that the kernel is sure to refuse, before it has changed anything. */
export function refuseWithoutPrivilege(root: Root, plan: Plan, wishes: Wishes): void {
  const what = lacking(root, plan, wishes);
  if (what) throw new Refusal("forbidden-path", `no privilege to ${what}; run as root`);
}
