// Opening a root on a dead mount blocks a thread for good. So callers give up after a while, and the opens
// in flight are bounded for each path and each mount: a hung mount costs a few threads and harms no other.
import { Refusal } from "../errors.ts";
import { quote } from "../escape.ts";
import { openRoot, type Root } from "../tree/root.ts";
import type { MountFinder } from "./mount-finder.ts";
import type { Opening } from "./types.ts";
import { Bell, within } from "./waiting.ts";

const patienceMilliseconds = 5000;
/** For callers that retry without end, and would otherwise never get into storage that is merely very slow. */
const longPatienceMilliseconds = 50_000;
const opensPerPath = 2;
const opensPerMount = 8;

interface Attempt {
  path: string;
  overdue: boolean;
}

export class Opener {
  readonly #attempts = new Set<Attempt>();
  readonly #changed = new Bell();

  constructor(private readonly mounts: MountFinder) {}

  /** Opens that are overdue, and still hold a thread. */
  get stuck(): number {
    return [...this.#attempts].filter(({ overdue }) => overdue).length;
  }

  async open(path: string, { trustedPrefix, inode, patient }: Opening): Promise<Root> {
    const open = (): Promise<Root> => openRoot(path, { trustedPrefix });
    const root = await this.attempt(path, open, { patient, discard: (late) => late.close() });
    if (inode === undefined || inode === root.key) return root;
    await root.close();
    throw new Refusal(
      "invalid-request",
      `the daemon sees another inode at ${quote(path)} (${root.key}) than the caller does (${inode}); ` +
        "they are probably in different mount namespaces: name the path as the daemon sees it, from its namespace",
    );
  }

  /** Runs any call that opens `path` within these bounds. `discard` gets a result that came too late. */
  async attempt<T extends object>(
    path: string,
    open: () => Promise<T>,
    { patient, discard }: { patient?: boolean; discard?: (late: T) => unknown } = {},
  ): Promise<T> {
    for (let ahead = this.#inTheWayOf(path); ahead; ahead = this.#inTheWayOf(path)) {
      if (ahead.every(({ overdue }) => overdue)) throw hung(path);
      await this.#changed.wait();
    }
    const attempt: Attempt = { path, overdue: false };
    const opened = open().finally(() => {
      this.#attempts.delete(attempt);
      this.#changed.ring();
    });
    this.#attempts.add(attempt);
    const prompt = await within(patienceMilliseconds, opened);
    if (prompt) return prompt;
    attempt.overdue = true;
    this.#changed.ring();
    const slow = patient && (await within(longPatienceMilliseconds, opened));
    if (slow) return slow;
    opened.then(discard).catch(() => {});
    throw hung(path);
  }

  #inTheWayOf(path: string): Attempt[] | undefined {
    if (this.#attempts.size < opensPerPath) return undefined;
    const attempts = [...this.#attempts];
    const onPath = attempts.filter((other) => other.path === path);
    if (onPath.length >= opensPerPath) return onPath;
    if (attempts.length < opensPerMount) return undefined;
    const mountPoint = this.mounts.mountPointOf(path);
    const onMount = attempts.filter((other) => this.mounts.mountPointOf(other.path) === mountPoint);
    return onMount.length >= opensPerMount ? onMount : undefined;
  }
}

const hung = (path: string): Refusal =>
  new Refusal(
    "busy",
    `the filesystem of ${quote(path)} has not answered for ${patienceMilliseconds / 1000} s; ` +
      "its mount may be hung: check its storage, then try again",
  );
