// Stands in for node:fs: the state directory, kubelet's directories, /proc and /sys. Nothing reaches a real file.
import { current } from "../edges/current.ts";
import { systemError } from "../edges/disk.ts";

export const constants = { O_WRONLY: 1, O_RDWR: 2, O_CREAT: 64, O_APPEND: 1024, O_NOFOLLOW: 131072 };

function textAt(path: string): string | undefined {
  const { kernel } = current;
  if (path === "/proc/self/mountinfo") return kernel.mountinfo();
  if (path === "/proc/self/status") return "CapEff:\t000001ffffffffff\n";
  if (path === "/proc/sys/kernel/random/boot_id") return "boot\n";
  if (path === "/sys/fs/selinux/enforce") return kernel.setting.labelBy && "1";
  return kernel.files.get(path)?.text;
}

export const existsSync = (path: string): boolean =>
  current.kernel.exists(path) || textAt(path) !== undefined;

export function readFileSync(path: string): string {
  const text = textAt(path);
  if (text === undefined) throw systemError("ENOENT", "open");
  return text;
}

/** Only the SELinux policy is asked in this way, and the product does without its answer. */
export function openSync(): never {
  throw systemError("EACCES", "open");
}
export const [readSync, writeSync] = [openSync, openSync];
export function closeSync(): void {}

/** These serve only the taking over of a driver's socket, which no history plays. */
const unplayed = () => current.fail("the daemon has touched a driver's socket");
export const [linkSync, lstatSync, lutimesSync, readlinkSync, renameSync, symlinkSync, unlinkSync] =
  Array(7).fill(unplayed);
