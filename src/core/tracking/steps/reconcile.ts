// Brings a volume in line with its record. Requests change the record and then call `reconcile`, and the scan
// calls it for whatever is unfinished or has changed on disk. So after a crash the same code takes up the work.
//
//   state       reconcile does                                    and leads to
//   tagging     gives every entry the project ID                  active
//   active      applies the limits, chooses how to measure        tagging, if the root has lost its ID
//   unmounted   waits for its filesystem                          the state that it had
//   releasing   clears the limits and the IDs, frees the ID       no record
//
// A volume whose directory was deleted goes from any state to `releasing`.
import { quotaAddon } from "../../../platform/native/quota.ts";
import type { Caller } from "../../../platform/schema/jobs.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import { ownerMarkFor } from "../../quota/mark.ts";
import type { Tracking } from "../context.ts";
import { chooseMethod } from "../monitor/meter.ts";
import { scheduleWalks, stopMeasuring } from "../monitor/walker.ts";
import { type Location, locate, withRootAt } from "../store/locate.ts";
import type { Project } from "../store/record.ts";
import type { TrackedVolume } from "../store/volume.ts";
import { holdsForeignEntries, holdsUntaggableEntries, isForPod } from "./eligibility.ts";
import { setMark, setOwnerMark, tag, untag, type WalkSettings } from "./tag.ts";

export const daemonCaller: Caller = { door: "daemon" };

interface Outcome {
  warnings: string[];
  /** It is also noted on the volume, which will be tried again. */
  error?: unknown;
}

/** The caller has the volume's turn. Without a `request`, a volume that failed waits for its time to retry. */
export async function reconcile(
  tracking: Tracking,
  volume: TrackedVolume,
  request?: Partial<WalkSettings>,
): Promise<Outcome> {
  const { store } = tracking;
  const isDue = (): boolean => request !== undefined || performance.now() >= volume.retryAt;
  if (!store.has(volume)) return { warnings: [] };
  try {
    const location = await locate(tracking.opener, volume);
    if (location.is === "present") volume.seenAt(location.path, location.facts);
    else volume.notSeen();
    // The stamp of its own path says nothing of what happens there.
    if (location.is === "elsewhere") volume.stamp = undefined;
    if (!isDue()) return { warnings: [] };
    const warnings = await advance(tracking, volume, location, request);
    volume.recovered();
    return { warnings };
  } catch (error) {
    if (isDue()) noteFailure(tracking, volume, error);
    return { warnings: [], error };
  } finally {
    scheduleWalks(tracking, volume);
  }
}

/** Whether `reconcile` has work to do even if nothing has changed on disk. */
export function isUnfinished(
  tracking: Tracking,
  { state, problem, seen, method, retryAt }: TrackedVolume,
): boolean {
  if (problem) return performance.now() >= retryAt;
  return (
    seen !== undefined && (!method || state === "releasing" || (state === "tagging" && tracking.quotasOn))
  );
}

export function noteFailure(
  { log, metrics }: Tracking,
  volume: TrackedVolume,
  error: unknown,
  op = volume.state === "releasing" ? "release" : "track",
): void {
  volume.failed(error);
  metrics.errors.inc({ op });
  log.warn(
    { path: escapeName(volume.path), op, cause: volume.problem },
    "volume unfinished; it will be tried again",
  );
}

/** Runs walks that write to the tree at `path`. An unmount of that path stops them, as does `stopWriting`. */
export function writing<T>(
  tracking: Tracking,
  volume: TrackedVolume,
  path: string,
  { caller = daemonCaller, signal, allowOutsideLinks }: Partial<WalkSettings>,
  work: (settings: WalkSettings) => Promise<T>,
): Promise<T> {
  return tracking.opener.use(path, async (stopper) => {
    volume.stopWriting = (reason) => stopper.abort(reason);
    try {
      const either = signal ? AbortSignal.any([signal, stopper.signal]) : stopper.signal;
      return await work({ caller, signal: either, allowOutsideLinks });
    } finally {
      volume.stopWriting = undefined;
    }
  });
}

/** Takes the volume out of the shared files and off the record. The tree is not touched. */
export async function forget(tracking: Tracking, volume: TrackedVolume): Promise<void> {
  const { store, log } = tracking;
  if (!store.has(volume)) return;
  const { project } = volume.entry;
  if (project) {
    await store.updateProject(volume, { phase: "releasing" });
    await unlist(tracking, volume, project);
  }
  await store.remove(volume);
  await stopMeasuring(volume);
  log.info({ path: escapeName(volume.path), projectId: project?.id }, "volume released");
}

async function advance(
  tracking: Tracking,
  volume: TrackedVolume,
  location: Location,
  request?: Partial<WalkSettings>,
): Promise<string[]> {
  const { project, source } = volume.entry;
  if (location.is === "deleted") {
    await releaseDeleted(tracking, volume, location.mountPoint);
  } else if (project?.phase === "releasing") {
    return release(tracking, volume, project, location, request ?? {});
  } else if (location.is !== "present") {
    // Such as an emptyDir in memory. Nothing is lost: it would be tracked again if it came back.
    if (source !== "api" && !project) await forget(tracking, volume);
  } else {
    if (request || !volume.method || volume.problem) await activate(tracking, volume);
    if (volume.state === "tagging" && tracking.quotasOn) {
      await writing(tracking, volume, volume.path, request ?? {}, (settings) =>
        finishTagging(tracking, volume, settings),
      );
      await activate(tracking, volume);
    }
  }
  return [];
}

