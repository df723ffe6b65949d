// Replacing a volume's mount by a new mount of the same device, and what stands in the way of changing mounts.
import { readFile } from "node:fs/promises";
import { release } from "node:os";
import { remountAddon } from "../native/remount.ts";
import { startsAddon } from "../native/starts.ts";
import type { IdMapping } from "../schema/results.ts";
import { errnoOf, explanationOf, MountLost, Refusal } from "../util/errors.ts";
import { escapeName, quote } from "../util/escape.ts";
import { bytesOf, namesOf, splitPattern } from "../util/paths.ts";
import { mendMount } from "./mount-points.ts";
import { blockFilesystems, contextOf, type Mount, mountHolding, parseMountinfo } from "./mountinfo.ts";

/** The MOUNT_ATTR_ flags of linux/mount.h, by their names in the mount table. */
const mountAttributes: Record<string, number> = {
  ro: 0x1,
  nosuid: 0x2,
  nodev: 0x4,
  noexec: 0x8,
  noatime: 0x10,
  nodiratime: 0x80,
  nosymfollow: 0x200000,
};
const strictAtime = 0x20;

function attributesOf({ options = [] }: Mount): number {
  const atime = options.includes("relatime") || options.includes("noatime") ? 0 : strictAtime;
  return options.reduce((flags, option) => flags | (mountAttributes[option] ?? 0), atime);
}

/** A btrfs mount's root is a path from the top subvolume, so that is the one to mount. */
function optionsOf({ fsType, superOptions }: Mount): string[] {
  const kept = superOptions.filter((option) => !/^(seclabel$|context=|subvol=|subvolid=)/.test(option));
  const unquoted = kept.map((option) => option.replace(/="(.*)"$/s, "=$1"));
  return fsType === "btrfs" ? [...unquoted, "subvolid=5"] : unquoted;
}

const currentMounts = async (): Promise<readonly Mount[]> =>
  parseMountinfo(await readFile("/proc/self/mountinfo", "latin1"));

interface RemountOptions {
  /** The mapping that the mount has now. Without it, a change of context that fails may put it back unmapped. */
  mapping?: IdMapping;
  /** The pod's subPaths, whose labels CRI-O tests in place of the root's. */
  subPaths?: readonly string[];
}

/**
 * Makes the mount at `path`, which has no symlink in it, a plain, unmapped mount of the same directory with
 * this SELinux context or none. This process must hold no descriptor of it. The context is compared as text,
 * so spell it as the policy does. It can change only while nothing else uses the filesystem.
 *
 * After a failure the mount is as it was, unless the error is `MountLost`: then a placeholder file is at `path`, so
 * that no driver takes a bare directory for the volume.
 */
export async function mountAnew(
  path: string,
  context: string | undefined,
  { mapping, subPaths = [] }: RemountOptions = {},
): Promise<void> {
  const refusal = (code: "unsupported" | "conflict", why: string) =>
    new Refusal(code, `${quote(path)} cannot be mounted anew, since ${why}`, { path });
  const mounts = await currentMounts();
  const point = Buffer.from(path).toString("latin1");
  const mount = mountHolding(point, mounts);
  if (mount?.mountPoint !== point) throw refusal("unsupported", "it is not a mount point");
  const oldContext = contextOf(mount);
  if (oldContext === context && !mount.isMapped) return;

  if (!blockFilesystems.has(mount.fsType)) throw refusal("unsupported", notBlock(mount));
  if (mounts.some(({ parentId }) => parentId === mount.id))
    throw refusal("conflict", "it has mounts below it");
  // Where kubelet's directory shows at two paths, so does this mount, and both go at once.
  const lastNames = ({ mountPoint }: Mount): string => namesOf(mountPoint).slice(-3).join("/");
  const other = mounts.find((each) => each.device === mount.device && lastNames(each) !== lastNames(mount));
  if (other && oldContext !== context) {
    throw refusal("conflict", `its filesystem is also mounted at ${quote(bytesOf(other.mountPoint))}`);
  }

  const [major, minor] = mount.device.split(":").map(Number);
  const mounting = remountAddon().mountAnew({
    path: bytesOf(point),
    fsType: mount.fsType,
    source: bytesOf(mount.source),
    major,
    minor,
    root: bytesOf(mount.root),
    options: optionsOf(mount).map(bytesOf),
    attributes: attributesOf(mount),
    isShared: mount.isShared,
    mapping: mount.isMapped ? mapping : undefined,
    oldContext,
    newContext: context,
    subPaths: subPaths.map(namesOf).filter((names) => !names.includes("..")),
  });
  await mounting.catch(async (error: unknown) => {
    throw (await mendMount(path)) === "mounted" ? error : new MountLost(path, error);
  });
}

