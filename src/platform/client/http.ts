import { lstat, realpath } from "node:fs/promises";
import { resolve } from "node:path";
import { inodeHeader, noInode } from "../schema/http.ts";
import { errnoOf, messageOf, Refusal, type RefusalCode, refusalKinds } from "../util/errors.ts";
import { quote } from "../util/escape.ts";

interface CallOptions {
  body?: unknown;
  query?: Record<string, string | number | boolean | undefined>;
  signal?: AbortSignal;
  /** The request's path. The daemon then refuses if it sees another inode there than this process does. */
  samePath?: string;
  /** Give up on a daemon that stays silent this long. Default: wait for ever. */
  patienceSeconds?: number;
  /** Statuses from 400 up that carry an answer, not a refusal. */
  answers?: number[];
}

interface Answer {
  status: number;
  text: string;
}

/** `sun_path` holds no more, and libuv would silently connect to a shorter name. */
const maxSocketBytes = 107;

/** Asks the daemon and returns its JSON answer. Throws a `Refusal`, or the signal's reason once aborted. */
export async function callDaemon<T>(
  socket: string,
  method: string,
  route: string,
  options: CallOptions = {},
): Promise<T> {
  if (Buffer.byteLength(socket) > maxSocketBytes) {
    throw new Refusal(
      "invalid-request",
      `the socket's path ${quote(socket)} exceeds ${maxSocketBytes} bytes`,
    );
  }
  const headers: Record<string, string> = {};
  if (options.body !== undefined) headers["content-type"] = "application/json";
  const inode = options.samePath && (await inodeAt(options.samePath));
  if (inode) headers[inodeHeader] = inode;

  let answer: Answer;
  try {
    answer = await send(socket, method, route + queryString(options.query), headers, options);
  } catch (error) {
    options.signal?.throwIfAborted();
    throw unreachable(socket, error);
  }
  return decode<T>(socket, answer, options.answers);
}

/** A path that this process may not look at is left for the daemon to judge. */
async function inodeAt(path: string): Promise<string | undefined> {
  try {
    const { dev, ino } = await lstat(path, { bigint: true });
    return `${dev}:${ino}`;
  } catch (error) {
    return errnoOf(error) === "ENOENT" ? noInode : undefined;
  }
}

function queryString(query: CallOptions["query"] = {}): string {
  const given = Object.entries(query).filter(([, value]) => value !== undefined);
  const text = new URLSearchParams(
    given.map(([key, value]): [string, string] => [key, `${value}`]),
  ).toString();
  return text && `?${text}`;
}

async function send(
  socketPath: string,
  method: string,
  path: string,
  headers: Record<string, string>,
  { body, signal, patienceSeconds = 0 }: CallOptions,
): Promise<Answer> {
  // Loaded late: commands that never ask the daemon should not pay for it.
  const { request } = await import("node:http");
  return new Promise((resolve, reject) => {
    const outgoing = request({ socketPath, method, path, headers, signal, agent: false }, (response) => {
      const chunks: Buffer[] = [];
      response.on("data", (chunk: Buffer) => chunks.push(chunk));
      response.on("error", reject);
      response.on("end", () => {
        resolve({ status: response.statusCode ?? 0, text: Buffer.concat(chunks).toString() });
      });
    });
    outgoing.setTimeout(patienceSeconds * 1000, () =>
      outgoing.destroy(new Error(`silent for ${patienceSeconds} s`)),
    );
    outgoing.on("error", reject).end(body === undefined ? undefined : JSON.stringify(body));
  });
}

function decode<T>(socket: string, { status, text }: Answer, answers: number[] = []): T {
  let value: T & { error?: { code?: string; message?: string } };
  try {
    value = JSON.parse(text);
  } catch {
    throw new Refusal("unavailable", `${quote(socket)} answered ${status} without JSON`, {
      remedy: "is it volready's socket?",
    });
  }
  if (status < 400 || answers.includes(status)) return value;
  const { code = "", message = `the daemon answered ${status}` } = value?.error ?? {};
  throw Object.hasOwn(refusalKinds, code) ? new Refusal(code as RefusalCode, message) : new Error(message);
}

function unreachable(socket: string, error: unknown): Refusal {
  const code = errnoOf(error);
  switch (code) {
    case "EACCES":
    case "EPERM":
      return new Refusal("forbidden-path", `no permission to use ${quote(socket)}`, {
        remedy: "run as root, or join the daemon's socketGroup",
      });
    case "EAGAIN":
      return new Refusal("busy", `the daemon at ${quote(socket)} takes no more connections`, {
        remedy: "try again",
      });
    case "ECONNRESET":
    case "EPIPE":
      return new Refusal("unavailable", `the daemon at ${quote(socket)} went away before it answered`, {
        remedy: "try again",
      });
    default:
      return new Refusal(
        "unavailable",
        `no daemon answers at ${quote(socket)} (${code ?? messageOf(error)})`,
        { remedy: "start it (systemctl start volready), or name its socket with --socket" },
      );
  }
}

/** Spells `path` for a process with another working directory, naming what the kernel would find here. */
export async function pathForDaemon(path: string): Promise<string> {
  // Resolving an empty path would name the working directory. It is left to be refused.
  if (path === "") return path;
  const names = path.split("/");
  const afterDots = names.lastIndexOf("..") + 1;
  if (afterDots === 0) return resolve(path);
  // After a symlink, ".." leads elsewhere than its spelling suggests.
  const head = await realpath(names.slice(0, afterDots).join("/")).catch(() => undefined);
  if (head) return resolve(head, ...names.slice(afterDots));
  return path.startsWith("/") ? path : `${process.cwd()}/${path}`;
}
