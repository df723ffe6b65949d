// Gives a tree its project ID, and takes it off again. The walks are ordinary jobs, so they are listed, paced and
// cancelled like any other. Each order of steps is the one in which a crash does no harm.

import { quotaAddon } from "../../../platform/native/quota.ts";
import type { Caller } from "../../../platform/schema/jobs.ts";
import type { DesiredProject } from "../../../platform/schema/options.ts";
import type { PrepareResult } from "../../../platform/schema/results.ts";
import { runWalk } from "../../../platform/tree/walk.ts";
import { Refusal } from "../../../platform/util/errors.ts";
import type { Submission } from "../../jobs/walks.ts";
import { markFor, ownerMarkFor } from "../../quota/mark.ts";
import type { Tracking } from "../context.ts";
import { withRootAt } from "../store/locate.ts";
import type { Place, Project } from "../store/record.ts";

const mostPasses = 5;
const countingPollMilliseconds = 5;

/** A directory, and a path at which it should be. */
interface Site {
  path: string;
  place: Place;
}

export interface WalkSettings {
  caller: Caller;
  signal: AbortSignal;
  allowOutsideLinks?: boolean;
}

export const interrupted = (): Refusal =>
  new Refusal("unavailable", "the walk was stopped before it finished", {
    remedy: "the daemon will take it up again",
  });

function whyIncomplete({ state, cause, failures, changed }: PrepareResult): string | undefined {
  const [failure] = failures;
  if (state === "failed") return cause ?? `${failure?.op} of ${failure?.path} failed with ${failure?.code}`;
  return changed > 0 ? `entries still needed a change after ${mostPasses} passes` : undefined;
}

/** Counts the entries that could not be given `id`. Writes nothing. */
export async function countUntaggable(
  tracking: Tracking,
  { path, trustedPrefix }: { path: string; trustedPrefix?: string },
  id: number,
  { caller, signal }: WalkSettings,
): Promise<PrepareResult["project"]> {
  const check = { kind: "check", request: { path }, project: { id }, caller, trustedPrefix } as const;
  return (await runJob(tracking, check, signal)).project;
}

/** Stops counting soon after `most` entries, so it takes no longer on a huge tree. */
export function holdsAtMost({ opener }: Tracking, { path, place }: Site, most: number): Promise<boolean> {
  return withRootAt(opener, path, place, async (root) => {
    let poll: NodeJS.Timeout | undefined;
    let hasMore = false;
    const { inodes } = await runWalk(root, { task: "usage" }, {}, undefined, (walk) => {
      poll = setInterval(() => {
        hasMore = walk.counters().scanned > most;
        if (hasMore) walk.stop();
      }, countingPollMilliseconds);
    }).finally(() => clearInterval(poll));
    return !hasMore && inodes <= most;
  });
}

/** Returns the root's path without symlinks. */
export function setMark(
  { opener }: Tracking,
  { path, place }: Site,
  mark: string | undefined,
): Promise<string> {
  return withRootAt(opener, path, place, async (root, { realPath }) => {
    await quotaAddon().setProjectMark(root.handle, mark);
    return realPath;
  });
}

/**
 * Says on the root that its project is ours, or with no project that the tree could not be tagged. A disk that is too
 * full for the mark does without.
 */
export function setOwnerMark({ opener }: Tracking, { path, place }: Site): Promise<void> {
  return withRootAt(opener, path, place, (root, facts) =>
    quotaAddon().setOwnerMark(root.handle, ownerMarkFor(facts)),
  ).catch(() => {});
}

/** Marks the root, then tags the tree. The caller removes the mark if it accepts the outcome. */
export async function tag(
  tracking: Tracking,
  site: Site,
  { id, replaces }: Project,
  settings: WalkSettings,
): Promise<{ untaggable: number; foreign: number; trouble?: string }> {
  const realPath = await setMark(tracking, site, markFor(id));
  const { first, last } = await walkUntilUnchanged(tracking, realPath, { id, replaces }, settings);
  // Later passes also count the symlinks that were made meanwhile, and those did inherit the ID.
  return {
    untaggable: first.project?.untaggable ?? 0,
    foreign: last.project?.foreign ?? 0,
    trouble: whyIncomplete(last),
  };
}

/** Clears the limits, then the root, then the tree. Returns warnings. */
export async function untag(
  tracking: Tracking,
  { path, place }: Site,
  project: Pick<Project, "id" | "replaces">,
  settings: WalkSettings,
): Promise<string[]> {
  const { opener } = tracking;
  const addon = quotaAddon();
  const ids = project.replaces ? [project.id, project.replaces] : [project.id];
  const realPath = await withRootAt(opener, path, place, async (root, facts) => {
    if (root.facts.readOnly) return undefined;
    if (facts.quota.counting) await addon.setLimits(root.handle, project.id, 0, 0);
    // The root goes first, so that nobody reads the quota of a tree that is half untagged.
    if (ids.includes(facts.projectId)) await addon.clearRootProject(root.handle);
    if (facts.ownerMark) await addon.setOwnerMark(root.handle, undefined);
    // Removing the mark at the end, and syncing that, commits the journal and all the walk's changes in it.
    // A full disk has no room for a mark, and is the very place where untracking must work.
    await addon.setProjectMark(root.handle, markFor(project.id)).catch(() => {});
    return facts.realPath;
  });
  if (!realPath) return ["the mount is read-only, so the tree keeps its project ID and its limits"];

  const warnings: string[] = [];
  // The mark goes on naming an ID that some entries keep, so that a later tagging knows it as ours.
  let mark: string | undefined;
  for (const replaces of ids) {
    const lenient = { ...settings, allowOutsideLinks: true };
    const trouble = whyIncomplete(
      (await walkUntilUnchanged(tracking, realPath, { id: 0, replaces }, lenient)).last,
    );
    if (trouble) {
      mark = markFor(replaces);
      warnings.push(`some entries keep project ID ${replaces}, which is not reused meanwhile: ${trouble}`);
    }
  }
  await withRootAt(opener, path, place, (root) => addon.setProjectMark(root.handle, mark));
  return warnings;
}

/** A file made during one pass, in a directory that the pass has not yet tagged, inherits nothing. */
async function walkUntilUnchanged(
  tracking: Tracking,
  realPath: string,
  project: DesiredProject,
  { caller, signal, allowOutsideLinks }: WalkSettings,
): Promise<{ first: PrepareResult; last: PrepareResult }> {
  const request = { path: realPath, allowOutsideLinks };
  // No symlink that appears in the path later is followed.
  const pass = (): Promise<PrepareResult> =>
    runJob(tracking, { kind: "prepare", request, trustedPrefix: "/", project, caller }, signal);
  const first = await pass();
  let last = first;
  for (let count = 1; count < mostPasses && last.state !== "failed" && last.changed > 0; count++) {
    last = await pass();
  }
  return { first, last };
}

async function runJob(
  { walks }: Tracking,
  submission: Submission,
  signal: AbortSignal,
): Promise<PrepareResult> {
  if (signal.aborted) throw interrupted();
  const job = await walks.submit({ ...submission, waitForConflicts: true });
  const cancel = (): void => job.cancel(interrupted());
  signal.addEventListener("abort", cancel);
  if (signal.aborted) cancel();
  const result = await job.finished.finally(() => signal.removeEventListener("abort", cancel));
  if (result.state === "cancelled") throw interrupted();
  return result;
}
