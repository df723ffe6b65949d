// The addon's table of mounts. native/sys/mounts/mount_table.h says how it is kept.
import { loadAddon } from "./addon.ts";

interface MountTable {
  /** For an absolute path with no symlinks, as of the last update. It makes no system call. */
  mountPointOf(path: string): string;
  /** Every path at which a mount shows this inode. A root's own `spellings` may stop at eight. */
  allSpellings(mountId: number, realPath: Buffer): Promise<Buffer[]>;
  /** Updates the table. It looks at no mount point and inside no network or FUSE mount, so links there stay. */
  resolveLinks(paths: readonly string[]): Promise<Buffer[]>;
}

export const mountTable = (): MountTable => loadAddon<MountTable>();
