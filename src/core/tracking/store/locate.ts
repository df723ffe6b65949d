// Finds a recorded directory again, and tells one that was deleted from one that is only unmounted.
// Whatever symlinks a path has gained, what is opened here is the recorded inode. A hung mount is `busy`.
import { type Directory, type ProjectFacts, quotaAddon } from "../../../platform/native/quota.ts";
import { readMounts } from "../../../platform/tree/mountinfo.ts";
import type { OpenDirectory, Opener } from "../../../platform/tree/opener.ts";
import type { Root } from "../../../platform/tree/root.ts";
import { errnoOf, Refusal } from "../../../platform/util/errors.ts";
import { quote } from "../../../platform/util/escape.ts";
import { bytesOf, isAtOrBelow, rebase } from "../../../platform/util/paths.ts";
import type { Entry, Place } from "./record.ts";
import type { TrackedVolume } from "./volume.ts";

export type Location =
  | { is: "present"; path: string; facts: ProjectFacts }
  /** Not at its own path, but reachable through another mount of its filesystem. */
  | { is: "elsewhere"; path: string }
  /** Its filesystem is mounted at `mountPoint`, and no longer holds it. */
  | { is: "deleted"; mountPoint: string }
  | { is: "unmounted" };

const missing = ["ENOENT", "ENOTDIR", "ELOOP"];
const outOfResources = ["EMFILE", "ENFILE", "EAGAIN", "ENOMEM"];

export function placeOf(root: Root, { filesystem, inode }: Directory): Place {
  const { mountPoint, source } = root.mount;
  return { filesystem, inode, pathInFilesystem: root.pathInFilesystem, mountPoint, mountSource: source };
}

const isOn = (place: Place, found: Directory | string | undefined): found is Directory =>
  typeof found === "object" && found.filesystem === place.filesystem;

export const isAt = (place: Place, found: Directory | string | undefined): found is Directory =>
  isOn(place, found) && found.inode === place.inode;

/** Filesystems with no lasting inode identity are the network ones, whose server can go away. */
const openingFor = ({ inode }: Place): { detached: boolean } => ({ detached: inode === "" });

/** The errno, for a path that is no readable directory. */
export const orErrno = (facts: Promise<ProjectFacts>): Promise<ProjectFacts | string> =>
  facts.catch((error: unknown) => {
    const errno = errnoOf(error);
    if (!errno || outOfResources.includes(errno)) throw error;
    return errno;
  });

const replaced = (path: string): Refusal =>
  new Refusal("conflict", `${quote(path)} was just replaced or unmounted`, { path });

export async function locate(opener: Opener, volume: TrackedVolume): Promise<Location> {
  const { paths, place, isUnpublished } = volume.entry;
  for (const path of isUnpublished ? [] : new Set([volume.path, ...paths])) {
    const facts = await orErrno(opener.inspect(path, openingFor(place)));
    if (isAt(place, facts)) return { is: "present", path, facts };
  }

  const mounts = readMounts();
  for (const mount of mounts) {
    // A clone has the same UUID, so the UUID alone does not make another mount this filesystem.
    const sameDevice = place.inode !== "" && mount.source === place.mountSource;
    if (mount.mountPoint !== place.mountPoint && !sameDevice) continue;
    // The driver is about to unmount this one, which an open directory would prevent.
    if (isUnpublished && mount.mountPoint === paths[0]) continue;
    if (!isAtOrBelow(place.pathInFilesystem, mount.root)) continue;
    const path = rebase(place.pathInFilesystem, mount.root, mount.mountPoint);
    const covered = mounts.some(
      ({ mountPoint }) => isAtOrBelow(path, mountPoint) && !isAtOrBelow(mount.mountPoint, mountPoint),
    );
    if (covered || !isOn(place, await inspectBytes(opener, mount.mountPoint))) continue;
    const found = await inspectBytes(opener, path);
    if (isAt(place, found)) return { is: "elsewhere", path: bytesOf(path).toString() };
    if (typeof found === "string" ? missing.includes(found) : isOn(place, found)) {
      return { is: "deleted", mountPoint: bytesOf(mount.mountPoint).toString() };
    }
  }
  const emptiedOn = await mountOfEmptiedProject(opener, volume.entry);
  return emptiedOn ? { is: "deleted", mountPoint: emptiedOn } : { is: "unmounted" };
}

/**
 * A daemon in a container may see a shared disk only through the mounts of other volumes. Any of them can show
 * that the project holds no inode, not even its root, and so that the volume was deleted.
 */
async function mountOfEmptiedProject(
  opener: Opener,
  { paths, place, project, isUnpublished }: Entry,
): Promise<string | undefined> {
  if (!isUnpublished || project?.phase !== "tagged") return undefined;
  const mount = readMounts().find(
    ({ source, mountPoint }) => source === place.mountSource && mountPoint !== paths[0],
  );
  if (!mount) return undefined;
  const path = bytesOf(mount.mountPoint).toString();
  const isEmpty = async ({ handle, facts }: OpenDirectory): Promise<boolean> =>
    isOn(place, facts) &&
    facts.quota.counting &&
    (await quotaAddon().readCounters(handle, [project.id]))[0]?.inodes === 0;
  return (await opener.withDirectory(path, {}, isEmpty).catch(() => false)) ? path : undefined;
}

/** For reading. */
export function withDirectoryOf<T>(
  opener: Opener,
  { path, entry: { place } }: TrackedVolume,
  work: (directory: OpenDirectory, stopper: AbortController) => Promise<T>,
): Promise<T> {
  return opener.withDirectory(path, openingFor(place), (directory, stopper) => {
    if (!isAt(place, directory.facts)) throw replaced(path);
    return work(directory, stopper);
  });
}

export function withRootAt<T>(
  opener: Opener,
  path: string,
  place: Place,
  work: (root: Root, facts: ProjectFacts) => Promise<T>,
): Promise<T> {
  return opener.withRoot(path, {}, async (root) => {
    const facts = root.facts.isDirectory ? await quotaAddon().projectFacts(root.handle) : undefined;
    if (!isAt(place, facts)) throw replaced(path);
    return work(root, facts);
  });
}

/** For a path from the mount table. */
function inspectBytes(opener: Opener, path: string): Promise<ProjectFacts | string> {
  const bytes = bytesOf(path);
  return orErrno(opener.call(bytes.toString(), () => quotaAddon().projectFactsAt("/", [bytes])));
}
