// Asks the mount table about a path. A mount point itself is never touched, since its mount may be hung.
import { lstat, rm } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { mountTable } from "../native/mounts.ts";
import { remountAddon } from "../native/remount.ts";
import { absolutePath, bytesOf, isAtOrBelow } from "../util/paths.ts";
import { type Mount, mountHolding, readMounts } from "./mountinfo.ts";

/** Where the mount table would list `path`. */
async function listedPathOf(path: string): Promise<string> {
  const [directory = dirname(path)] = await mountTable().resolveLinks([dirname(absolutePath(path))]);
  return join(directory.toString(), basename(path));
}

const asInMountinfo = (path: string): string => Buffer.from(path).toString("latin1");

export async function isMountPoint(path: string): Promise<boolean> {
  const listed = await listedPathOf(path);
  return mountTable().mountPointOf(listed) === listed;
}

export const mountAt = async (path: string): Promise<Mount | undefined> =>
  mountHolding(asInMountinfo(await listedPathOf(path)));

/** The path of the mount at `path`, or else of the only one below it. */
export async function mountAtOrBelow(path: string): Promise<string | undefined> {
  if (await isMountPoint(path)) return path;
  const top = asInMountinfo(await listedPathOf(path));
  const below = new Set(
    readMounts().flatMap(({ mountPoint }) => (isAtOrBelow(mountPoint, top) ? mountPoint : [])),
  );
  const [only] = below;
  return only && below.size === 1 ? join(path, bytesOf(only.slice(top.length)).toString()) : undefined;
}

/** Whether a change of context has lost the mount at `path`, and has left an empty file there. */
export async function hasPlaceholder(path: string): Promise<boolean> {
  const found = (await isMountPoint(path)) ? undefined : await lstat(path).catch(() => undefined);
  return found?.isFile() === true && found.size === 0;
}

/** The driver must no longer believe that it has a mount at `path`, or must be about to let go of it. */
export async function removePlaceholder(path: string): Promise<void> {
  if (await hasPlaceholder(path)) await rm(path).catch(() => {});
}

/**
 * Takes away the spare directory or mount that a killed change of the mount at `path` may have left beside it, and
 * says whether `path` is a mount point. A spare would keep kubelet from unmounting the volume. A change that is under
 * way at the same path fails, and does no harm.
 */
export async function mendMount(path: string): Promise<"mounted" | "lost"> {
  const listed = await listedPathOf(path);
  // The directory above may be missing. If a spare stays for another reason, the next call tries again.
  await remountAddon()
    .removeSpareMount(listed)
    .catch(() => {});
  return mountTable().mountPointOf(listed) === listed ? "mounted" : "lost";
}

/** For a mount that the driver is about to take away. Removes whatever a killed change of it has left. */
export async function removeTraces(path: string): Promise<void> {
  if ((await mendMount(path)) === "lost") await removePlaceholder(path);
}
