// Which endpoints the daemon may have taken over, so that others can hand them back without asking anyone.
// They are kept in kubelet's directory, which outlives the daemon's pod and which the guard sees anyway.
import { existsSync, mkdirSync, readdirSync, rmdirSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { LockFile } from "../../platform/host/lock.ts";
import { errnoOf } from "../../platform/util/errors.ts";
import { DriverSocket, remove } from "./driver-socket.ts";

/** An empty file, named for the endpoint. The daemon locks it for as long as it serves that endpoint. */
export class AttachRecord {
  readonly socket: DriverSocket;
  readonly lock: LockFile;

  constructor(directory: string, endpoint: string) {
    this.socket = new DriverSocket(endpoint);
    this.lock = new LockFile(join(directory, encodeURIComponent(endpoint)), 0o700);
  }

  /** Removes every trace, unless the endpoint is attached or another process holds the record. */
  clear(): void {
    if (!this.lock.hold()) return;
    try {
      if (this.socket.isAttached) return;
      this.socket.tidy();
      remove(this.lock.path);
    } finally {
      this.lock.release();
    }
  }
}

export class AttachRecords {
  readonly #directory: string;
  readonly #detachRequest: string;

  constructor(kubeletDir: string) {
    this.#directory = join(kubeletDir, "volready", "endpoints-v1");
    this.#detachRequest = join(kubeletDir, "volready", "detached");
  }

  of(endpoint: string): AttachRecord {
    return new AttachRecord(this.#directory, endpoint);
  }

  all(): AttachRecord[] {
    try {
      const names = readdirSync(this.#directory).filter((name) => name.startsWith("%2F"));
      return names.map((name) => this.of(decodeURIComponent(name)));
    } catch (error) {
      if (errnoOf(error) === "ENOENT") return [];
      throw error;
    }
  }

  /** Set by `volready detach`, and cleared by the daemon's next start or reload. */
  get detachRequested(): boolean {
    return existsSync(this.#detachRequest);
  }

  set detachRequested(requested: boolean) {
    if (requested) {
      mkdirSync(dirname(this.#detachRequest), { recursive: true, mode: 0o700 });
      writeFileSync(this.#detachRequest, "");
    } else if (this.detachRequested) {
      remove(this.#detachRequest);
    }
  }

  removeIfEmpty(): void {
    try {
      for (const directory of [this.#directory, dirname(this.#directory)]) rmdirSync(directory);
    } catch {
      // Still in use, or never made.
    }
  }
}
