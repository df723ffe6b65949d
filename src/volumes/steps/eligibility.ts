// Whether a tree can have a project of its own, and which ID it gets.

import { type ProjectFacts, quotaAddon } from "../../native/quota.ts";
import { projectInMark } from "../../quota/mark.ts";
import type { QuotaSupport } from "../../quota/support.ts";
import { Refusal } from "../../util/errors.ts";
import { quote } from "../../util/escape.ts";
import type { Context } from "../context.ts";
import { withRecordedRoot } from "../store/place.ts";
import type { Entry, Place } from "../store/record.ts";
import type { Application } from "./enroll.ts";
import { interrupted } from "./passes.ts";

/** A directory as it was when someone asked to track it. */
export interface Sight {
  path: string;
  facts: ProjectFacts;
  place: Place;
  support: QuotaSupport;
  readOnly: boolean;
}

export interface Obstacle {
  reason: string;
  /** The root alone does not show it, so it goes on record. */
  lasting?: boolean;
}

export const quotasAreOff = "quota.mode is off in the daemon's config";
export const holdsForeignEntries = "some entries belong to another project, which volready does not change";
export const holdsUntaggableEntries =
  "it holds symlinks, FIFOs, sockets or devices, which could no longer be renamed once it had a project ID";

/** Why the tree must do without a project of ours. Throws where that is not good enough for the request. */
export async function obstacleToProject(
  context: Context,
  sight: Sight,
  application: Application,
  known: Entry | undefined,
  wantsLimit: boolean,
): Promise<Obstacle | undefined> {
  const { mode } = context.config;
  const { counting, enforcing, reason } = sight.support;
  const refusal = (what: string, why = reason): Refusal =>
    new Refusal("unsupported", `cannot ${what} ${quote(sight.path)}: ${why}`);
  if (mode === "require" && !counting && application.source === "api") {
    throw refusal("track", `quota.mode is require, and ${reason}`);
  }
  if (wantsLimit && !enforcing) throw refusal("enforce a limit on");
  if (wantsLimit && sight.readOnly) throw refusal("set a limit on", "the mount is read-only");

  let obstacle = obstacleAtRoot(context, sight, known);
  const unsure = known?.project?.phase !== "tagged" && (wantsLimit || application.source === "discover");
  if (!obstacle && unsure) obstacle = await obstacleInTree(context, sight, application, known);
  if (wantsLimit && obstacle) throw refusal("enforce a limit on", obstacle.reason);
  return obstacle;
}

function obstacleAtRoot({ config }: Context, sight: Sight, known: Entry | undefined): Obstacle | undefined {
  const { projectId, mark } = sight.facts;
  if (config.mode === "off") return { reason: quotasAreOff };
  if (!sight.support.counting) return { reason: sight.support.reason ?? "" };
  if (projectId !== 0 && projectId !== (known?.project?.id ?? projectInMark(mark))) {
    return {
      reason: `it is in project ${projectId}, which someone else assigned and volready does not change`,
    };
  }
  if (sight.readOnly && projectId !== known?.project?.id) {
    return { reason: "the mount is read-only", lasting: projectId === 0 };
  }
  return undefined;
}

/** Reads the whole tree. */
async function obstacleInTree(
  { walks, config }: Context,
  { path, facts }: Sight,
  { caller, trustedPrefix, source }: Application,
  known: Entry | undefined,
): Promise<Obstacle | undefined> {
  const ours = known?.project?.id ?? projectInMark(facts.mark);
  // A check needs some ID to compare with. The range's last is the least likely to be in the tree.
  const project = { id: ours ?? config.lastProjectId };
  const job = await walks.submit({
    kind: "check",
    request: { path },
    project,
    caller,
    trustedPrefix,
    waitForConflicts: true,
  });
  const result = await job.finished;
  if (result.state === "cancelled") throw interrupted();
  if (result.project?.foreign) return { reason: holdsForeignEntries, lasting: true };
  if (result.project?.untaggable && source === "discover")
    return { reason: holdsUntaggableEntries, lasting: true };
  return undefined;
}

/** The lowest ID that nobody lists, and that has no usage and no limits here: runtimes list theirs nowhere. */
export function freeProjectId(
  { config, store }: Context,
  { path, place }: Sight,
  listed: ReadonlySet<number>,
): Promise<number> {
  const { firstProjectId, lastProjectId } = config;
  const recorded = new Set(store.all().flatMap(({ entry }) => [entry.project?.id, entry.project?.replaces]));
  return withRecordedRoot(path, place, async (root) => {
    for (let next = firstProjectId; next <= lastProjectId; ) {
      const batch: number[] = [];
      for (; next <= lastProjectId && batch.length < 16; next++) {
        if (!listed.has(next) && !recorded.has(next)) batch.push(next);
      }
      const counters = await quotaAddon().readCounters(root.handle, batch);
      const free = batch[counters.findIndex((each) => !Object.values(each).some(Boolean))];
      if (free) return free;
    }
    throw new Refusal("busy", `every project ID from ${firstProjectId} to ${lastProjectId} is in use`, {
      remedy: "untrack a volume, or widen quota.firstProjectId and quota.lastProjectId",
    });
  });
}
