// One volume, its mounts and the node's state directory, in memory.
import type { Tree } from "../../src/core/prepare/tree.ts";
import type { IdMapping } from "../../src/platform/schema/results.ts";
import { podMountOf } from "../../src/platform/util/paths.ts";
import type { Setting } from "./history.ts";
import type { Scheduler } from "./scheduler.ts";

export interface Entry {
  /** Its place in `World.entries`. */
  id: number;
  parent?: Entry;
  name: string;
  isDirectory: boolean;
  uid: number;
  /** On disk. */
  gid: number;
  mode: number;
  label?: string;
  changedAt: number;
  isFrozen?: boolean;
  /** How many more listings of it fail. */
  failingListings?: number;
}

export interface Mount {
  mapping?: IdMapping;
  context?: string;
}

export const pathOf = (entry: Entry): string =>
  !entry.parent ? "." : entry.parent.parent ? `${pathOf(entry.parent)}/${entry.name}` : entry.name;

/** From the disk to the mount, or back. */
export function through({ mapping }: Mount, gid: number): number {
  return gid === mapping?.group.onDisk
    ? mapping.group.shown
    : gid === mapping?.group.shown
      ? mapping.group.onDisk
      : gid;
}

export class World {
  readonly entries: Entry[];
  readonly mounts = new Map<string, Mount>();
  /** The texts of the root's xattrs. Without xattrs, `mark` stands for the record in the state directory. */
  mark?: string;
  lastMapping?: string;
  isStateFull = false;
  lockedBy?: Tree;
  /** Counts the listings that have failed, for the oracle. */
  failedListings = 0;
  wasEverMapped = false;
  /** Set by a walk through a plain mount that finds a mark on a volume that has been mapped. */
  wasUnmappedUnfinished = false;
  declare onOpened?: (tree: Tree) => void;
  onRelabelled?: (entry: Entry) => void;

  /** With `isCoarse` only an open and a whole walk take a turn, which is all that a real disk can be held to. */
  constructor(
    readonly setting: Setting,
    readonly scheduler: Scheduler,
    readonly isCoarse = false,
    readonly top = "/var/lib/kubelet",
  ) {
    this.entries = [{ id: 0, name: ".", isDirectory: true, uid: 0, gid: 0, mode: 0o755, changedAt: 0 }];
  }

  get podMounts(): string[] {
    return [...this.mounts.keys()].flatMap((path) => podMountOf(path) ?? []);
  }

  /** Resolves once the daemon has done all that it can without another turn. */
  drain(): Promise<unknown> {
    return new Promise(setImmediate);
  }

  killDaemon(): void {
    this.scheduler.forgetDaemon();
    this.lockedBy = undefined;
  }

  /** `source` is the stage, or absent for the device. */
  mount(path: string, source?: string): void {
    if (!this.mounts.has(path)) this.mounts.set(path, { ...(source && this.mounts.get(source)) });
  }

  unmount(path: string): void {
    this.mounts.delete(path);
  }

  add(parent: Entry, fields: Pick<Entry, "isDirectory" | "uid" | "gid" | "mode" | "label">): Entry {
    const id = this.entries.length;
    const entry = {
      ...fields,
      id,
      parent,
      name: `${fields.isDirectory ? "dir" : "file"}${id}`,
      changedAt: this.scheduler.now(),
    };
    this.entries.push(entry);
    parent.changedAt = entry.changedAt;
    return entry;
  }

  change(entry: Entry, fields: Partial<Pick<Entry, "gid" | "mode" | "label" | "isFrozen">>): void {
    Object.assign(entry, fields).changedAt = this.scheduler.now();
  }

  move(entry: Entry, to: Entry): void {
    for (const each of [entry, entry.parent, to]) each.changedAt = this.scheduler.now();
    entry.parent = to;
  }
}
