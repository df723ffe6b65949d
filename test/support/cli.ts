import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import { join } from "node:path";
import { projectRoot } from "./run.ts";

export const cliPath: string = join(projectRoot, "dist/cli.cjs");

export interface CliOptions {
  /** Becomes VOLREADY_STATE_DIR. The default cannot be created, so no test writes to the machine's own. */
  stateDir?: string;
  /** A launcher such as `asOldKernel()` or `["prlimit", "--nofile=128"]`. */
  prefix?: string[];
  env?: NodeJS.ProcessEnv;
  cwd?: string;
  input?: string;
  /** Another copy of dist/cli.cjs. */
  program?: string;
}

export interface CliResult {
  status: number | null;
  signal: NodeJS.Signals | null;
  stdout: string;
  stderr: string;
  /** Standard output, parsed when read. */
  // biome-ignore lint/suspicious/noExplicitAny: tests assert on its shape
  readonly json: any;
}

export interface RunningCli {
  child: ChildProcessWithoutNullStreams;
  /** What it has printed so far. */
  output: { stdout: string; stderr: string };
  finished: Promise<CliResult>;
}

export function startCli(args: (string | number)[], options: CliOptions = {}): RunningCli {
  const [command = "", ...rest] = [
    ...(options.prefix ?? []),
    process.execPath,
    options.program ?? cliPath,
    ...args.map(String),
  ];
  const env = {
    ...process.env,
    VOLREADY_SOCKET: undefined,
    VOLREADY_STATE_DIR: options.stateDir ?? "/dev/null/volready",
    ...options.env,
  };
  const child = spawn(command, rest, { env, cwd: options.cwd });
  // A command may end without reading its input.
  child.stdin.on("error", () => {}).end(options.input);
  const output = { stdout: "", stderr: "" };
  for (const stream of ["stdout", "stderr"] as const) {
    child[stream].setEncoding("utf8").on("data", (text: string) => {
      output[stream] += text;
    });
  }
  const finished = new Promise<CliResult>((resolve, reject) => {
    child.on("error", reject).on("close", (status, signal) => {
      const parse = (): unknown => {
        try {
          return JSON.parse(output.stdout);
        } catch {
          throw new Error(
            `no JSON from ${args.join(" ")} (${status ?? signal}): ${output.stdout}${output.stderr}`,
          );
        }
      };
      resolve(Object.defineProperty({ status, signal, ...output }, "json", { get: parse }) as CliResult);
    });
  });
  return { child, output, finished };
}

export const runCli = (args: (string | number)[], options?: CliOptions): Promise<CliResult> =>
  startCli(args, options).finished;
