// The one way to touch a volume's path. It guards against two things.
//
// A call on a dead mount blocks its thread for good. So callers give up after a while, and the calls in flight
// are bounded for each path and each mount: a hung mount costs a few threads and harms no other.
//
// An open root keeps its mount busy. So every use is on record, and `release` ends them before an unmount.
import { Condition, within } from "../util/async.ts";
import { Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { absolutePath, isAtOrBelow } from "../util/paths.ts";
import { MountFinder } from "./mount-finder.ts";
import { openRoot, type Root } from "./root.ts";

const usualPatienceMs = 5000;
/** For callers that retry without end, and would otherwise never get into storage that is merely very slow. */
const longPatienceMs = 50_000;
const callsPerPath = 2;
const callsPerMount = 8;

export interface Opening {
  /** The leading part of the path that may hold symlinks. Default: all but the last name. */
  trustedPrefix?: string;
  /** "DEV:INO" that the caller sees at the path. Any other inode is refused. */
  inode?: string;
  /** Wait much longer for a slow filesystem to open the root. */
  patient?: boolean;
}

export interface OpenRoot {
  root: Root;
  /** Aborted when the mount is about to go, or the daemon stops. */
  stopper: AbortController;
  close(): Promise<void>;
}

interface Use {
  path: string;
  stopper: AbortController;
}

interface Call {
  path: string;
  overdue: boolean;
}

export class Opener {
  readonly #mounts: MountFinder;
  readonly #patienceMs: number;
  readonly #uses = new Set<Use>();
  readonly #useEnded = new Condition();
  readonly #calls = new Set<Call>();
  readonly #callChanged = new Condition();
  #stopping: Refusal | undefined;

  /** `patterns` are those of allowedPaths, whose fixed prefixes may hold symlinks. */
  constructor({
    patterns = [],
    patienceMs = usualPatienceMs,
  }: { patterns?: string[]; patienceMs?: number } = {}) {
    this.#mounts = new MountFinder(patterns);
    this.#patienceMs = patienceMs;
  }

  /** Calls that are overdue, and still hold a thread. */
  get stuck(): number {
    return [...this.#calls].filter(({ overdue }) => overdue).length;
  }

  /** Throws a `Refusal`; `busy` for a mount that does not answer. The caller must close the result. */
  async open(path: string, { trustedPrefix, inode, patient }: Opening): Promise<OpenRoot> {
    const use = this.#beginUse(path);
    let root: Root | undefined;
    const close = async (): Promise<void> => {
      try {
        await root?.close();
      } finally {
        this.#endUse(use);
      }
    };
    try {
      const open = (): Promise<Root> => openRoot(path, { trustedPrefix });
      root = await this.#bounded(path, open, { patient, discard: (late) => late.close() });
      if (inode !== undefined && inode !== root.key) throw anotherInode(path, root.key, inode);
      use.stopper.signal.throwIfAborted();
      return { root, stopper: use.stopper, close };
    } catch (error) {
      await close();
      throw error;
    }
  }

  async withRoot<T>(
    path: string,
    opening: Opening,
    work: (root: Root, stopper: AbortController) => Promise<T>,
  ): Promise<T> {
    const { root, stopper, close } = await this.open(path, opening);
    try {
      return await work(root, stopper);
    } finally {
      await close();
    }
  }

  /** The same guards for one call of the addon that opens `path`, and closes it again, by itself. */
  async call<T extends object>(path: string, call: () => Promise<T>): Promise<T> {
    const use = this.#beginUse(path);
    try {
      return await this.#bounded(path, call);
    } finally {
      this.#endUse(use);
    }
  }

  /** Aborts all use of roots at or below `path`, and waits for their descriptors to close. */
  async release(path: string, reason: Refusal): Promise<void> {
    const top = absolutePath(path);
    const uses = [...this.#uses].filter((use) => isAtOrBelow(use.path, top));
    for (const { stopper } of uses) stopper.abort(reason);
    while (uses.some((use) => this.#uses.has(use))) await this.#useEnded.wait();
  }

  /** Releases everything, and opens no more. */
  stop(reason: Refusal): Promise<void> {
    this.#stopping = reason;
    return this.release("/", reason);
  }

  #beginUse(path: string): Use {
    if (this.#stopping) throw this.#stopping;
    const use = { path: absolutePath(path), stopper: new AbortController() };
    this.#uses.add(use);
    return use;
  }

  #endUse(use: Use): void {
    this.#uses.delete(use);
    this.#useEnded.notify();
  }

  /** `discard` gets a result that came too late. */
  async #bounded<T extends object>(
    path: string,
    start: () => Promise<T>,
    { patient, discard }: { patient?: boolean; discard?: (late: T) => unknown } = {},
  ): Promise<T> {
    for (let ahead = this.#inTheWayOf(path); ahead; ahead = this.#inTheWayOf(path)) {
      if (ahead.every(({ overdue }) => overdue)) throw hung(path);
      await this.#callChanged.wait();
    }
    const call: Call = { path, overdue: false };
    const answered = start().finally(() => {
      this.#calls.delete(call);
      this.#callChanged.notify();
    });
    this.#calls.add(call);
    const prompt = await within(this.#patienceMs, answered);
    if (prompt) return prompt;
    call.overdue = true;
    this.#callChanged.notify();
    const slow = patient && (await within(longPatienceMs, answered));
    if (slow) return slow;
    answered.then(discard).catch(() => {});
    throw hung(path);
  }

  #inTheWayOf(path: string): Call[] | undefined {
    if (this.#calls.size < callsPerPath) return undefined;
    const calls = [...this.#calls];
    const onPath = calls.filter((other) => other.path === path);
    if (onPath.length >= callsPerPath) return onPath;
    if (calls.length < callsPerMount) return undefined;
    const mountPoint = this.#mounts.mountPointOf(path);
    const onMount = calls.filter((other) => this.#mounts.mountPointOf(other.path) === mountPoint);
    return onMount.length >= callsPerMount ? onMount : undefined;
  }
}

const anotherInode = (path: string, ours: string, theirs: string): Refusal =>
  new Refusal(
    "invalid-request",
    `the daemon sees another inode at ${quote(path)} (${ours}) than the caller does (${theirs})`,
    {
      path,
      remedy:
        "they are probably in different mount namespaces: name the path as the daemon sees it, from its namespace",
    },
  );

const hung = (path: string): Refusal =>
  new Refusal("busy", `the filesystem of ${quote(path)} has not answered for ${usualPatienceMs / 1000} s`, {
    path,
    remedy: "its mount may be hung: check its storage, then try again",
  });
