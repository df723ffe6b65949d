import { createHash } from "node:crypto";
import { existsSync, mkdirSync, readdirSync, readFileSync, renameSync } from "node:fs";
import { join } from "node:path";
import { projectRoot, run } from "./run.ts";

const sources = join(projectRoot, "test/support/tools");
const cache = join(projectRoot, "node_modules/.cache/volready-tests");

/** Compiles tools/NAME.cc, unless that was done already. The program is static, so a guest can run it. */
export function compiledTool(name: string): string {
  const hash = createHash("sha256");
  for (const file of readdirSync(sources).sort()) {
    if (file.startsWith(name)) hash.update(readFileSync(join(sources, file)));
  }
  const program = join(cache, `${name}-${hash.digest("hex").slice(0, 12)}`);
  if (!existsSync(program)) {
    mkdirSync(cache, { recursive: true });
    const partial = `${program}.${process.pid}`;
    run(
      "g++",
      "-std=gnu++20",
      "-O2",
      "-Wall",
      "-static",
      "-pthread",
      "-s",
      "-o",
      partial,
      join(sources, `${name}.cc`),
    );
    renameSync(partial, program);
  }
  return program;
}

const newerThanFloor = [
  "fchmodat2",
  "setxattrat",
  "getxattrat",
  "quotactl_fd",
  "mount_setattr",
  "close_range",
  "listmount",
  "statmount",
] as const;

export type Syscall = (typeof newerThanFloor)[number] | "openat2" | "unshare";

/** A command prefix under which these system calls answer ENOSYS. */
export const withoutSyscalls = (...names: Syscall[]): string[] => [
  compiledTool("without-syscalls"),
  names.join(","),
];

/** A command prefix that hides the calls which Linux 5.8 lacks. */
export const asOldKernel = (): string[] => withoutSyscalls(...newerThanFloor);
