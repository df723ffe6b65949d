import { closeSync, constants, mkdirSync, openSync } from "node:fs";
import { dirname } from "node:path";
import { tryLock } from "../native/service.ts";

/** Takes `file`'s lock for the life of the process, so that even SIGKILL releases it. False if another holds it. */
export function lockForLife(file: string, directoryMode: number): boolean {
  mkdirSync(dirname(file), { recursive: true, mode: directoryMode });
  const fd = openSync(file, constants.O_RDWR | constants.O_CREAT | constants.O_NOFOLLOW, 0o600);
  if (tryLock(fd)) return true;
  closeSync(fd);
  return false;
}
