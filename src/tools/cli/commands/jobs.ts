import { setTimeout as sleep } from "node:timers/promises";
import type { Command } from "commander";
import { cancelJob, listJobs } from "../../../platform/client/jobs.ts";
import type { JobRecord } from "../../../platform/schema/jobs.ts";
import { Refusal, refusalKinds } from "../../../platform/util/errors.ts";
import { quote } from "../../../platform/util/escape.ts";
import { type CommonFlags, printResult, socketOf, withCommonFlags } from "../common.ts";
import { cancelOutcome, describeJob, jobLine, jobTable } from "../text/jobs.ts";

const watchMs = 1000;
const idHelp = "a job's ID, or any start of it that is unique";

const examples = `
Examples:
  volready jobs --watch
  volready jobs 3f9a`;

const isUnfinished = ({ state }: JobRecord): boolean => state === "running" || state === "queued";

async function findJob(flags: CommonFlags, prefix: string): Promise<JobRecord> {
  const remedy = "`volready jobs` lists them";
  if (prefix === "") throw new Refusal("invalid-request", "the job's ID must not be empty", { remedy });
  const matches = (await listJobs(socketOf(flags))).filter(({ id }) => id.startsWith(prefix));
  const [job, second] = matches;
  if (!job) throw new Refusal("not-found", `there is no job ${quote(prefix)}`, { remedy });
  if (!second) return job;
  throw new Refusal("invalid-request", `${matches.length} jobs start with ${quote(prefix)}`, {
    remedy: `give more of the ID, as in ${job.id} or ${second.id}`,
  });
}

/** Unfinished jobs first, then the newest, and as many as fit. Lines are cut, since one that wraps would scroll. */
function redraw(jobs: JobRecord[], id?: string): boolean {
  const order = jobs.toReversed().sort((a, b) => Number(isUnfinished(b)) - Number(isUnfinished(a)));
  const { rows, columns } = process.stdout;
  const text = id && jobs[0] ? describeJob(jobs[0]) : jobTable(order, true);
  const lines = text
    .split("\n")
    .slice(0, (rows || 24) - 1)
    .map((line) => line.slice(0, columns || 80));
  process.stdout.write(`\x1b[H\x1b[J${lines.join("\n")}\n`);
  return true;
}

/** For a pipe: a line for each job that has changed its step, or done another tenth. */
function changePrinter(flags: CommonFlags): (jobs: JobRecord[]) => boolean {
  const stageOf = ({ id, state, step, shareDone = 0 }: JobRecord): string =>
    `${id} ${state} ${step} ${Math.floor(shareDone * 10)}`;
  let seen = new Set<string>();
  return (jobs) => {
    const changed = jobs.filter((job) => !seen.has(stageOf(job)));
    seen = new Set(jobs.map(stageOf));
    return changed.every((job) => printResult(flags, job, jobLine(job)));
  };
}

/** Goes on until the reader has gone, or the one job has ended. */
async function watch(flags: CommonFlags, id?: string): Promise<void> {
  const show: typeof redraw = process.stdout.isTTY && !flags.json ? redraw : changePrinter(flags);
  for (;;) {
    const jobs = id ? [await findJob(flags, id)] : await listJobs(socketOf(flags));
    if (!show(jobs, id) || (id && !jobs.some(isUnfinished))) return;
    await sleep(watchMs);
  }
}

export function register(program: Command): void {
  withCommonFlags(program.command("jobs"))
    .description("list the daemon's unfinished and recent jobs, or show one")
    .argument("[id]", idHelp)
    .option("--watch", "keep the list up to date; into a pipe, print a line for each change")
    .addHelpText("after", examples)
    .action(async (id: string | undefined, flags: CommonFlags & { watch?: boolean }) => {
      const job = id === undefined ? undefined : await findJob(flags, id);
      if (flags.watch) return watch(flags, job?.id);
      if (job) return void printResult(flags, job, describeJob(job));
      const jobs = await listJobs(socketOf(flags));
      printResult(flags, { jobs }, jobTable(jobs, process.stdout.isTTY));
    });

  withCommonFlags(program.command("cancel"))
    .description("stop a job of the daemon, and free its mount")
    .argument("<id>", idHelp)
    .action(async (id: string, flags: CommonFlags) => {
      const job = await cancelJob(socketOf(flags), (await findJob(flags, id)).id);
      printResult(flags, job, cancelOutcome(job));
      if (isUnfinished(job)) process.exitCode = refusalKinds.busy.exit;
    });
}
