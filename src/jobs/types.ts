import type { PrepareOptions, Progress } from "../request/options.ts";
import type { CheckResult, PrepareResult } from "../request/results.ts";
import type { PrepareRequest } from "../request/schema.ts";
import type { Root } from "../tree/root.ts";

/** Who asked, for the log. */
export interface Caller {
  door: "api" | "csi" | "daemon";
  pid?: number;
  uid?: number;
}

export interface Opening {
  /** The leading part of the path that may hold symlinks. Default: all but the last name. */
  trustedPrefix?: string;
  /** "DEV:INO" that the caller sees at the path. Any other inode is refused. */
  inode?: string;
  /** Wait much longer for a slow filesystem to open the root. */
  patient?: boolean;
}

export interface Submission extends Opening, Pick<PrepareOptions, "bestEffort" | "project" | "ioPriority"> {
  kind: "prepare" | "check";
  request: PrepareRequest;
  caller: Caller;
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
  /**
   * Lends an open root to work that is no job. A mount that does not answer is refused as `busy`, and
   * `stopper` is aborted by `releasePath` and when the daemon stops.
   */
  withRoot<T>(
    path: string,
    opening: Opening,
    work: (root: Root, stopper: AbortController) => Promise<T>,
  ): Promise<T>;
  /** The same guards for one call that opens `path`, and closes it again, by itself. */
  glance<T extends object>(path: string, look: () => Promise<T>): Promise<T>;
  /** Cancels all work that was opened at or below `path`, and waits for its descriptors to close. */
  releasePath(path: string): Promise<void>;
}
