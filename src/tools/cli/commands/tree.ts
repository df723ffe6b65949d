// prepare, check and usage.
import { type Command, Option } from "commander";
import { check, dryRun, type Options, prepare, usage } from "../../../core/operations.ts";
import { modesSchema, type Pacing, type PrepareRequest } from "../../../platform/schema/request.ts";
import type { JobState } from "../../../platform/schema/results.ts";
import { Refusal } from "../../../platform/util/errors.ts";
import { quote } from "../../../platform/util/escape.ts";
import { type CommonFlags, printResult, withCommonFlags, withValues } from "../common.ts";
import { supervise } from "../supervise.ts";
import { describeCheck, describeDryRun, describePrepare, describeUsage } from "../text/results.ts";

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

const statusOf = ({ state }: { state: JobState }): number => statusOfState[state];

/** `--owner UID:GID` and `--owner :GID`, as chown reads them. No account's name holds a colon. */
function splitOwner(flags: Flags<PrepareRequest>): Flags<PrepareRequest> {
  const typed = String(flags.owner);
  const [owner, group, ...more] = typed.split(":");
  if (group === undefined) return flags;
  if (group === "" || more.length > 0) {
    throw new Refusal("invalid-request", `--owner ${quote(typed)} is neither UID nor UID:GID`);
  }
  if (flags.group !== undefined && flags.group !== group) {
    throw new Refusal("invalid-request", `--owner ${quote(typed)} and --group name two groups`, {
      remedy: "give one",
    });
  }
  return { ...flags, owner: owner || undefined, group };
}

/** Anything else reaches the schema as text, and is refused there. */
const wholeNumber = (text: string): number | string => (/^\d+$/.test(text) ? Number(text) : text);

function withRunFlags(command: Command): Command {
  return withCommonFlags(command)
    .option("--threads <n>", "use this many threads, up to 256 (default: automatic)", wholeNumber)
    .option("--max-calls-per-second <n>", "cap the rate of filesystem calls", wholeNumber)
    .addOption(
      withValues(new Option("--io-priority <class>", "yield to other work"), ["normal", "low", "idle"]),
    );
}

function withDesiredState(command: Command): Command {
  return command
    .argument("<path>", "the volume's root")
    .option("--group <gid|name>", "the pod's fsGroup")
    .option("--owner <uid[:gid]>", "also set the owner; numbers or names, as chown takes them")
    .option("--label <context>", "the SELinux file context")
    .option("--shared", "drop the label's categories, as :z does")
    .option("--process-type <type>", "the pod's SELinux type; spc_t skips the label")
    .addOption(
      withValues(
        new Option("--policy <policy>", "when to go through every entry; by default, if the root differs"),
        ["on-root-mismatch", "always"],
      ),
    )
    .addOption(
      withValues(
        new Option(
          "--modes <modes>",
          "the mode bits to add; with a group, kubelet's by default. keep-private spares private entries, such as a database's",
        ),
        modesSchema.options,
      ),
    )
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
  describe: (result: Result, request: Request) => string,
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
    const request = { path, ...fields } as Request;
    const result = await supervise((watch) => operation(request, { ...options, ...watch }));
    if (result === undefined) return;
    printResult({ json }, result, describe(result, request));
    process.exitCode ??= exitStatus(result);
  };
}

const examples = (...lines: string[]): string =>
  `\nExamples:\n${lines.map((line) => `  volready ${line}`).join("\n")}`;

export function register(program: Command): void {
  withRunFlags(
    withDesiredState(program.command("prepare"))
      .option("--track", "also track its usage (asks the daemon)")
      .addOption(new Option("--dry-run", "say what it would change, and write nothing").conflicts("track")),
  )
    .description("bring a tree to the wanted group, owner, modes and label in one pass")
    .addHelpText(
      "after",
      examples(
        "prepare /mnt/data --group 2000",
        "prepare /mnt/data --owner 1000:2000 --exclude .snapshot --dry-run",
        "prepare /mnt/data --label system_u:object_r:container_file_t:s0:c1,c2",
        "prepare /mnt/db --group postgres --modes keep-private --policy always",
      ),
    )
    .action((path: string, { dryRun: isDry, ...flags }: Flags<PrepareRequest> & { dryRun?: boolean }) => {
      const run = isDry
        ? action(dryRun, describeDryRun, statusOf)
        : action(prepare, describePrepare, statusOf);
      return run(path, splitOwner(flags));
    });

  withRunFlags(withDesiredState(program.command("check")))
    .description("list what differs from the wanted state; writes nothing")
    .addHelpText("after", examples("check /mnt/data --group 2000", "check /mnt/data --group 2000 --json"))
    .action((path: string, flags: Flags<PrepareRequest>) =>
      action(
        check,
        describeCheck,
        (result) => statusOf(result) || (result.differing > 0 ? 1 : 0),
      )(path, splitOwner(flags)),
    );

  const measure = program
    .command("usage")
    .argument("<path>", "the volume's root")
    .addOption(
      withValues(new Option("--method <method>", "how to measure; by default the fastest valid way"), [
        "auto",
        "quota",
        "statfs",
        "walk",
      ]),
    )
    .option("--compare", "show quota and walk side by side");
  withRunFlags(measure)
    .description("measure a tree's bytes and inodes")
    .addHelpText("after", examples("usage /mnt/data", "usage /mnt/data --method walk --io-priority idle"))
    .action(action(usage, describeUsage, ({ failed }) => (failed ? 1 : 0)));
}
