import { spawn } from "node:child_process";
import { once } from "node:events";
import { constants } from "node:os";
import { createInterface } from "node:readline";
import { until } from "./run.ts";
import type { Scratch } from "./scratch.ts";
import { compiledTool } from "./tools.ts";

export type FuseOp =
  | "lookup"
  | "getattr"
  | "readdir"
  | "chown"
  | "chmod"
  | "getxattr"
  | "setxattr"
  | "removexattr"
  | "statfs"
  | "open"
  | "read"
  | "fsync";

export interface Fault {
  ops: FuseOp[];
  /**
   * "hang" holds the call until `clear`; even SIGKILL does not end a process while its call is held.
   * "ignore" lets a chown or chmod succeed without effect, as some SMB and object-store mounts do.
   */
  error: keyof typeof constants.errno | "hang" | "ignore";
  /** A glob on the path below the mount, where `*` also matches a slash and "." is the mount itself. Default: all. */
  path?: string;
  /** How many matching calls to let through first. */
  skip?: number;
  /** How many calls to fail. Default: all. */
  times?: number;
}

export interface FuseStats {
  hanging: number;
  injected: number;
  calls: Partial<Record<FuseOp, number>> & { all: number };
  peakInFlight: Partial<Record<FuseOp, number>> & { all: number };
}

export interface FuseOptions {
  /** Default: a new empty directory. */
  backing?: string;
  point?: string;
  /** Added to each lookup, getattr, setattr, xattr call and directory read. */
  delayMicroseconds?: number;
  /** How long the kernel may keep names and attributes. Default: 1. */
  cacheSeconds?: number;
  xattrs?: boolean;
  /** False gives each name an inode number of its own, and listings none. */
  inodes?: boolean;
}

export interface FuseMount {
  path: string;
  /** The same files, with no delay and no faults. */
  backing: string;
  inject(fault: Fault): Promise<unknown>;
  /** Drops every fault, and lets held calls go on. */
  clear(): Promise<unknown>;
  setDelay(microseconds: number): Promise<unknown>;
  stats(): Promise<FuseStats>;
  resetStats(): Promise<unknown>;
  untilHanging(calls?: number): Promise<unknown>;
  /** Stops the server during `work`. As on a dead NFS server, calls then hang, but their process can end. */
  whileFrozen(work: () => Promise<void>): Promise<void>;
}

/** The static program, for use in a guest. Its usage is at the top of tools/faultfs.cc. */
export const fuseProgram = (): string => compiledTool("faultfs");

export async function mountFuse(scratch: Scratch, options: FuseOptions = {}): Promise<FuseMount> {
  const { backing = scratch.dir(), point = scratch.dir(), delayMicroseconds = 0, cacheSeconds = 1 } = options;
  const flags = ["--control", "--delay-us", `${delayMicroseconds}`, "--cache-seconds", `${cacheSeconds}`];
  if (options.xattrs === false) flags.push("--no-xattrs");
  if (options.inodes === false) flags.push("--no-inodes");
  const server = spawn(fuseProgram(), [backing, point, ...flags], { stdio: ["pipe", "pipe", "inherit"] });
  const exited = once(server, "exit");
  const answers = createInterface(server.stdout)[Symbol.asyncIterator]();
  // The server leaves by itself once unmounted; `send` reports that where it matters.
  server.stdin.on("error", () => {});
  scratch.defer(() => {
    server.stdin.end();
    return exited;
  });

  const send = async (line: string): Promise<FuseStats> => {
    server.stdin.write(`${line}\n`);
    const answer = await answers.next();
    if (answer.done) throw new Error(`the FUSE server of ${point} has ended`);
    return JSON.parse(answer.value);
  };
  await send("stats");

  return {
    path: point,
    backing,
    inject: ({ ops, error, path = "*", skip = 0, times = -1 }) =>
      send(
        `fault ${ops.join(",")} ${{ ...constants.errno, hang: -1, ignore: -2 }[error]} ${skip} ${times} ${path}`,
      ),
    clear: () => send("clear"),
    setDelay: (microseconds) => send(`delay ${microseconds}`),
    stats: () => send("stats"),
    resetStats: () => send("reset"),
    untilHanging: (calls = 1) => until("a call hangs", async () => (await send("stats")).hanging >= calls),
    whileFrozen(work) {
      server.kill("SIGSTOP");
      return work().finally(() => server.kill("SIGCONT"));
    },
  };
}
