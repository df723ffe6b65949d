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
import type { Logger } from "pino";
import { quotaAddon } from "../../../platform/native/quota.ts";
import type { Caller } from "../../../platform/schema/jobs.ts";
import type { Opener } from "../../../platform/tree/opener.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import { ownerMarkFor } from "../../quota/mark.ts";
import type { ProjectFiles } from "../../quota/project-files.ts";
import type { Meter } from "../monitor/meter.ts";
import type { VolumeMetrics } from "../monitor/metrics.ts";
import type { UsageWalker } from "../monitor/walker.ts";
import type { Location, Locator } from "../store/locator.ts";
import type { Project } from "../store/record.ts";
import type { VolumeStore } from "../store/store.ts";
import type { TrackedVolume } from "../store/volume.ts";
import { holdsForeignEntries, holdsUntaggableEntries, isForPod } from "./eligibility.ts";
import type { Tagger, WalkSettings } from "./tagger.ts";

const mostDeleted = 10_000;

export const daemonCaller: Caller = { door: "daemon" };

interface Parts {
  quotasOn: boolean;
  log: Logger;
  metrics: Pick<VolumeMetrics, "errors">;
  opener: Opener;
  store: VolumeStore;
  files: ProjectFiles;
  locator: Locator;
  tagger: Tagger;
  meter: Pick<Meter, "chooseMethod">;
  walker: Pick<UsageWalker, "schedule" | "cancel">;
}

interface Outcome {
  warnings: string[];
  /** It is also noted on the volume, which will be tried again. */
  error?: unknown;
}

export class Reconciler {
  readonly #parts: Parts;
  readonly #deleted = new Set<string>();

  constructor(parts: Parts) {
    this.#parts = parts;
  }

  /** The caller has the volume's turn. Without a `request`, a volume that failed waits for its time to retry. */
  async reconcile(volume: TrackedVolume, request?: Partial<WalkSettings>): Promise<Outcome> {
    const { store, locator, walker } = this.#parts;
    const isDue = (): boolean => request !== undefined || performance.now() >= volume.retryAt;
    if (!store.has(volume)) return { warnings: [] };
    try {
      const location = await locator.locate(volume);
      if (location.is === "present") volume.seenAt(location.path, location.facts);
      else volume.notSeen();
      // The stamp of its own path says nothing of what happens there.
      if (location.is === "elsewhere") volume.stamp = undefined;
      if (!isDue()) return { warnings: [] };
      const warnings = await this.#advance(volume, location, request);
      volume.recovered();
      return { warnings };
    } catch (error) {
      if (isDue()) this.noteFailure(volume, error);
      return { warnings: [], error };
    } finally {
      walker.schedule(volume);
    }
  }

  /** Whether `reconcile` has work to do even if nothing has changed on disk. */
  isUnfinished({ state, problem, seen, method, retryAt }: TrackedVolume): boolean {
    if (problem) return performance.now() >= retryAt;
    return (
      seen !== undefined &&
      (!method || state === "releasing" || (state === "tagging" && this.#parts.quotasOn))
    );
  }

  noteFailure(
    volume: TrackedVolume,
    error: unknown,
    op = volume.state === "releasing" ? "release" : "track",
  ): void {
    volume.failed(error);
    this.#parts.metrics.errors.inc({ op });
    this.#parts.log.warn(
      { path: escapeName(volume.path), op, cause: volume.problem },
      "volume unfinished; it will be tried again",
    );
  }

  /** Runs walks that write to the tree at `path`. An unmount of that path stops them, as does `stopWriting`. */
  writing<T>(
    volume: TrackedVolume,
    path: string,
    { caller = daemonCaller, signal, allowOutsideLinks }: Partial<WalkSettings>,
    work: (settings: WalkSettings) => Promise<T>,
  ): Promise<T> {
    return this.#parts.opener.use(path, async (stopper) => {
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
  async forget(volume: TrackedVolume): Promise<void> {
    const { store, walker, log } = this.#parts;
    if (!store.has(volume)) return;
    const { project } = volume.entry;
    if (project) {
      await store.updateProject(volume, { phase: "releasing" });
      await this.#unlist(volume, project);
    }
    await store.remove(volume);
    await walker.cancel(volume);
    log.info({ path: escapeName(volume.path), projectId: project?.id }, "volume released");
  }

  /** Whether a volume at `path` was released because its directory had gone. It says so once. */
  wasDeleted(path: string): boolean {
    return this.#deleted.delete(path);
  }

  async #advance(
    volume: TrackedVolume,
    location: Location,
    request?: Partial<WalkSettings>,
  ): Promise<string[]> {
    const { project, source } = volume.entry;
    if (location.is === "deleted") {
      await this.#releaseDeleted(volume, location.mountPoint);
    } else if (project?.phase === "releasing") {
      return this.#release(volume, project, location, request ?? {});
    } else if (location.is !== "present") {
      // Such as an emptyDir in memory. Nothing is lost: it would be tracked again if it came back.
      if (source !== "api" && !project) await this.forget(volume);
    } else {
      if (request || !volume.method || volume.problem) await this.#activate(volume);
      if (volume.state === "tagging" && this.#parts.quotasOn) {
        await this.writing(volume, volume.path, request ?? {}, (settings) => this.#tag(volume, settings));
        await this.#activate(volume);
      }
    }
    return [];
  }

  #activate(volume: TrackedVolume): Promise<void> {
    const { quotasOn, store, locator, meter } = this.#parts;
    const { path } = volume;
    return locator.withRoot(path, volume.entry.place, async (root, facts) => {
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
        if (
          mayWrite &&
          isForPod(source) &&
          facts.projectId === id &&
          facts.ownerMark !== ownerMarkFor(facts)
        ) {
          await addon.setOwnerMark(root.handle, ownerMarkFor(facts)).catch(() => {});
        }
      }
      await meter.chooseMethod(volume, root, facts);
    });
  }

