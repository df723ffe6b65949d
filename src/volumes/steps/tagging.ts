// Tagging, in the order that makes a crash harmless: record, mark, walk, unmark, record, limits.
// The caller holds the volume's `work`.

import { quotaAddon } from "../../native/quota.ts";
import { markFor } from "../../quota/mark.ts";
import type { Caller } from "../../schema/jobs.ts";
import type { Context } from "../context.ts";
import { assess } from "../monitor/measure.ts";
import { withRecordedRoot } from "../store/place.ts";
import type { Tracked } from "../store/tracked.ts";
import { holdsUntaggableEntries } from "./eligibility.ts";
import { passUntilSettled, whyUnsettled } from "./passes.ts";
import { untag } from "./release.ts";

/** Returns the root's path without symlinks. */
export function setMark(volume: Tracked, mark: string | undefined): Promise<string> {
  return withRecordedRoot(volume.path, volume.entry.place, async (root) => {
    await quotaAddon().setProjectMark(root.handle, mark);
    return root.facts.realPath.toString();
  });
}

/** Brings the tree in line with its entry. A failure is noted on the volume, for a later try, and not thrown. */
export async function settle(
  context: Context,
  volume: Tracked,
  caller: Caller,
  allowOutsideLinks?: boolean,
): Promise<void> {
  try {
    await assess(context, volume);
    if (volume.state === "tagging" && context.config.mode !== "off") {
      await tag(context, volume, caller, allowOutsideLinks);
      await assess(context, volume);
    }
    volume.recovered();
  } catch (error) {
    noteFailure(context, volume, "track", error);
  }
}

export function noteFailure(
  { log, tallies }: Context,
  volume: Tracked,
  op: "track" | "release",
  error: unknown,
): void {
  volume.failed(error);
  tallies.errors.inc({ op });
  log.warn(
    { path: volume.describe().path, op, cause: volume.problem },
    "volume unfinished; it will be tried again",
  );
}

async function tag(
  context: Context,
  volume: Tracked,
  caller: Caller,
  allowOutsideLinks?: boolean,
): Promise<void> {
  const { store, files } = context;
  const { project, source } = volume.entry;
  if (!project) return;
  const { id, replaces } = project;
  const realPath = await setMark(volume, markFor(id));
  const { first, last } = await passUntilSettled(context, volume, {
    realPath,
    project: { id, replaces },
    caller,
    allowOutsideLinks,
  });
  const trouble = whyUnsettled(last);
  if (trouble) throw new Error(`not every entry could be given project ID ${id}: ${trouble}`);

  // Later passes also count the symlinks that were made meanwhile, and those did inherit the ID.
  const untaggable = first.project?.untaggable ?? 0;
  if (untaggable > 0 && source === "discover") {
    await untag(context, volume, volume.path, caller);
    await store.update(volume, (entry) => ({
      ...entry,
      project: undefined,
      untaggedBecause: holdsUntaggableEntries,
    }));
    files.retire(id, volume.entry.paths[0]);
    return files.sync();
  }
  // The quota would miss foreign entries, so the mark stays.
  const partial = Boolean(last.project?.foreign);
  if (!partial) await setMark(volume, undefined);
  await store.updateProject(volume, {
    phase: partial ? "partial" : "tagged",
    replaces: undefined,
    untaggable,
  });
  // What held for the half-tagged tree is out of date.
  volume.method = undefined;
  volume.figure = undefined;
}
