import { dirname } from "node:path";
import type { Directory } from "../../../platform/native/quota.ts";
import { Serial } from "../../../platform/util/async.ts";
import type { Records } from "../../records/records.ts";
import { type Entry, type Place, type Project, RecordFile } from "./record.ts";
import { TrackedVolume } from "./volume.ts";

/** A filesystem that has no lasting name is known by its mount point. */
export const filesystemOf = ({ filesystem, inode, mountPoint }: Place): string =>
  inode ? filesystem : `${filesystem} ${mountPoint}`;

const andAbove = (path: string): string[] => (path === "/" ? [path] : [path, ...andAbove(dirname(path))]);

const keys = {
  path: (path: string): string => `path\0${path}`,
  project: (id: number): string => `project\0${id}`,
  inode: ({ filesystem, inode }: Place | Directory): string => `inode\0${filesystem}\0${inode}`,
  at: (place: Place, path: string): string => `at\0${filesystemOf(place)}\0${path}`,
  within: (place: Place, path: string): string => `within\0${filesystemOf(place)}\0${path}`,
};

const keysOf = ({ paths, place, project }: Entry): string[] => [
  ...paths.map(keys.path),
  ...[project?.id, project?.replaces].flatMap((id) => (id ? keys.project(id) : [])),
  ...(place.inode ? [keys.inode(place)] : []),
  keys.at(place, place.pathInFilesystem),
  ...andAbove(place.pathInFilesystem).map((path) => keys.within(place, path)),
];

/** The tracked volumes. A change takes effect in memory only once it is safely on disk. */
export class VolumeStore {
  readonly #volumes = new Set<TrackedVolume>();
  readonly #index = new Map<string, Set<TrackedVolume>>();
  readonly #writes = new Serial();
  readonly #record: RecordFile;

  private constructor(
    record: RecordFile,
    entries: Entry[],
    readonly records: Pick<Records, "podsAt">,
  ) {
    this.#record = record;
    for (const entry of entries) this.#insert(new TrackedVolume(entry, records));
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
    return this.#find(keys.path(path));
  }

  /** Several, where a filesystem has been cloned. */
  withInode(directory: Directory): TrackedVolume[] {
    return this.#find(keys.inode(directory));
  }

  /** Those that are at `place`, below it or above it. */
  overlapping(place: Place): TrackedVolume[] {
    const above = andAbove(place.pathInFilesystem).slice(1);
    return [keys.within(place, place.pathInFilesystem), ...above.map((path) => keys.at(place, path))].flatMap(
      (key) => this.#find(key),
    );
  }

  usesProject(id: number): boolean {
    return this.#index.has(keys.project(id));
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
      this.#insert(volume);
    });
  }

  /** `change` sees the entry as it is when its turn comes. A volume that has left the record stays out. */
  update(volume: TrackedVolume, change: (entry: Entry) => Entry): Promise<void> {
    return this.#writes.run(async () => {
      const entry = change(volume.entry);
      if (!this.has(volume) || JSON.stringify(entry) === JSON.stringify(volume.entry)) return;
      await this.#record.change(volume.entry, entry);
      this.#unindex(volume);
      volume.entry = entry;
      this.#insert(volume);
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
      this.#unindex(volume);
      this.#volumes.delete(volume);
    });
  }

  /** Resolves when the changes that were asked for so far are on disk. */
  idle(): Promise<void> {
    return this.#writes.idle();
  }

  #find(key: string): TrackedVolume[] {
    return [...(this.#index.get(key) ?? [])];
  }

  #insert(volume: TrackedVolume): void {
    this.#volumes.add(volume);
    for (const key of keysOf(volume.entry))
      this.#index.set(key, (this.#index.get(key) ?? new Set()).add(volume));
  }

  #unindex(volume: TrackedVolume): void {
    for (const key of keysOf(volume.entry)) {
      const volumes = this.#index.get(key);
      if (volumes?.delete(volume) && volumes.size === 0) this.#index.delete(key);
    }
  }
}
