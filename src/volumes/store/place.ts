// Finds a recorded directory again, and tells one that was deleted from one that is only unmounted.
import { constants } from "node:os";
import { type Directory, describeDirectories, type ProjectFacts, quotaAddon } from "../../native/quota.ts";
import { type Mount, readMounts } from "../../tree/mountinfo.ts";
import { type Root, withRoot } from "../../tree/root.ts";
import { Refusal } from "../../util/errors.ts";
import { quote } from "../../util/escape.ts";
import { bytesOf, isAtOrBelow, rebase } from "../../util/paths.ts";
import type { Entry, Place } from "./record.ts";

export type Whereabouts =
  | { is: "present"; path: string; directory: Directory }
  /** Not at its own path, but in sight through another mount of its filesystem. */
  | { is: "elsewhere"; path: string }
  /** Its filesystem is mounted at `mountPoint`, and no longer holds it. */
  | { is: "gone"; mountPoint: string }
  | { is: "unmounted" };

const { ENOENT, ENOTDIR, ELOOP } = constants.errno;

export function placeOf(root: Root, { filesystem, inode }: Directory): Place {
  const { mountPoint, source } = root.mount;
  return { filesystem, inode, pathInFilesystem: root.pathInFilesystem, mountPoint, mountSource: source };
}

const isOn = (place: Place, found: Directory | number | undefined): found is Directory =>
  typeof found === "object" && found.filesystem === place.filesystem;

export const isAt = (place: Place, found: Directory | number | undefined): found is Directory =>
  isOn(place, found) && found.inode === place.inode;

export async function locate({ paths, place }: Entry, knownMounts?: readonly Mount[]): Promise<Whereabouts> {
  for (const path of paths) {
    const [directory] = await describeDirectories([path]);
    if (isAt(place, directory)) return { is: "present", path, directory };
  }

  const mounts = knownMounts ?? readMounts();
  for (const mount of mounts) {
    // A clone has the same UUID, so the UUID alone does not make another mount this filesystem.
    const sameDevice = place.inode !== "" && mount.source === place.mountSource;
    if (mount.mountPoint !== place.mountPoint && !sameDevice) continue;
    if (!isAtOrBelow(place.pathInFilesystem, mount.root)) continue;
    const path = rebase(place.pathInFilesystem, mount.root, mount.mountPoint);
    const covered = mounts.some(
      ({ mountPoint }) => isAtOrBelow(path, mountPoint) && !isAtOrBelow(mount.mountPoint, mountPoint),
    );
    if (covered) continue;
    const [top, found] = await describeDirectories([mount.mountPoint, path].map(bytesOf));
    if (!isOn(place, top)) continue;
    if (isAt(place, found)) return { is: "elsewhere", path: bytesOf(path).toString() };
    const missing = found === ENOENT || found === ENOTDIR || found === ELOOP;
    if (missing || isOn(place, found))
      return { is: "gone", mountPoint: bytesOf(mount.mountPoint).toString() };
  }
  return { is: "unmounted" };
}

/** Opens a recorded directory. Whatever symlinks its path has gained, it must be the recorded inode. */
export function withRecordedRoot<T>(
  path: string,
  place: Place,
  work: (root: Root, facts: ProjectFacts) => Promise<T>,
): Promise<T> {
  return withRoot(path, async (root) => {
    const facts = root.facts.isDirectory ? await quotaAddon().projectFacts(root.handle) : undefined;
    if (!isAt(place, facts)) throw new Refusal("conflict", `${quote(path)} was just replaced or unmounted`);
    return work(root, facts);
  });
}
