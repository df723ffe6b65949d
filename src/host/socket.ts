import { once } from "node:events";
import {
  chmodSync,
  chownSync,
  closeSync,
  constants,
  lstatSync,
  mkdirSync,
  openSync,
  unlinkSync,
} from "node:fs";
import { connect, type Server } from "node:net";
import { dirname } from "node:path";
import { tryLock } from "../native/service.ts";
import { errnoOf, messageOf, Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";

/** Makes `path` this process's to listen on. A stale socket is removed; a live one, or any other file, is refused. */
export async function lockSocket(path: string): Promise<void> {
  try {
    // The lock settles a race between two starting daemons, which a probe alone cannot.
    if (!lockForLife(`${path}.lock`, 0o755)) throw taken(path);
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

/** Listens with mode 0600, or 0660 for `group`. The socket is never more open than that, not even briefly. */
export async function listenOnSocket(server: Server, path: string, group: number | undefined): Promise<void> {
  try {
    const umask = process.umask(0o177);
    try {
      server.listen({ path, backlog: 1024 });
    } finally {
      process.umask(umask);
    }
    await once(server, "listening");
    if (group !== undefined) chownSync(path, -1, group);
    chmodSync(path, group === undefined ? 0o600 : 0o660);
  } catch (error) {
    server.close();
    throw asRefusal(path, error);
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

/** Takes `file`'s lock for the life of the process, so that even SIGKILL releases it. False if another holds it. */
export function lockForLife(file: string, directoryMode: number): boolean {
  mkdirSync(dirname(file), { recursive: true, mode: directoryMode });
  const fd = openSync(file, constants.O_RDWR | constants.O_CREAT | constants.O_NOFOLLOW, 0o600);
  if (tryLock(fd)) return true;
  closeSync(fd);
  return false;
}
