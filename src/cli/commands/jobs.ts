import type { Command } from "commander";
import { cancelJob, listJobs } from "../../client/jobs.ts";
import { refusalKinds } from "../../util/errors.ts";
import { type CommonFlags, printResult, socketOf, withCommonFlags } from "../common.ts";
import { cancelOutcome, jobTable } from "../text/jobs.ts";

export function register(program: Command): void {
  withCommonFlags(program.command("jobs"))
    .description("list the daemon's unfinished and recent jobs")
    .action(async (flags: CommonFlags) => {
      const jobs = await listJobs(socketOf(flags));
      printResult(flags, { jobs }, jobTable(jobs));
    });

  withCommonFlags(program.command("cancel"))
    .description("stop a job of the daemon, and free its mount")
    .argument("<id>", "as `volready jobs` shows it")
    .action(async (id: string, flags: CommonFlags) => {
      const job = await cancelJob(socketOf(flags), id);
      printResult(flags, job, cancelOutcome(job));
      if (job.state === "running" || job.state === "queued") process.exitCode = refusalKinds.busy.exit;
    });
}
