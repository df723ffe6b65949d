// How the daemon's parts ask for `prepare` and `check`. The volumes' workers serve these requests.
import type { PrepareOptions } from "../../platform/schema/options.ts";
import type { Opening } from "../../platform/tree/opener.ts";
import type { Job, JobResult, JobSpec } from "./job.ts";

export interface Submission
  extends Opening,
    Pick<JobSpec, "kind" | "request" | "caller" | "pod">,
    Pick<PrepareOptions, "bestEffort" | "project" | "ioPriority"> {
  /** Queue behind another writer of the same tree, where the default is a `conflict`. */
  waitForConflicts?: boolean;
}

export interface Walks {
  /** Starts a job, or joins the one that wants the same for the same inode. Throws a `Refusal`. */
  submit(submission: Submission): Promise<Job>;
  /** The same work, as a step of `job`. */
  runIn(job: Job, submission: Submission): Promise<JobResult>;
}
