import type { PrepareOptions, Progress } from "../request/options.ts";
import type { CheckResult, PrepareResult } from "../request/results.ts";
import type { PrepareRequest } from "../request/schema.ts";

/** Who asked, for the log. */
export interface Caller {
  door: "api" | "csi" | "daemon";
  pid?: number;
  uid?: number;
}

export interface Submission extends Pick<PrepareOptions, "bestEffort" | "project" | "ioPriority"> {
  kind: "prepare" | "check";
  request: PrepareRequest;
  caller: Caller;
  /** The leading part of the path that may hold symlinks. Default: all but the last name. */
  trustedPrefix?: string;
  /** Stay queued behind a rival on the same tree, where the default is a `conflict`. */
  waitForRivals?: boolean;
}

export interface Job {
  readonly id: string;
  /** Settles once the job's descriptors are closed. Rejects only with a refusal found after it was queued. */
  readonly finished: Promise<PrepareResult | CheckResult>;
  /** The result so far. */
  snapshot(): PrepareResult | CheckResult;
  progress(): Progress;
}

export interface Jobs {
  /** Starts a job, or joins the identical one that runs. Throws a `Refusal`. */
  submit(submission: Submission): Promise<Job>;
  /** Cancels all work that was opened at or below `path`, and waits for its descriptors to close. */
  releasePath(path: string): Promise<void>;
}