  async #tag(volume: TrackedVolume, settings: WalkSettings): Promise<void> {
    const { store, tagger } = this.#parts;
    const { project, source } = volume.entry;
    if (!project) return;
    const { untaggable, foreign, trouble } = await tagger.tag(volume, project, settings);
    const flaw =
      (trouble && `not every entry could be given project ID ${project.id}: ${trouble}`) ||
      (untaggable > 0 && holdsUntaggableEntries) ||
      (foreign > 0 && holdsForeignEntries);
    // An entry without the ID cannot be renamed in a directory that has it. Only who asks by name accepts that.
    if (flaw && source !== "api") {
      await tagger.untag(volume, volume.path, project, settings);
      await store.update(volume, (entry) => ({ ...entry, project: undefined, untaggedBecause: flaw }));
      if (isForPod(source)) await tagger.markUntaggable(volume.path, volume.entry.place);
      volume.method = volume.figure = undefined;
      return this.#unlist(volume, project);
    }
    if (flaw && trouble) throw new Error(flaw);
    // The quota would miss foreign entries, so the mark stays.
    if (!foreign) await tagger.setMark(volume, undefined);
    await store.updateProject(volume, {
      phase: foreign ? "partial" : "tagged",
      replaces: undefined,
      untaggable,
    });
    // What held for the half-tagged tree is out of date.
    volume.method = volume.figure = undefined;
  }

  async #release(
    volume: TrackedVolume,
    project: Project,
    location: Exclude<Location, { is: "deleted" }>,
    request: Partial<WalkSettings>,
  ): Promise<string[]> {
    volume.measureBy(undefined);
    if (location.is === "unmounted") {
      await this.#unlist(volume, project);
      return [
        "its filesystem is not mounted, so its limits and project IDs will be cleared when it returns; " +
          "untrack it again to forget it now",
      ];
    }
    const warnings = await this.writing(volume, location.path, request, (settings) =>
      this.#parts.tagger.untag(volume, location.path, project, settings),
    );
    await this.forget(volume);
    return warnings;
  }

  async #releaseDeleted(volume: TrackedVolume, mountPoint: string): Promise<void> {
    const { store, opener } = this.#parts;
    const { paths, place, project, source } = volume.entry;
    for (const path of isForPod(source) ? [] : paths) this.#deleted.add(path);
    for (const path of this.#deleted) {
      if (this.#deleted.size <= mostDeleted) break;
      this.#deleted.delete(path);
    }
    if (project) {
      await store.updateProject(volume, { phase: "releasing" });
      await opener.withDirectory(mountPoint, {}, async ({ handle, facts }) => {
        if (facts.filesystem !== place.filesystem) throw new Error("its filesystem was just unmounted");
        if (facts.quota.counting) await quotaAddon().setLimits(handle, project.id, 0, 0);
      });
    }
    await this.forget(volume);
  }

  #unlist({ entry }: TrackedVolume, { id }: Project): Promise<void> {
    this.#parts.files.retire(id, entry.paths[0]);
    return this.#parts.files.sync();
  }
}
