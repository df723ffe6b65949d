// Chooses how each volume is measured, and reads the kernel's counters. Nothing here walks. No descriptor stays
// open between readings, so that the filesystem can be unmounted.
import { type Counters, type ProjectFacts, quotaAddon } from "../../../platform/native/quota.ts";
import type { Root } from "../../../platform/tree/root.ts";
import { waitAtMost } from "../../../platform/util/async.ts";
import { groupBy } from "../../../platform/util/collections.ts";
import { isRefusal } from "../../../platform/util/errors.ts";
import { judgeProject } from "../../quota/support.ts";
import { limitsOf } from "../../usage/quota.ts";
import { readStatfsUsage, usedOf } from "../../usage/usage.ts";
import type { Tracking } from "../context.ts";
import { holdsForeignEntries, quotasAreOff } from "../steps/eligibility.ts";
import { withDirectoryOf } from "../store/locate.ts";
import type { TrackedVolume } from "../store/volume.ts";

const patienceMilliseconds = 2000;

export async function chooseMethod(
  tracking: Tracking,
  volume: TrackedVolume,
  root: Root,
  facts: ProjectFacts,
): Promise<void> {
  const verdict = await judgeQuota(tracking, volume, root, facts);
  const counters = "counters" in verdict ? verdict.counters : undefined;
  // A quota and a walk count shared extents once for each file. But a limit is held against the quota's figure.
  const isLimited = facts.quota.enforcing && (counters?.limitBytes || counters?.limitInodes);
  // A walk would stop at each subvolume of btrfs. Its own figure is the one of `df`, which counts no inodes.
  const isWholeBtrfs = root.isWholeFilesystem && root.mount.fsType === "btrfs";
  if (isWholeBtrfs || (!isLimited && "usage" in readStatfsUsage(root))) volume.measureBy({ by: "statfs" });
  else if ("unavailable" in verdict) volume.measureBy({ by: "walk", reason: verdict.unavailable });
  else volume.measureBy({ by: "quota", projectId: facts.projectId });
  noteFigure(tracking, volume, facts, counters);
}

/** A filesystem that does not answer in time keeps its old figures, and their age shows it. */
export async function refreshAll(tracking: Tracking, volumes: TrackedVolume[]): Promise<void> {
  const byDevice = groupBy(volumes.filter(hasCounters), ({ seen }) => seen?.facts.device);
  const readings = Array.from(byDevice, ([device, group]) => {
    const reading =
      tracking.readings.get(device) ??
      readFigures(tracking, group).finally(() => tracking.readings.delete(device));
    tracking.readings.set(device, reading);
    return reading;
  });
  await waitAtMost(patienceMilliseconds, Promise.all(readings));
}

export async function refresh(tracking: Tracking, volume: TrackedVolume): Promise<void> {
  if (hasCounters(volume)) await waitAtMost(patienceMilliseconds, readFigures(tracking, [volume]));
}

export const refreshLimited = (tracking: Tracking): Promise<void> =>
  refreshAll(
    tracking,
    tracking.store.all().filter(({ figure }) => figure?.limitBytes || figure?.limitInodes),
  );

/** Measures the volumes whose writers the kernel has refused since the last call. */
export async function heedLimitWarnings(tracking: Tracking): Promise<void> {
  const { store, limits } = tracking;
  for (const { device, projectId, resource } of limits.drain()) {
    const volume = store
      .all()
      .find(({ seen }) => seen?.facts.device === device && seen.facts.projectId === projectId);
    if (!volume) continue;
    await refresh(tracking, volume);
    limits.review(volume, resource);
  }
}

async function judgeQuota(
  tracking: Tracking,
  volume: TrackedVolume,
  root: Root,
  facts: ProjectFacts,
): ReturnType<typeof judgeProject> {
  const { project, untaggedBecause } = volume.entry;
  if (!tracking.quotasOn) return { unavailable: quotasAreOff };
  if (untaggedBecause) return { unavailable: untaggedBecause };
  if (project?.phase === "partial") return { unavailable: holdsForeignEntries };
  if (project && project.phase !== "tagged") return { unavailable: "its tagging is not finished" };
  if (project && facts.projectId !== project.id) {
    return { unavailable: `someone else moved its root to project ${facts.projectId}` };
  }
  return judgeProject(root, facts, volume.ownProjectId);
}

/** For volumes of one filesystem. */
async function readFigures(tracking: Tracking, volumes: TrackedVolume[]): Promise<void> {
  const methods = volumes.map((volume) => volume.method);
  const ids = methods.map((method) => (method?.by === "quota" ? method.projectId : 0));
  // Any of the volumes leads to the filesystem, but some may have just gone.
  for (const first of volumes) {
    try {
      return await withDirectoryOf(tracking.opener, first, async ({ handle, facts }) => {
        const counters =
          facts.quota.counting && ids.some(Boolean) ? await quotaAddon().readCounters(handle, ids) : [];
        for (const [at, volume] of volumes.entries()) {
          if (volume.method === methods[at]) noteFigure(tracking, volume, facts, counters[at]);
        }
      });
    } catch (error) {
      if (isRefusal(error, "busy")) return;
    }
  }
}

function noteFigure(
  tracking: Tracking,
  volume: TrackedVolume,
  { quota, statfs }: ProjectFacts,
  counters: Counters | undefined,
): void {
  const at = performance.now();
  if (volume.method?.by === "walk") return;
  if (volume.method?.by === "statfs") {
    volume.figure = { ...usedOf(statfs), at };
  } else if (counters && quota.enforcing === volume.seen?.facts.quota.enforcing) {
    const { bytes, inodes } = counters;
    volume.figure = { bytes, inodes, ...(quota.enforcing && limitsOf(counters)), at };
  } else {
    // It was mounted again with other options. The next scan chooses anew.
    volume.measureBy(undefined);
  }
  tracking.limits.review(volume);
}

const hasCounters = ({ method }: TrackedVolume): boolean => method !== undefined && method.by !== "walk";