const notBlock = ({ fsType }: Mount): string =>
  `it is on ${escapeName(fsType)}, and not on XFS, ext4 or btrfs`;

/** Why a mount, as its driver made it, cannot be given a `context=`. The answer can follow "since". */
export function whyNoLabelByMount(mount: Mount, kernel: string = release()): string | undefined {
  if (mount.superOptions.some((option) => /^(|fs|def|root)context=/.test(option))) {
    return "its mount has an SELinux context already";
  }
  if (!blockFilesystems.has(mount.fsType)) return notBlock(mount);
  // The kernel shows this option on these filesystems whenever a policy is loaded.
  if (!mount.superOptions.includes("seclabel")) return "SELinux is off";
  const isSubvolume = mount.superOptions.includes(`subvol=${mount.root}`);
  if (mount.root !== "/" && !isSubvolume) return "it is a directory in a filesystem that others may share";
  // Before that, btrfs took a context only from mount(2).
  if (mount.fsType === "btrfs" && kernel.localeCompare("6.8", "en", { numeric: true }) < 0) {
    return "btrfs needs Linux 6.8 or later for it";
  }
  return undefined;
}

/**
 * A slave sends no mount back to its master. Under OpenShift's kubens, kubelet's own mounts are slaves, and
 * ours are their peers. systemd's sandbox makes mounts that look the same, but that have no peer.
 */
function reachesKubelet({ isSlave, isShared }: Mount): boolean {
  const { INVOCATION_ID, KUBENSMNT } = process.env;
  const isSandboxed = INVOCATION_ID !== undefined && process.ppid === 1 && KUBENSMNT === undefined;
  return !isSlave || (isShared === true && !isSandboxed);
}

const permitChanges =
  "install the drop-in idmap.conf, or set the chart's fastStarts; see docs/fast-starts.md";

const remedies: Record<string, string> = {
  ENOSYS: "use Linux 5.12 or later",
  ENOSPC: "a mapping is a user namespace, so raise the sysctl user.max_user_namespaces",
};

/** Why a mount that this process replaces below these path patterns would stay as it is for pods, if so. */
export async function whyMountsStayPrivate(patterns: readonly string[]): Promise<Refusal | undefined> {
  const mounts = await currentMounts();
  for (const { fixedPrefix } of patterns.map(splitPattern)) {
    const mount = mountHolding(fixedPrefix, mounts);
    if (mount && !reachesKubelet(mount)) {
      const problem = `mounts that this process makes below ${quote(fixedPrefix)} would not reach kubelet`;
      return new Refusal("unsupported", problem, { remedy: permitChanges });
    }
  }
  return undefined;
}

/** Why this process cannot map the mounts below these path patterns, if it cannot. Changes nothing. */
export async function whyMountsCannotBeMapped(patterns: readonly string[]): Promise<Refusal | undefined> {
  try {
    await startsAddon().probeMapping();
  } catch (error) {
    return new Refusal("unsupported", `mounts cannot be mapped (${explanationOf(error)})`, {
      remedy: remedies[errnoOf(error) ?? ""] ?? permitChanges,
    });
  }
  return whyMountsStayPrivate(patterns);
}
