import { Serial } from "../../util/async.ts";
import { type Entry, type Project, readRecord, writeRecord } from "./record.ts";
import { Tracked } from "./tracked.ts";

/** The tracked volumes. A change takes effect in memory only once it is safely on disk. */
export class VolumeStore {
  readonly #volumes: Set<Tracked>;
  readonly #writes = new Serial();
  readonly #stateDir: string;

  private constructor(stateDir: string, entries: Entry[]) {
    this.#stateDir = stateDir;
    this.#volumes = new Set(entries.map((entry) => new Tracked(entry)));
  }

  static async open(stateDir: string): Promise<VolumeStore> {
    return new VolumeStore(stateDir, await readRecord(stateDir));
  }

  all(): Tracked[] {
    return [...this.#volumes];
  }

  has(volume: Tracked): boolean {
    return this.#volumes.has(volume);
  }

  /** Several, where different filesystems have been mounted at one path. */
  at(path: string): Tracked[] {
    return this.all().filter((volume) => volume.entry.paths.includes(path));
  }

  /** What belongs in the shared project files. */
  listing(): Map<number, string> {
    const listing = new Map<number, string>();
    for (const { entry } of this.#volumes) {
      if (entry.project && entry.project.phase !== "releasing") listing.set(entry.project.id, entry.paths[0]);
    }
    return listing;
  }

  add(volume: Tracked): Promise<void> {
    return this.#writes.run(async () => {
      await writeRecord(
        this.#stateDir,
        [...this.#volumes, volume].map((each) => each.entry),
      );
      this.#volumes.add(volume);
    });
  }

  /** `change` sees the entry as it is when its turn comes. A volume that has left the record stays out. */
  update(volume: Tracked, change: (entry: Entry) => Entry): Promise<void> {
    return this.#writes.run(async () => {
      const entry = change(volume.entry);
      if (!this.has(volume) || JSON.stringify(entry) === JSON.stringify(volume.entry)) return;
      await writeRecord(
        this.#stateDir,
        this.all().map((each) => (each === volume ? entry : each.entry)),
      );
      volume.entry = entry;
    });
  }

  updateProject(volume: Tracked, changes: Partial<Project>): Promise<void> {
    return this.update(volume, (entry) => ({
      ...entry,
      project: entry.project && { ...entry.project, ...changes },
    }));
  }

  remove(volume: Tracked): Promise<void> {
    return this.#writes.run(async () => {
      if (!this.has(volume)) return;
      await writeRecord(
        this.#stateDir,
        this.all().flatMap((each) => (each === volume ? [] : [each.entry])),
      );
      this.#volumes.delete(volume);
    });
  }

  idle(): Promise<void> {
    return this.#writes.idle();
  }
}
