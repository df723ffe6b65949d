// What a driver has really put at a target, which is not always what the request says.
import { once } from "node:events";
import { lchown, lstat, readFile } from "node:fs/promises";
import { connect } from "node:net";
import { basename, dirname, join } from "node:path";
import type { Services } from "../../../core/services/services.ts";
import { mountTable } from "../../../platform/native/mounts.ts";
import { peerCredentials } from "../../../platform/native/service.ts";
import { contextOf, mountHolding, parseMountinfo, readMounts } from "../../../platform/tree/mountinfo.ts";
import { isRefusal } from "../../../platform/util/errors.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import { absolutePath } from "../../../platform/util/paths.ts";
import { type Answer, type Call, tryAgain, withinCall } from "../upstream.ts";

const releaseMs = 60_000;

export type Target =
  | { is: "symlink" }
  /** The driver has a mount there, and this process does not see it. */
  | { is: "out-of-sight" }
  | { is: "open"; isMount: boolean; gid: number; readOnly: boolean; context?: string };

/** Throws a `Refusal` where the target cannot be opened. */
export async function inspectTarget(
  { opener, allowedPaths }: Pick<Services, "opener" | "allowedPaths">,
  path: string,
  driverSocket: string,
): Promise<Target> {
  const opening = { ...allowedPaths.admit(path), patient: true };
  try {
    const target = await opener.withRoot(path, opening, async ({ facts, mount }) => ({
      is: "open" as const,
      isMount: facts.isMountRoot,
      gid: facts.gid,
      readOnly: facts.readOnly,
      context: contextOf(mount),
    }));
    return target.isMount || !(await driverHasMountAt(path, driverSocket)) ? target : { is: "out-of-sight" };
  } catch (error) {
    if (isRefusal(error, "invalid-request") && (await lstat(path)).isSymbolicLink()) return { is: "symlink" };
    if (isRefusal(error, "not-found") && (await driverHasMountAt(path, driverSocket)))
      return { is: "out-of-sight" };
    throw error;
  }
}

/** Where the mount table would list `path`. The path itself is not touched, since its mount may be hung. */
async function listedPathOf(path: string): Promise<string> {
  const [directory = dirname(path)] = await mountTable().resolveLinks([dirname(absolutePath(path))]);
  return join(directory.toString(), basename(path));
}

export async function isMountPoint(path: string): Promise<boolean> {
  const listed = await listedPathOf(path);
  return mountTable().mountPointOf(listed) === listed;
}

/** Whether the mount at `path` is of a block device, whose disk may be moved to another node once it is unmounted. */
async function isOnBlockDevice(path: string): Promise<boolean> {
  const mount = mountHolding(Buffer.from(await listedPathOf(path)).toString("latin1"), readMounts());
  return (
    mount !== undefined &&
    (mount.source.startsWith("/dev/") || mount.fsType === "zfs") &&
    !mount.fsType.startsWith("fuse")
  );
}

/** Waits for `released`, and says what to answer if the driver must not unmount `path` yet. */
export async function whileStillInUse(
  call: Call,
  path: string,
  released: Promise<void>,
  log: Services["log"],
): Promise<Answer | undefined> {
  if (
    await withinCall(
      call,
      releaseMs,
      released.then(() => true),
    )
  )
    return undefined;
  // Some drivers unmount a busy mount lazily, and then let its disk move to another node while we still write.
  if (await isOnBlockDevice(path))
    return tryAgain("a walk of the volume has been told to stop, and has not yet");
  // Only the driver's forced unmount can end a call that hangs on a dead server.
  log.warn({ path: escapeName(path) }, "unmounting a volume whose calls hang");
  return undefined;
}

/** kubelet's walkDeep starts with lstat, so the link gets the group and nothing behind it does. */
export const regroupSymlink = (path: string, group: number): Promise<void> => lchown(path, -1, group);

/** False also where the driver's process is out of sight, in another PID namespace. */
async function driverHasMountAt(path: string, driverSocket: string): Promise<boolean> {
  const connection = connect(driverSocket);
  try {
    await once(connection, "connect");
    const table = await readFile(`/proc/${peerCredentials(connection)?.pid}/mountinfo`, "latin1");
    const mountPoint = Buffer.from(absolutePath(path)).toString("latin1");
    return parseMountinfo(table).some((mount) => mount.mountPoint === mountPoint);
  } catch {
    return false;
  } finally {
    connection.destroy();
  }
}
