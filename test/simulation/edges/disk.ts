// One tree in memory, and how an ID-mapped mount shows it.
import type { IdMapping } from "../../../src/platform/schema/results.ts";

export interface Entry {
  /** Its place in `Disk.entries`. */
  id: number;
  parent?: Entry;
  name: string;
  isDirectory: boolean;
  /** Both as they are on disk. */
  uid: number;
  gid: number;
  mode: number;
  label: string | undefined;
  projectId: number;
  bornAt: number;
  changedAt: number;
  isImmutable: boolean;
  /** How many more listings of it fail. */
  failingListings: number;
}

export type Fields = Pick<Entry, "isDirectory" | "uid" | "gid" | "mode" | "label">;

export const pathOf = (entry: Entry): string =>
  !entry.parent ? "." : entry.parent.parent ? `${pathOf(entry.parent)}/${entry.name}` : entry.name;

/** A mapping swaps two IDs, so this leads from the disk to the mount and back. */
export const swapped = (id: number, swap: IdMapping["group"] | undefined): number =>
  swap === undefined ? id : id === swap.onDisk ? swap.shown : id === swap.shown ? swap.onDisk : id;

export const systemError = (code: string, syscall?: string): Error =>
  Object.assign(new Error(code), { code, syscall });

export class Disk {
  readonly entries: Entry[] = [];
  /** Those of the root, other than its label. */
  readonly xattrs = new Map<string, string>();
  /** The limit in bytes of each project. */
  readonly limits = new Map<number, number>();
  readonly #clock: { now: number };

  constructor(clock: { now: number }, rootMode: number) {
    this.#clock = clock;
    this.add(undefined, { isDirectory: true, uid: 0, gid: 0, mode: rootMode, label: undefined });
  }

  get root(): Entry {
    return this.entries[0];
  }

  add(parent: Entry | undefined, { isDirectory, uid, gid, mode, label }: Fields): Entry {
    const id = this.entries.length;
    const entry = {
      id,
      parent,
      name: `${isDirectory ? "dir" : "file"}${id}`,
      isDirectory,
      uid,
      gid,
      mode,
      label,
      projectId: parent?.projectId ?? 0,
      bornAt: this.#clock.now,
      changedAt: this.#clock.now,
      isImmutable: false,
      failingListings: 0,
    };
    this.entries.push(entry);
    if (parent) this.change(parent, {});
    return entry;
  }

  change(entry: Entry, fields: Partial<Entry>): void {
    Object.assign(entry, fields).changedAt = this.#clock.now;
  }

  move(entry: Entry, to: Entry): void {
    this.change(entry.parent, {});
    this.change(to, {});
    this.change(entry, { parent: to });
  }
}
