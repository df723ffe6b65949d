// Tracks the directories that match one pattern of `discover`. It polls: pods come and go under several levels of
// wildcards, where watches would be many and could miss one. The scan releases those that have gone.
import { basename, dirname, join } from "node:path";
import { quotaAddon } from "../../../platform/native/quota.ts";
import { waitAtMost } from "../../../platform/util/async.ts";
import { messageOf } from "../../../platform/util/errors.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import { matchesName, splitPattern } from "../../../platform/util/paths.ts";
import type { Tracking } from "../context.ts";
import { daemonCaller } from "../steps/reconcile.ts";
import type { Tracker } from "../tracker.ts";

const mostAtOnce = 4;
/** A volume that takes longer is large, or hangs. It goes on beside the next. */
const turnMilliseconds = 10_000;
const retryMilliseconds = 60_000;

export class Discovery {
  readonly #tracking: Tracking;
  readonly #pattern: { fixedPrefix: string; globs: string[] };
  readonly #tracker: Pick<Tracker, "track">;
  /** The paths that are being tracked just now, or were refused. */
  readonly #tried = new Map<string, { cause?: string; retryAt: number }>();
  #waiting: string[] = [];
  #workers = 0;

  constructor(pattern: string, tracking: Tracking, tracker: Pick<Tracker, "track">) {
    this.#pattern = splitPattern(pattern);
    this.#tracking = tracking;
    this.#tracker = tracker;
  }

  async run(): Promise<void> {
    const matches = new Set(await this.#expand());
    for (const path of this.#tried.keys()) if (!matches.has(path)) this.#tried.delete(path);
    const known = new Set(this.#tracking.store.all().flatMap(({ seen, entry }) => (seen ? entry.paths : [])));
    const isDue = (path: string): boolean => (this.#tried.get(path)?.retryAt ?? 0) <= performance.now();
    this.#waiting = [...matches].filter((path) => !known.has(path) && isDue(path));
    for (let spare = mostAtOnce - this.#workers; spare > 0; spare--) void this.#work();
  }

  /** Below the fixed prefix, a symlink matches nothing. A match is not listed itself: it may be huge. */
  async #expand(): Promise<string[]> {
    const { fixedPrefix, globs } = this.#pattern;
    let paths = [globs.length > 0 ? fixedPrefix : dirname(fixedPrefix)];
    for (const glob of globs.length > 0 ? globs : [basename(fixedPrefix)]) {
      const listings = await this.#tracking.opener.callForEach(paths, quotaAddon().subdirectoriesOf);
      paths = [...listings].flatMap(([parent, names]) =>
        names.filter((name) => matchesName(glob, name)).map((name) => join(parent, name)),
      );
    }
    return paths;
  }

  async #work(): Promise<void> {
    this.#workers++;
    for (
      let path = this.#waiting.shift();
      path && !this.#tracking.stopping.aborted;
      path = this.#waiting.shift()
    ) {
      await waitAtMost(turnMilliseconds, this.#track(path));
    }
    this.#workers--;
  }

  async #track(path: string): Promise<void> {
    const { log, metrics } = this.#tracking;
    const lastCause = this.#tried.get(path)?.cause;
    this.#tried.set(path, { retryAt: Number.POSITIVE_INFINITY });
    try {
      await this.#tracker.track({ path }, { caller: daemonCaller, trustedPrefix: this.#pattern.fixedPrefix });
      this.#tried.delete(path);
    } catch (error) {
      const cause = messageOf(error);
      metrics.errors.inc({ op: "track" });
      if (cause !== lastCause)
        log.warn({ path: escapeName(path), cause }, "discovered volume could not be tracked");
      this.#tried.set(path, { cause, retryAt: performance.now() + retryMilliseconds });
    }
  }
}
