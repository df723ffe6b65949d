// The addon's table of mounts. native/sys/mounts/mount_table.h says how it is kept.
import { loadAddon } from "./addon.ts";

interface MountTable {
  /** For an absolute path with no symlinks, as of the last update. It makes no system call. */
  mountPointOf(path: string): string;
  /** Updates the table. It looks at no mount point and inside no network or FUSE mount, so links there stay. */
  resolveLinks(paths: readonly string[]): Promise<Buffer[]>;
}

export const mountTable = (): MountTable => loadAddon<MountTable>();
