// What the engine's suites share: trees on real filesystems, and ways to call volready on them.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { join } from "node:path";
import { createInterface } from "node:readline";
import type { Pacing, PrepareRequest } from "../../src/platform/schema/request.ts";
import type { PrepareResult } from "../../src/platform/schema/results.ts";
import { type CliOptions, type CliResult, runCli } from "./cli.ts";
import { type DiskType, mountDisk } from "./mounts.ts";
import { projectRoot, shell } from "./run.ts";
import type { Scratch } from "./scratch.ts";
import { asOldKernel, withoutSyscalls } from "./tools.ts";

export const labelA = "system_u:object_r:container_file_t:s0:c1,c2";
export const labelB = "system_u:object_r:container_file_t:s0:c5,c9";
export const disks = ["xfs", "ext4"] as const;

/** Command prefixes for each set of system calls that the engine must work with. */
export const routes = {
  "this kernel": (): string[] => [],
  "no fchmodat2": asOldKernel,
  "no fchmodat2, openat2 or unshare": (): string[] =>
    withoutSyscalls("fchmodat2", "setxattrat", "getxattrat", "openat2", "unshare"),
};

/** Returns a maker of trees, each built by a bash script, on one disk that is mounted at first use. */
export function treesOn(scratch: () => Scratch, type?: DiskType): (script?: string) => string {
  let parent: string | undefined;
  return (script) => {
    parent ??= type ? mountDisk(scratch(), type, { megabytes: 8192 }) : scratch().path;
    const tree = scratch().dir(parent);
    if (script) shell(tree, script);
    return tree;
  };
}

export const stateDirOf = (scratch: Scratch): string => join(scratch.path, "state");

type Command = (path: string, ...flags: (string | number)[]) => Promise<CliResult>;

/** The three commands with --json, and a state directory in the scratch. */
export function commands(
  scratch: () => Scratch,
  options: () => CliOptions = () => ({}),
): Record<"prepare" | "check" | "usage", Command> {
  const command =
    (name: string): Command =>
    (path, ...flags) =>
      runCli([name, path, "--json", ...flags], { stateDir: stateDirOf(scratch()), ...options() });
  return { prepare: command("prepare"), check: command("check"), usage: command("usage") };
}

const serveRequests = `
  const { prepare } = require(process.argv[1]);
  require("node:readline").createInterface(process.stdin).on("line", async (line) => {
    const answer = await prepare(...JSON.parse(line)).catch((error) => ({ thrown: String(error) }));
    console.log(JSON.stringify(answer));
  });`;

export type Prepare = (request: PrepareRequest, pacing?: Pacing) => Promise<PrepareResult>;

/** The built library in a process under `prefix`, for many walks at the cost of one start. */
export function libraryUnder(scratch: Scratch, prefix: string[]): Prepare {
  const [command = "", ...args] = [
    ...prefix,
    process.execPath,
    "-e",
    serveRequests,
    join(projectRoot, "dist/index.cjs"),
  ];
  const child = spawn(command, args, { stdio: ["pipe", "pipe", "inherit"] });
  const exited = once(child, "exit");
  const answers = createInterface(child.stdout)[Symbol.asyncIterator]();
  scratch.defer(() => {
    child.stdin.end();
    return exited;
  });
  return async (request, pacing) => {
    child.stdin.write(`${JSON.stringify([request, { ...pacing, stateDir: stateDirOf(scratch) }])}\n`);
    const line = await answers.next();
    if (line.done) throw new Error(`the library's process ended: ${await exited}`);
    const answer = JSON.parse(line.value);
    if (answer.thrown) throw new Error(answer.thrown);
    return answer;
  };
}

/** A command prefix that runs as another user, with no capabilities. */
export const asUser = (uid: number, ...groups: number[]): string[] => [
  "setpriv",
  `--reuid=${uid}`,
  `--regid=${uid}`,
  groups.length > 0 ? `--groups=${groups}` : "--clear-groups",
];
