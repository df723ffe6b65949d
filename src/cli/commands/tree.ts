// prepare, check and usage.
import { type Command, Option } from "commander";
import { check, type Options, prepare, usage } from "../../operations.ts";
import type { Pacing } from "../../schema/request.ts";
import type { JobState } from "../../schema/results.ts";
import { type CommonFlags, printResult, withCommonFlags } from "../common.ts";
import { supervise } from "../supervise.ts";
import { describeCheck, describePrepare, describeUsage } from "../text/results.ts";

type Flags<Request> = CommonFlags & Pacing & Omit<Request, "path">;

/** A job that the daemon stopped is worth another try. A signal to this process has its own status. */
const statusOfState: Record<JobState, number> = {
  done: 0,
  skipped: 0,
  failed: 1,
  cancelled: 75,
  queued: 75,
  running: 75,
};

/** Anything else reaches the schema as text, and is refused there. */
const wholeNumber = (text: string): number | string => (/^\d+$/.test(text) ? Number(text) : text);

function withRunFlags(command: Command): Command {
  return withCommonFlags(command)
    .option("--threads <n>", "use this many threads, up to 256 (default: automatic)", wholeNumber)
    .option("--max-calls-per-second <n>", "cap the rate of filesystem calls", wholeNumber)
    .addOption(new Option("--io-priority <class>", "yield to other work").choices(["normal", "low", "idle"]));
}

function withDesiredState(command: Command): Command {
  return command
    .argument("<path>", "the volume's root")
    .option("--group <gid|name>", "the pod's fsGroup")
    .option("--owner <uid|name>", "also set the owner")
    .option("--label <context>", "the SELinux file context")
    .option("--shared", "drop the label's categories, as :z does")
    .option("--process-type <type>", "the pod's SELinux type; spc_t skips the label")
    .option("--policy <policy>", "on-root-mismatch (default) or always")
    .option("--modes <modes>", "kubelet (default with a group), kubelet-read-only or keep")
    .option(
      "--exclude <rel>",
      "leave out this path and all below it (repeats)",
      (path, before: string[] = []) => [...before, path],
    )
    .option("--root-only", "only the root itself")
    .option("--allow-outside-links", "also change files that have a hard link outside the tree");
}

function action<Request, Result>(
  operation: (request: Request, options: Options) => Promise<Result>,
  describe: (result: Result) => string,
  exitStatus: (result: Result) => number,
): (path: string, flags: Flags<Request>) => Promise<void> {
  return async (path, flags) => {
    const { json, socket, stateDir, threads, maxCallsPerSecond, ioPriority, ...fields } = flags;
    const options = {
      socket: socket || undefined,
      stateDir: stateDir || undefined,
      threads,
      maxCallsPerSecond,
      ioPriority,
    };
    const result = await supervise((watch) =>
      operation({ path, ...fields } as Request, { ...options, ...watch }),
    );
    if (result === undefined) return;
    printResult({ json }, result, describe(result));
    process.exitCode ??= exitStatus(result);
  };
}

const examples = (...lines: string[]): string =>
  `\nExamples:\n${lines.map((line) => `  volready ${line}`).join("\n")}`;

export function register(program: Command): void {
  withRunFlags(
    withDesiredState(program.command("prepare")).option("--track", "also track its usage (asks the daemon)"),
  )
    .description("bring a tree to the wanted group, owner, modes and label in one pass")
    .addHelpText(
      "after",
      examples(
        "prepare /mnt/data --group 2000",
        "prepare /mnt/data --group 2000 --label system_u:object_r:container_file_t:s0:c1,c2",
        "prepare /mnt/db --group postgres --modes keep --exclude .snapshot --policy always",
      ),
    )
    .action(action(prepare, describePrepare, ({ state }) => statusOfState[state]));

  withRunFlags(withDesiredState(program.command("check")))
    .description("list what differs from the wanted state; writes nothing")
    .addHelpText("after", examples("check /mnt/data --group 2000", "check /mnt/data --group 2000 --json"))
    .action(
      action(check, describeCheck, ({ state, differing }) => statusOfState[state] || (differing > 0 ? 1 : 0)),
    );

  const measure = program
    .command("usage")
    .argument("<path>", "the volume's root")
    .option("--method <method>", "auto (default), quota, statfs or walk")
    .option("--compare", "show quota and walk side by side");
  withRunFlags(measure)
    .description("measure a tree's bytes and inodes")
    .addHelpText("after", examples("usage /mnt/data", "usage /mnt/data --method walk --io-priority idle"))
    .action(action(usage, describeUsage, ({ failed }) => (failed ? 1 : 0)));
}
