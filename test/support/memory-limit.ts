import { existsSync, mkdtempSync, readFileSync, rmdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import type { Scratch } from "./scratch.ts";

/**
 * Makes a cgroup with a hard limit on memory, as a pod has, and returns the words that run a command in it.
 * Version 2 allows no limit below a cgroup that has processes, so there it is made at the top.
 */
export function underMemoryLimit(scratch: Scratch, mebibytes: number): string[] {
  const ownInVersion1 = /^\d+:memory:(.*)$/m.exec(readFileSync("/proc/self/cgroup", "utf8"))?.[1];
  const top = ownInVersion1 ? "/sys/fs/cgroup/memory" : "/sys/fs/cgroup";
  // A container sees its own cgroup at the top.
  const parent = ownInVersion1 && existsSync(join(top, ownInVersion1)) ? join(top, ownInVersion1) : top;
  const cgroup = mkdtempSync(join(parent, "volready-"));
  scratch.defer(() => rmdirSync(cgroup));
  writeFileSync(join(cgroup, ownInVersion1 ? "memory.limit_in_bytes" : "memory.max"), `${mebibytes}M`);
  return ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', cgroup];
}
