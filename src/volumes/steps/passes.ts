// The walks that write project IDs. They are ordinary jobs, so they are listed, paced and cancelled like any other.

import type { Caller } from "../../schema/jobs.ts";
import type { DesiredProject } from "../../schema/options.ts";
import type { PrepareResult } from "../../schema/results.ts";
import { Refusal } from "../../util/errors.ts";
import type { Context } from "../context.ts";
import type { Tracked } from "../store/tracked.ts";

const mostPasses = 5;

export const daemonCaller: Caller = { door: "daemon" };

export function interrupted(): Refusal {
  return new Refusal("unavailable", "the walk was stopped before it finished", {
    remedy: "the daemon will take it up again",
  });
}

export interface Passes {
  /** The tree's path without symlinks: none that appears later is followed. */
  realPath: string;
  project: DesiredProject;
  caller: Caller;
  allowOutsideLinks?: boolean;
}

/**
 * Walks until a pass finds nothing to change, since a file made during one pass, in a directory that it had
 * not yet tagged, inherits nothing. Returns the first pass and the last.
 */
export async function passUntilSettled(
  { walks, stopping }: Context,
  volume: Tracked,
  { realPath, project, caller, allowOutsideLinks }: Passes,
): Promise<{ first: PrepareResult; last: PrepareResult }> {
  const writing = { path: volume.path, jobPath: realPath, abandoned: false };
  const pass = async (): Promise<PrepareResult> => {
    if (writing.abandoned || stopping.aborted) throw interrupted();
    const job = await walks.submit({
      kind: "prepare",
      request: { path: realPath, allowOutsideLinks },
      trustedPrefix: "/",
      project,
      caller,
      waitForConflicts: true,
    });
    if (writing.abandoned) job.cancel(interrupted());
    const result = await job.finished;
    if (result.state === "cancelled") throw interrupted();
    return result;
  };

  volume.writing = writing;
  try {
    const first = await pass();
    let last = first;
    for (let count = 1; count < mostPasses && last.state !== "failed" && last.changed > 0; count++) {
      last = await pass();
    }
    return { first, last };
  } finally {
    volume.writing = undefined;
  }
}

export async function abandonPasses({ jobs }: Context, volume: Tracked): Promise<void> {
  if (!volume.writing) return;
  volume.writing.abandoned = true;
  await jobs.releasePath(volume.writing.jobPath);
}

export function whyUnsettled({ state, cause, failures, changed }: PrepareResult): string | undefined {
  const [failure] = failures;
  if (state === "failed") return cause ?? `${failure?.op} of ${failure?.path} failed with ${failure?.code}`;
  return changed > 0 ? `entries still needed a change after ${mostPasses} passes` : undefined;
}
