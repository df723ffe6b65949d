// Looks, at start and at intervals, for volumes that have changed on disk or are unfinished, and reconciles them.
// The others cost one cached stat each, all in one call.
import { quotaAddon } from "../../../platform/native/quota.ts";
import { readMounts } from "../../../platform/tree/mountinfo.ts";
import { waitAtMost } from "../../../platform/util/async.ts";
import { groupBy } from "../../../platform/util/collections.ts";
import { messageOf } from "../../../platform/util/errors.ts";
import type { Tracking } from "../context.ts";
import { isUnfinished, reconcile } from "../steps/reconcile.ts";
import { filesystemOf } from "../store/store.ts";
import type { TrackedVolume } from "../store/volume.ts";

/** A volume that takes longer is walking, or hangs. It goes on beside the next. */
const turnMilliseconds = 1000;

export class Scan {
  readonly #tracking: Tracking;
  readonly #filesystemsInProgress = new Set<string>();
  #mounts = { table: undefined as unknown, changes: 0 };
  #filesProblem?: string;

  constructor(tracking: Tracking) {
    this.#tracking = tracking;
  }

  /** Resolves when every volume has been looked at. Walks that it started go on. */
  async run(): Promise<void> {
    const { store, opener } = this.#tracking;
    const volumes = store.all().filter((volume) => !volume.busy);
    const paths = volumes.map((volume) => volume.path);
    const stamps = await opener.callForEach(paths, quotaAddon().stampsOf);
    const mountChanges = volumes.some(({ seen }) => !seen) && this.#countMountChanges();

    const due = new Map<TrackedVolume, string>();
    for (const [at, volume] of volumes.entries()) {
      const ofPath = stamps.get(paths[at] ?? "");
      if (ofPath === undefined) continue;
      // One that is away may come back with any mount.
      const stamp = ofPath && !volume.seen ? `${ofPath} ${mountChanges}` : ofPath;
      if (!stamp || stamp !== volume.stamp || isUnfinished(this.#tracking, volume)) due.set(volume, stamp);
    }
    const byFilesystem = groupBy(due, ([{ entry }]) => filesystemOf(entry.place));
    await Promise.all([
      ...Array.from(byFilesystem, ([filesystem, group]) => this.#reconcileInOrder(filesystem, group)),
      this.#mendProjectFiles(),
    ]);
  }

  async #reconcileInOrder(filesystem: string, volumes: [TrackedVolume, stamp: string][]): Promise<void> {
    const { stopping } = this.#tracking;
    if (this.#filesystemsInProgress.has(filesystem)) return;
    this.#filesystemsInProgress.add(filesystem);
    for (const [volume, stamp] of volumes) {
      if (volume.busy || stopping.aborted) continue;
      volume.stamp = stamp;
      await waitAtMost(
        turnMilliseconds,
        volume.inTurn(() => reconcile(this.#tracking, volume)),
      );
    }
    this.#filesystemsInProgress.delete(filesystem);
  }

  #countMountChanges(): number {
    const table = readMounts();
    if (table !== this.#mounts.table) this.#mounts = { table, changes: this.#mounts.changes + 1 };
    return this.#mounts.changes;
  }

  async #mendProjectFiles(): Promise<void> {
    const { files, log, metrics, quotasOn, store } = this.#tracking;
    if (!quotasOn && store.listing().size === 0) return;
    const cause = await files.sync().then(() => undefined, messageOf);
    if (cause) metrics.errors.inc({ op: "project-files" });
    if (cause && cause !== this.#filesProblem) log.warn({ cause }, "the project files are out of date");
    this.#filesProblem = cause;
  }
}
