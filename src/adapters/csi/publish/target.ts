// What a driver has really put at a target, which is not always what the request says.
import { once } from "node:events";
import { lstat, readFile } from "node:fs/promises";
import { connect } from "node:net";
import type { Services } from "../../../core/services/services.ts";
import { peerCredentials } from "../../../platform/native/service.ts";
import { isMountPoint, mountAt } from "../../../platform/tree/mount-points.ts";
import { parseMountinfo } from "../../../platform/tree/mountinfo.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import { absolutePath } from "../../../platform/util/paths.ts";
import { type Answer, type Call, tryAgain, withinCall } from "../upstream.ts";

const releaseMs = 60_000;

/** `out-of-sight`: the driver has a mount there, and this process does not see it. */
export async function kindOfTarget(
  path: string,
  driverSocket: string,
): Promise<"tree" | "symlink" | "out-of-sight"> {
  if (await isMountPoint(path)) return "tree";
  if (await driverHasMountAt(path, driverSocket)) return "out-of-sight";
  return (await lstat(path).catch(() => undefined))?.isSymbolicLink() ? "symlink" : "tree";
}

/** Whether the mount at `path` is of a block device, whose disk may be moved to another node once it is unmounted. */
async function isOnBlockDevice(path: string): Promise<boolean> {
  const { source = "", fsType = "" } = (await mountAt(path)) ?? {};
  return (source.startsWith("/dev/") || fsType === "zfs") && !fsType.startsWith("fuse");
}

/** Waits for `released`, and says what to answer if the driver must not unmount `path` yet. */
export async function whileStillInUse(
  call: Call,
  path: string,
  released: Promise<unknown>,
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
