import { closeSync, existsSync, openSync, readFileSync, readSync, writeSync } from "node:fs";
import { engine } from "../native/engine.ts";
import { errnoOf, Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";

const selinuxfs = "/sys/fs/selinux";

export function selinuxState(): "off" | "permissive" | "enforcing" {
  if (!existsSync(`${selinuxfs}/enforce`)) return "off";
  try {
    return readFileSync(`${selinuxfs}/enforce`, "utf8").trim() === "0" ? "permissive" : "enforcing";
  } catch {
    // Only an enforced policy denies that read.
    return "enforcing";
  }
}

export function canonicalLabel(text: string): string {
  const label = engine().canonicalLabel(text);
  if (label !== undefined) return label;
  throw new Refusal("invalid-request", `label ${quote(text)} is malformed`, {
    remedy:
      "write user:role:type:level, with categories from c0 to c1023, such as system_u:object_r:container_file_t:s0:c1,c2",
  });
}

export function sharedLabel(canonical: string): string {
  return `${canonical.split(":").slice(0, 3).join(":")}:s0`;
}

/**
 * The label as the loaded policy spells it, with aliases resolved, since that is how files will read back.
 * A permissive kernel would let root store an unknown label, so the policy is asked before any write.
 */
export function labelInPolicy(canonical: string): string {
  if (selinuxState() === "off") return canonical;
  let fd: number | undefined;
  try {
    fd = openSync(`${selinuxfs}/context`, "r+");
    writeSync(fd, `${canonical}\0`);
    const answer = Buffer.alloc(4096);
    return (
      engine().canonicalLabel(answer.subarray(0, readSync(fd, answer, 0, answer.length, 0))) ?? canonical
    );
  } catch (error) {
    // A caller that may not ask is left to the kernel's answer to the first write.
    if (errnoOf(error) !== "EINVAL") return canonical;
    throw new Refusal(
      "invalid-request",
      `the loaded SELinux policy does not know label ${quote(canonical)}`,
      { remedy: "check its user, role, type and level" },
    );
  } finally {
    if (fd !== undefined) closeSync(fd);
  }
}
