import type { Directory } from "../../../platform/native/quota.ts";
import { Serial } from "../../../platform/util/async.ts";
import { isAtOrBelow } from "../../../platform/util/paths.ts";
import type { Records } from "../../records/records.ts";
import { isAt } from "./locate.ts";
import { type Entry, type Place, type Project, RecordFile } from "./record.ts";
import { TrackedVolume } from "./volume.ts";

/** A filesystem that has no lasting name is known by its mount point. */
export const filesystemOf = ({ filesystem, inode, mountPoint }: Place): string =>
  inode ? filesystem : `${filesystem} ${mountPoint}`;

const mostDeleted = 10_000;

/** The tracked volumes. A change takes effect in memory only once it is safely on disk. */
export class VolumeStore {
  /** steps/admit.ts puts requests on record one at a time. */
  readonly admissions = new Serial();
  readonly #volumes = new Set<TrackedVolume>();
  readonly #deletedPaths = new Set<string>();
  readonly #writes = new Serial();
  readonly #record: RecordFile;

  private constructor(
    record: RecordFile,
    entries: Entry[],
    readonly records: Pick<Records, "podsAt">,
  ) {
    this.#record = record;
    for (const entry of entries) this.#volumes.add(new TrackedVolume(entry, records));
  }

  static async open(stateDir: string, records: Pick<Records, "podsAt">): Promise<VolumeStore> {
    const record = new RecordFile(stateDir);
    return new VolumeStore(record, await record.read(), records);
  }

  get size(): number {
    return this.#volumes.size;
  }

  all(): TrackedVolume[] {
    return [...this.#volumes];
  }

  has(volume: TrackedVolume): boolean {
    return this.#volumes.has(volume);
  }

  /** Several, where different filesystems have been mounted at one path. */
  at(path: string): TrackedVolume[] {
    return this.all().filter(({ entry }) => entry.paths.includes(path));
  }

  /** Several, where a filesystem has been cloned. */
  withInode(directory: Directory): TrackedVolume[] {
    return this.all().filter(({ entry: { place } }) => place.inode !== "" && isAt(place, directory));
  }

  /** Those that are at `place`, below it or above it. */
  overlapping(place: Place): TrackedVolume[] {
    const { pathInFilesystem: path } = place;
    return this.all().filter(
      ({ entry: { place: other } }) =>
        filesystemOf(other) === filesystemOf(place) &&
        (isAtOrBelow(other.pathInFilesystem, path) || isAtOrBelow(path, other.pathInFilesystem)),
    );
  }

  /** The IDs that are on record, and those that an abandoned tagging may have left on some entries. */
  projectIds(): Set<number | undefined> {
    return new Set(this.all().flatMap(({ entry: { project } }) => [project?.id, project?.replaces]));
  }

  /** What belongs in the shared project files. */
  listing(): Map<number, string> {
    const listing = new Map<number, string>();
    for (const { entry } of this.#volumes) {
      if (entry.project && entry.project.phase !== "releasing") listing.set(entry.project.id, entry.paths[0]);
    }
    return listing;
  }

  add(volume: TrackedVolume): Promise<void> {
    return this.#writes.run(async () => {
      await this.#record.change(undefined, volume.entry);
      this.#volumes.add(volume);
    });
  }

  /** `change` sees the entry as it is when its turn comes. A volume that has left the record stays out. */
  update(volume: TrackedVolume, change: (entry: Entry) => Entry): Promise<void> {
    return this.#writes.run(async () => {
      const entry = change(volume.entry);
      if (!this.has(volume) || JSON.stringify(entry) === JSON.stringify(volume.entry)) return;
      await this.#record.change(volume.entry, entry);
      volume.entry = entry;
    });
  }

  updateProject(volume: TrackedVolume, changes: Partial<Project>): Promise<void> {
    return this.update(volume, (entry) => ({
      ...entry,
      project: entry.project && { ...entry.project, ...changes },
    }));
  }

  remove(volume: TrackedVolume): Promise<void> {
    return this.#writes.run(async () => {
      if (!this.has(volume)) return;
      await this.#record.change(volume.entry, undefined);
      this.#volumes.delete(volume);
    });
  }

  /** Resolves when the changes that were asked for so far are on disk. */
  idle(): Promise<void> {
    return this.#writes.idle();
  }

  noteDeleted(paths: string[]): void {
    for (const path of paths) this.#deletedPaths.add(path);
    for (const path of this.#deletedPaths) {
      if (this.#deletedPaths.size <= mostDeleted) break;
      this.#deletedPaths.delete(path);
    }
  }

  /** Whether a volume at `path` was released because its directory had gone. It says so once. */
  wasDeleted(path: string): boolean {
    return this.#deletedPaths.delete(path);
  }
}
