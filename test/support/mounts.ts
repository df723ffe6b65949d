// Each function returns the mount point. `Scratch.dispose` unmounts it.
import { run } from "./run.ts";
import type { Scratch } from "./scratch.ts";

export type DiskType = "xfs" | "ext4" | "btrfs";

export interface DiskOptions {
  /** The image is sparse, so a large one costs little. XFS needs 300. */
  megabytes?: number;
  mkfsArgs?: string[];
  mountOptions?: string;
}

export const imageOf = (mountPoint: string): string => `${mountPoint}.img`;
export const deviceOf = (mountPoint: string): string => run("findmnt", "-no", "SOURCE", mountPoint).trim();

/** A fresh filesystem on a loop device, which is freed with the mount. */
export function mountDisk(scratch: Scratch, type: DiskType, options: DiskOptions = {}): string {
  const point = scratch.dir();
  run("truncate", "-s", `${options.megabytes ?? 1024}M`, imageOf(point));
  const defaults = type === "ext4" ? ["-i", "4096", "-E", "lazy_itable_init=1,lazy_journal_init=1"] : [];
  run(`mkfs.${type}`, "-q", ...defaults, ...(options.mkfsArgs ?? []), imageOf(point));
  const flags = ["loop", type === "ext4" && "noinit_itable", options.mountOptions].filter(Boolean);
  run("mount", "-t", type, "-o", flags.join(","), imageOf(point), point);
  return point;
}

/** Unmounts a disk and mounts it again, which also empties its caches. */
export function remountDisk(point: string, mountOptions = "defaults"): void {
  unmount(point);
  run("mount", "-o", `loop,${mountOptions}`, imageOf(point), point);
}

export function mountTmpfs(scratch: Scratch, point: string = scratch.dir(), options = "size=1g"): string {
  run("mount", "-t", "tmpfs", "-o", `mode=755,${options}`, "tmpfs", point);
  return point;
}

export function mountBind(source: string, point: string, options = "rw"): string {
  run("mount", "--bind", "-o", options, source, point);
  return point;
}

/** Throws if anything still holds the mount. */
export function unmount(point: string): void {
  run("umount", "-c", point);
}
