// The node's mounts, its plain files and directories, and the daemon's descriptors.
import type { IdMapping } from "../../../src/platform/schema/results.ts";
import type { Setting } from "../history.ts";
import type { Clock } from "./clock.ts";
import { Disk, type Entry, swapped, systemError } from "./disk.ts";

/** Where a shared disk is mounted, and the volume's directory in it. */
export const sharedDisk = "/mnt/disk";
export const hostPath = `${sharedDisk}/pv`;
export const stateDir = "/var/lib/volready";

export interface Mount {
  id: number;
  /** Absent for a bind mount of a bare directory, which shows the node's own disk. */
  shows?: Disk;
  mapping?: IdMapping;
  isReadOnly?: boolean;
}

export interface Handle {
  path: string;
  disk: Disk;
  mount: Mount;
  isLocked: boolean;
}

/** An entry as one mount shows it. */
export interface Seen {
  uid: number;
  gid: number;
  mode: number;
  label: string | undefined;
}

/** What a bystander with strace would see the daemon do to the volume. */
export interface Watcher {
  replacesMount(path: string): void;
  maps(mapping: IdMapping): void;
  writes(): void;
  /** `walk` is the same object for all of one walk. */
  changes(entry: Entry, before: Entry, walk: object): void;
  stopsWalk(): void;
  failsToList(): void;
}

export const parentOf = (path: string): string => path.slice(0, path.lastIndexOf("/")) || "/";

export class Kernel {
  readonly volume: Disk;
  /** Stands for every directory that is not the volume. */
  readonly bare: Disk;
  readonly mounts = new Map<string, Mount>();
  readonly handles = new Set<Handle>();
  readonly directories = new Set(["/", "/etc", "/var", "/var/lib", stateDir]);
  readonly files = new Map<string, { text: string; ino: number; modifiedAt?: number; isSymlink?: boolean }>();
  /** The daemon's walks that have begun and not ended. */
  readonly walks = new Set<object>();
  /** The `context=` of the volume's superblock, which lives as long as any of its mounts. */
  context: string | undefined;
  isStateFull = false;
  refusesMappings = false;
  /** Counts the steps of the daemon's changes of a mount and its writes to entries, so that a history can aim a fault at one. */
  readonly counts = { remount: 0, write: 0 };
  watcher: Watcher;
  readonly #ofSharedDisk: Mount;
  readonly #ofNode: Mount = { id: 1 };
  #lastId = 2;

  constructor(
    readonly setting: Setting,
    readonly clock: Clock,
  ) {
    this.volume = new Disk(clock, setting.rootMode);
    this.bare = new Disk(clock, 0o750);
    this.#ofSharedDisk = { id: 2, shows: this.volume };
  }

  get fsType(): string {
    return this.setting.storage === "no xattrs" ? "fuse.other" : "xfs";
  }

  get isOnSharedDisk(): boolean {
    return this.setting.storage === "directory";
  }

  newId(): number {
    return ++this.#lastId;
  }

  exists(path: string): boolean {
    return this.directories.has(path) || this.files.has(path);
  }

  makeDirectory(path: string): void {
    for (let each = path; !this.directories.has(each); each = parentOf(each)) this.directories.add(each);
  }

  /** Removes a directory with all that it holds. */
  remove(path: string): void {
    const below = `${path}/`;
    for (const each of this.directories)
      if (each === path || each.startsWith(below)) this.directories.delete(each);
    for (const each of this.files.keys())
      if (each === path || each.startsWith(below)) this.files.delete(each);
  }

  /** The mount through which `path` leads to the volume's root, if it does. */
  volumeAt(path: string): Mount | undefined {
    if (path === hostPath && this.isOnSharedDisk) return this.#ofSharedDisk;
    const mount = this.mounts.get(path);
    return mount?.shows && mount;
  }

  open(path: string): Handle {
    const mount = this.volumeAt(path);
    if (!mount && !this.directories.has(path) && path !== sharedDisk) throw systemError("ENOENT", "open");
    const other = path === sharedDisk ? this.#ofSharedDisk : (this.mounts.get(path) ?? this.#ofNode);
    const handle = { path, disk: mount ? this.volume : this.bare, mount: mount ?? other, isLocked: false };
    this.handles.add(handle);
    return handle;
  }

  attach(path: string, like: Omit<Mount, "id">): Mount {
    if (!this.directories.has(path)) throw systemError("ENOENT", "move_mount");
    const mount = { id: this.newId(), shows: like.shows, mapping: like.mapping, isReadOnly: like.isReadOnly };
    this.mounts.set(path, mount);
    return mount;
  }

  /** A mount of the device, or of the volume's directory, as a driver makes it. */
  mountVolume(path: string, isReadOnly = false): void {
    if (![...this.mounts.values()].some(({ shows }) => shows)) this.context = undefined;
    this.attach(path, { shows: this.volume, isReadOnly });
  }

  get isSuperblockInUse(): boolean {
    return [...this.mounts.values(), ...Array.from(this.handles, ({ mount }) => mount)].some(
      ({ shows }) => shows,
    );
  }

  /** From before a walk's first write until after its last. */
  get isVolumeLocked(): boolean {
    return [...this.handles].some(({ isLocked }) => isLocked);
  }

  hasMountsBelow(directory: string): boolean {
    return [...this.mounts.keys()].some((path) => path.startsWith(`${directory}/`));
  }

  isBusy(path: string): boolean {
    const mount = this.mounts.get(path);
    return [...this.handles].some((handle) => handle.mount === mount);
  }

  seen({ mapping }: Pick<Mount, "mapping">, { uid, gid, mode, label }: Entry): Seen {
    return {
      uid: swapped(uid, mapping?.owner),
      gid: swapped(gid, mapping?.group),
      mode,
      label: this.context ?? label,
    };
  }

  /** Undefined for a mount that has been detached. */
  lineOf(mount: Mount, path: string): string | undefined {
    if (mount === this.#ofNode) return "1 0 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw";
    const { labelBy, storage } = this.setting;
    const labels = this.context
      ? `,context="${this.context}"`
      : labelBy && storage !== "no xattrs"
        ? ",seclabel"
        : "";
    const filesystem = `${this.fsType} /dev/sdb rw${labels}`;
    if (mount === this.#ofSharedDisk) return `2 1 8:16 / ${sharedDisk} rw,relatime shared:2 - ${filesystem}`;
    if (this.mounts.get(path) !== mount) return undefined;
    const options = `${mount.isReadOnly ? "ro" : "rw"},relatime${mount.mapping ? ",idmapped" : ""} shared:${mount.id}`;
    if (!mount.shows) return `${mount.id} 1 8:1 /bare ${path} ${options} - ext4 /dev/sda1 rw`;
    return `${mount.id} 1 8:16 ${this.isOnSharedDisk ? "/pv" : "/"} ${path} ${options} - ${filesystem}`;
  }

  mountinfo(): string {
    let text = `${this.lineOf(this.#ofNode, "/")}\n`;
    if (this.isOnSharedDisk) text += `${this.lineOf(this.#ofSharedDisk, sharedDisk)}\n`;
    for (const [path, mount] of this.mounts) text += `${this.lineOf(mount, path)}\n`;
    return text;
  }

  /** Every path that leads to the volume's root. */
  spellings(): string[] {
    const paths = this.isOnSharedDisk ? [hostPath] : [];
    for (const [path, { shows }] of this.mounts) if (shows) paths.push(path);
    return paths;
  }

  forgetDaemon(): void {
    this.handles.clear();
    this.walks.clear();
  }
}
