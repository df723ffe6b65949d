import { once } from "node:events";
import { chmodSync, chownSync, lstatSync, unlinkSync } from "node:fs";
import { connect, type Server } from "node:net";
import { errnoOf, messageOf, Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { LockFile } from "./lock.ts";

export interface SocketAccess {
  mode: number;
  uid?: number;
  gid?: number;
}

export const ownerOnly: SocketAccess = { mode: 0o600 };

/** The path of a Unix socket that this process serves. Others may delete it: Longhorn empties its directory. */
export class SocketFile {
  readonly #lock: LockFile;
  #inode: bigint | undefined;

  constructor(
    readonly path: string,
    lock: LockFile = new LockFile(`${path}.lock`, 0o755),
  ) {
    this.#lock = lock;
  }

  /** Whether a dial of the path still reaches this process. */
  get isInPlace(): boolean {
    try {
      return lstatSync(this.path, { bigint: true }).ino === this.#inode;
    } catch {
      return false;
    }
  }

  /** Makes the path this process's to listen on. A stale socket is removed; a live one, or any other file, is refused. */
  async claim(): Promise<void> {
    const { path } = this;
    try {
      // The lock settles a race between two starting daemons, which a probe alone cannot.
      if (!this.#lock.hold()) throw taken(path);
      const found = lstatSync(path, { throwIfNoEntry: false });
      if (!found) return;
      if (!found.isSocket()) {
        throw new Refusal("invalid-request", `${quote(path)} exists and is no socket`, {
          path,
          remedy: "remove it, or name another socket",
        });
      }
      if (await isLive(path)) throw taken(path);
      unlinkSync(path);
    } catch (error) {
      throw asRefusal(path, error);
    }
  }

  /**
   * Listens, unless it does already; open connections stay. The socket is never more open than `access`, not
   * even briefly. Resolves with whether it had to.
   */
  async listen(server: Server, { mode, uid = -1, gid = -1 }: SocketAccess): Promise<boolean> {
    if (server.listening && this.isInPlace) return false;
    await this.claim();
    const { path } = this;
    // libuv unlinks the path as it closes, so the old listener must go first.
    this.close(server);
    try {
      const umask = process.umask(0o177);
      try {
        server.listen({ path, backlog: 1024 });
      } finally {
        process.umask(umask);
      }
      await once(server, "listening");
      if (uid !== -1 || gid !== -1) chownSync(path, uid, gid);
      chmodSync(path, mode);
      this.#inode = lstatSync(path, { bigint: true }).ino;
      return true;
    } catch (error) {
      this.close(server);
      throw asRefusal(path, error);
    }
  }

  /** Takes no more connections, and removes the socket. */
  close(server: Server): void {
    if (server.listening) server.close();
    this.#inode = undefined;
  }

  unlock(): void {
    this.#lock.release();
  }
}

async function isLive(path: string): Promise<boolean> {
  const probe = connect(path);
  try {
    await once(probe, "connect");
    return true;
  } catch (error) {
    if (errnoOf(error) === "ECONNREFUSED") return false;
    if (errnoOf(error) === "EAGAIN") return true;
    throw error;
  } finally {
    probe.destroy();
  }
}

const taken = (path: string): Refusal =>
  new Refusal("conflict", `a daemon is already running on ${quote(path)}`, {
    path,
    remedy: "stop it, or name another socket",
  });

function asRefusal(path: string, error: unknown): Refusal {
  if (error instanceof Refusal) return error;
  return new Refusal(
    "invalid-request",
    `cannot listen on ${quote(path)} (${errnoOf(error) ?? messageOf(error)})`,
    { path, remedy: "run as root, or name another socket" },
  );
}
