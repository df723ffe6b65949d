// The one way to touch a volume's path. It guards against two things.
//
// A call on a dead mount blocks its thread for good. So callers give up after a while, and the calls in flight
// are bounded for each path and each mount: a hung mount costs a few threads and harms no other.
//
// An open root keeps its mount busy. So every use is on record, and `release` ends them before an unmount.
// Reads that nobody waits for can be `detached`: on network storage they then hold only a clone of the mount.
import { engine, type RootHandle } from "../native/engine.ts";
import { type ProjectFacts, quotaAddon } from "../native/quota.ts";
import { Condition, waitAtMost, within } from "../util/async.ts";
import { groupBy } from "../util/collections.ts";
import { isRefusal, Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { absolutePath, isAtOrBelow } from "../util/paths.ts";
import { MountFinder } from "./mount-finder.ts";
import { openRoot, type Root, splitByTrust } from "./root.ts";

const usualPatienceMs = 5000;
/** For callers that retry without end, and would otherwise never get into storage that is merely very slow. */
const longPatienceMs = 50_000;
/** How long an unmount waits for a detached use, which cannot make it fail. */
const detachedPatienceMs = 2000;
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

interface DirectoryOpening extends Pick<Opening, "trustedPrefix"> {
  detached?: boolean;
}

/** Much cheaper than a `Root`, since it knows nothing of mounts or of unfinished jobs. */
export interface OpenDirectory {
  handle: RootHandle;
  facts: ProjectFacts;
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
  detached?: boolean;
}

interface Call {
  /** Absent if it is about many paths, or its mount has been released. It is then in nobody's way. */
  use?: Use;
  mountPoint?: string;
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

  /** `patterns` are those of allowedPaths and discover, whose fixed prefixes may hold symlinks. */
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
      root = await this.#bounded(use, open, { patient, discard: (late) => late.close() });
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

  /** Rejects with a system error, or with `busy`. */
  withDirectory<T>(
    path: string,
    { trustedPrefix, detached }: DirectoryOpening,
    work: (directory: OpenDirectory, stopper: AbortController) => Promise<T>,
  ): Promise<T> {
    return this.#during(path, detached, async (use) => {
      const { prefix, names } = splitByTrust(path, trustedPrefix);
      const close = ({ handle }: OpenDirectory): Promise<void> => engine().closeRoot(handle);
      const open = (): Promise<OpenDirectory> => quotaAddon().openDirectory(prefix, names, detached);
      const directory = await this.#bounded(use, open, { discard: close });
      try {
        use.stopper.signal.throwIfAborted();
        return await work(directory, use.stopper);
      } finally {
        await close(directory);
      }
    });
  }

  /** The facts of `withDirectory`, in one call of the addon. */
  inspect(path: string, { trustedPrefix, detached }: DirectoryOpening = {}): Promise<ProjectFacts> {
    return this.#during(path, detached, (use) => {
      const { prefix, names } = splitByTrust(path, trustedPrefix);
      return this.#bounded(use, () => quotaAddon().projectFactsAt(prefix, names, detached));
    });
  }

  /** The same guards for any call of the addon that opens `path`, and closes it again, by itself. */
  call<T extends object>(path: string, call: () => Promise<T>): Promise<T> {
    return this.#during(path, false, (use) => this.#bounded(use, call));
  }

  /** One such call for many paths. If it hangs, each is tried alone; those that hang then give no result. */
  async callForEach<T>(paths: string[], call: (paths: string[]) => Promise<T[]>): Promise<Map<string, T>> {
    const results = new Map<string, T>();
    const ask = async (some: string[], use?: Use): Promise<boolean> => {
      try {
        const answers = await this.#bounded(use, () => call(some));
        for (const [at, answer] of answers.entries()) results.set(some[at] ?? "", answer);
        return true;
      } catch (error) {
        if (isRefusal(error, "busy", "unavailable")) return false;
        throw error;
      }
    };
    const stuck = [...this.#calls].filter(({ overdue }) => overdue);
    const stuckPaths = new Set(stuck.map(({ use }) => use?.path));
    const stuckOn = groupBy(stuck, ({ mountPoint }) => mountPoint);
    const isStuck = (path: string): boolean =>
      stuckPaths.has(path) || (stuckOn.get(this.#mounts.mountPointOf(path))?.length ?? 0) >= callsPerMount;
    const hopeful = stuck.length > 0 ? paths.filter((path) => !isStuck(path)) : paths;
    if (this.#stopping || hopeful.length === 0 || (await ask(hopeful))) return results;

    const askAlone = (path: string): Promise<boolean> => this.#during(path, false, (use) => ask([path], use));
    const byMount = groupBy(hopeful, (path) => this.#mounts.mountPointOf(path));
    await Promise.all(
      Array.from(byMount.values(), async (rest) => {
        while (rest.length > 0 && !this.#stopping)
          await Promise.all(rest.splice(0, callsPerMount).map(askAlone));
      }),
    );
    return results;
  }

  /** For work of many steps on `path`, which `release` must end and wait for as a whole. */
  use<T>(path: string, work: (stopper: AbortController) => Promise<T>): Promise<T> {
    return this.#during(path, false, ({ stopper }) => work(stopper));
  }

  /** Aborts all use of roots at or below `path`, and waits for their descriptors to close. */
  async release(path: string, reason: Refusal): Promise<void> {
    const top = absolutePath(path);
    const uses = [...this.#uses].filter((use) => isAtOrBelow(use.path, top));
    for (const { stopper } of uses) stopper.abort(reason);
    const ended = async (some: Use[]): Promise<void> => {
      while (some.some((use) => this.#uses.has(use))) await this.#useEnded.wait();
    };
    const detached = uses.filter((use) => use.detached);
    await Promise.all([
      ended(uses.filter((use) => !use.detached)),
      waitAtMost(detachedPatienceMs, ended(detached)),
    ]);

    // What still hangs belongs to a mount that is about to go, not to whatever comes to this path next.
    for (const use of detached) this.#endUse(use);
    for (const call of this.#calls) {
      if (call.use?.detached && isAtOrBelow(call.use.path, top)) call.use = call.mountPoint = undefined;
    }
    this.#callChanged.notify();
  }

  /** Releases everything, and opens no more. */
  stop(reason: Refusal): Promise<void> {
    this.#stopping = reason;
    return this.release("/", reason);
  }

  async #during<T>(path: string, detached: boolean | undefined, work: (use: Use) => Promise<T>): Promise<T> {
    const use = this.#beginUse(path, detached);
    try {
      return await work(use);
    } finally {
      this.#endUse(use);
    }
  }

  #beginUse(path: string, detached?: boolean): Use {
    if (this.#stopping) throw this.#stopping;
    const use = { path: absolutePath(path), stopper: new AbortController(), detached };
    this.#uses.add(use);
    return use;
  }

  #endUse(use: Use): void {
    this.#uses.delete(use);
    this.#useEnded.notify();
  }

  /** `discard` gets a result that came too late. */
  async #bounded<T extends object>(
    use: Use | undefined,
    start: () => Promise<T>,
    { patient, discard }: { patient?: boolean; discard?: (late: T) => unknown } = {},
  ): Promise<T> {
    const path = use?.path ?? "/";
    for (let ahead = use && this.#inTheWayOf(path); ahead; ahead = this.#inTheWayOf(path)) {
      if (ahead.every(({ overdue }) => overdue)) throw hung(path);
      await this.#callChanged.wait();
      use?.stopper.signal.throwIfAborted();
    }
    const call: Call = { use, overdue: false };
    const answered = start().finally(() => {
      this.#calls.delete(call);
      this.#callChanged.notify();
    });
    this.#calls.add(call);
    const prompt = await within(this.#patienceMs, answered);
    if (prompt) return prompt;
    call.overdue = true;
    // Noted now: a new mount is known by this time, and after a forced unmount its path lies on the mount above.
    const mountPoint = call.use && this.#mounts.mountPointOf(call.use.path);
    if (mountPoint && mountPoint.length > (call.mountPoint?.length ?? 0)) call.mountPoint = mountPoint;
    this.#callChanged.notify();
    const slow = patient && (await within(longPatienceMs, answered));
    if (slow) return slow;
    answered.then(discard).catch(() => {});
    throw hung(path);
  }

  #inTheWayOf(path: string): Call[] | undefined {
    // With endless patience no call becomes overdue, so one that waited behind a hung call would wait for good.
    if (this.#calls.size < callsPerPath || !Number.isFinite(this.#patienceMs)) return undefined;
    const calls = [...this.#calls];
    const onPath = calls.filter((other) => other.use?.path === path);
    if (onPath.length >= callsPerPath) return onPath;
    if (calls.length < callsPerMount) return undefined;
    const mountPoint = this.#mounts.mountPointOf(path);
    const onMount = calls.filter((other) => this.#mountPointOf(other) === mountPoint);
    return onMount.length >= callsPerMount ? onMount : undefined;
  }

  #mountPointOf(call: Call): string | undefined {
    call.mountPoint ??= call.use && this.#mounts.mountPointOf(call.use.path);
    return call.mountPoint;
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