function activate(tracking: Tracking, volume: TrackedVolume): Promise<void> {
  const { quotasOn, store } = tracking;
  const { path } = volume;
  return withRootAt(tracking.opener, path, volume.place, async (root, facts) => {
    volume.seenAt(path, facts);
    const { project, source, size } = volume.entry;
    if (project?.phase === "tagged" && facts.quota.counting && quotasOn) {
      const addon = quotaAddon();
      const { id, limitInodes } = project;
      // A limit that someone asked for by name wins over the volume's size.
      const limitBytes = project.limitBytes || (size?.bytes ?? project.limitBytes);
      // A directory's owner may reset its project ID.
      const lapsed = facts.projectId === 0 || (facts.projectId === id && (!facts.inherits || facts.mark));
      if (lapsed) await store.updateProject(volume, { phase: "tagging" });
      const mayWrite = !lapsed && !root.facts.readOnly;
      if (mayWrite && (limitBytes ?? limitInodes) !== undefined) {
        await addon.setLimits(root.handle, id, limitBytes ?? 0, limitInodes ?? 0);
        if (facts.counters) [facts.counters] = await addon.readCounters(root.handle, [id]);
      }
      // Its record may go with its last pod. On a disk too full for the mark, the project then reads as foreign.
      if (mayWrite && isForPod(source) && facts.projectId === id && facts.ownerMark !== ownerMarkFor(facts)) {
        await addon.setOwnerMark(root.handle, ownerMarkFor(facts)).catch(() => {});
      }
    }
    await chooseMethod(tracking, volume, root, facts);
  });
}

async function finishTagging(
  tracking: Tracking,
  volume: TrackedVolume,
  settings: WalkSettings,
): Promise<void> {
  const { store } = tracking;
  const { project, source } = volume.entry;
  if (!project) return;
  const { untaggable, foreign, trouble } = await tag(tracking, volume, project, settings);
  const flaw =
    (trouble && `not every entry could be given project ID ${project.id}: ${trouble}`) ||
    (untaggable > 0 && holdsUntaggableEntries) ||
    (foreign > 0 && holdsForeignEntries);
  // An entry without the ID cannot be renamed in a directory that has it. Only who asks by name accepts that.
  if (flaw && source !== "api") {
    await untag(tracking, volume, project, settings);
    await store.update(volume, (entry) => ({ ...entry, project: undefined, untaggedBecause: flaw }));
    if (isForPod(source)) await setOwnerMark(tracking, volume);
    volume.method = volume.figure = undefined;
    return unlist(tracking, volume, project);
  }
  if (flaw && trouble) throw new Error(flaw);
  // One of the two marks must always show that the project is ours, since a pod's volume loses its record.
  if (isForPod(source)) await setOwnerMark(tracking, volume);
  // The quota would miss foreign entries, so the mark stays.
  if (!foreign) await setMark(tracking, volume, undefined);
  await store.updateProject(volume, {
    phase: foreign ? "partial" : "tagged",
    replaces: undefined,
    untaggable,
  });
  // What held for the half-tagged tree is out of date.
  volume.method = volume.figure = undefined;
}

async function release(
  tracking: Tracking,
  volume: TrackedVolume,
  project: Project,
  location: Exclude<Location, { is: "deleted" }>,
  request: Partial<WalkSettings>,
): Promise<string[]> {
  volume.measureBy(undefined);
  if (location.is === "unmounted") {
    await unlist(tracking, volume, project);
    return [
      "its filesystem is not mounted, so its limits and project IDs will be cleared when it returns; " +
        "untrack it again to forget it now",
    ];
  }
  const warnings = await writing(tracking, volume, location.path, request, (settings) =>
    untag(tracking, { path: location.path, place: volume.place }, project, settings),
  );
  await forget(tracking, volume);
  return warnings;
}

async function releaseDeleted(tracking: Tracking, volume: TrackedVolume, mountPoint: string): Promise<void> {
  const { store, opener } = tracking;
  const { paths, place, project, source } = volume.entry;
  if (!isForPod(source)) store.noteDeleted(paths);
  if (project) {
    await store.updateProject(volume, { phase: "releasing" });
    await opener.withDirectory(mountPoint, {}, async ({ handle, facts }) => {
      if (facts.filesystem !== place.filesystem) throw new Error("its filesystem was just unmounted");
      if (facts.quota.counting) await quotaAddon().setLimits(handle, project.id, 0, 0);
    });
  }
  await forget(tracking, volume);
}

function unlist({ files }: Tracking, { entry }: TrackedVolume, { id }: Project): Promise<void> {
  files.retire(id, entry.paths[0]);
  return files.sync();
}
