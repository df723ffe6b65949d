import { closeSync, constants, fstatSync, lstatSync, mkdirSync, openSync } from "node:fs";
import { dirname } from "node:path";
import { tryLock } from "../native/service.ts";

/** An exclusive flock(2), which even SIGKILL releases. */
export class LockFile {
  readonly #directoryMode: number;
  #fd: number | undefined;

  constructor(
    readonly path: string,
    directoryMode: number,
  ) {
    this.#directoryMode = directoryMode;
  }

  /** Takes the lock, or takes it again if its file was deleted. False if another holds it. */
  hold(): boolean {
    if (this.#isInPlace()) return true;
    this.release();
    mkdirSync(dirname(this.path), { recursive: true, mode: this.#directoryMode });
    this.#fd = openSync(this.path, constants.O_RDWR | constants.O_CREAT | constants.O_NOFOLLOW, 0o600);
    if (tryLock(this.#fd) && this.#isInPlace()) return true;
    this.release();
    return false;
  }

  release(): void {
    if (this.#fd !== undefined) closeSync(this.#fd);
    this.#fd = undefined;
  }

  #isInPlace(): boolean {
    if (this.#fd === undefined) return false;
    return lstatSync(this.path, { throwIfNoEntry: false })?.ino === fstatSync(this.#fd).ino;
  }
}
