// Tracks the directories that match one pattern of `discover`. It polls: pods come and go under several levels of
// wildcards, where watches would be many and could miss one. The scan releases those that have gone.
import { basename, dirname, join } from "node:path";
import type { Logger } from "pino";
import { quotaAddon } from "../../../platform/native/quota.ts";
import type { Opener } from "../../../platform/tree/opener.ts";
import { waitAtMost } from "../../../platform/util/async.ts";
import { messageOf } from "../../../platform/util/errors.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import { matchesName, splitPattern } from "../../../platform/util/paths.ts";
import type { VolumeStore } from "../store/store.ts";
import type { VolumeMetrics } from "./metrics.ts";

const mostAtOnce = 4;
/** A volume that takes longer is large, or hangs. It goes on beside the next. */
const turnMilliseconds = 10_000;
const retryMilliseconds = 60_000;

interface Parts {
  log: Logger;
  metrics: Pick<VolumeMetrics, "errors">;
  opener: Pick<Opener, "callForEach">;
  store: Pick<VolumeStore, "at">;
  track(path: string, trustedPrefix: string): Promise<unknown>;
  stopping: AbortSignal;
}

export class Discovery {
  readonly #parts: Parts;
  readonly #pattern: { fixedPrefix: string; globs: string[] };
  readonly #tracking = new Set<string>();
  readonly #refused = new Map<string, { cause: string; retryAt: number }>();
  #waiting: string[] = [];
  #workers = 0;

  constructor(pattern: string, parts: Parts) {
    this.#pattern = splitPattern(pattern);
    this.#parts = parts;
  }

  async run(): Promise<void> {
    const matches = new Set(await this.#expand());
    for (const path of this.#refused.keys()) if (!matches.has(path)) this.#refused.delete(path);
    this.#waiting = [...matches].filter((path) => {
      const isDue = (this.#refused.get(path)?.retryAt ?? 0) <= performance.now();
      return isDue && !this.#tracking.has(path) && !this.#parts.store.at(path).some(({ seen }) => seen);
    });
    for (let spare = mostAtOnce - this.#workers; spare > 0; spare--) void this.#work();
  }

  /** Below the fixed prefix, a symlink matches nothing. A match is not listed itself: it may be huge. */
  async #expand(): Promise<string[]> {
    const { fixedPrefix, globs } = this.#pattern;
    let paths = [globs.length > 0 ? fixedPrefix : dirname(fixedPrefix)];
    for (const glob of globs.length > 0 ? globs : [basename(fixedPrefix)]) {
      const listings = await this.#parts.opener.callForEach(paths, quotaAddon().subdirectoriesOf);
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
      path && !this.#parts.stopping.aborted;
      path = this.#waiting.shift()
    ) {
      await waitAtMost(turnMilliseconds, this.#track(path));
    }
    this.#workers--;
  }

  async #track(path: string): Promise<void> {
    const { log, metrics, track } = this.#parts;
    this.#tracking.add(path);
    try {
      await track(path, this.#pattern.fixedPrefix);
    } catch (error) {
      const cause = messageOf(error);
      metrics.errors.inc({ op: "track" });
      if (this.#refused.get(path)?.cause !== cause) {
        log.warn({ path: escapeName(path), cause }, "discovered volume could not be tracked");
      }
      this.#refused.set(path, { cause, retryAt: performance.now() + retryMilliseconds });
    } finally {
      this.#tracking.delete(path);
    }
  }
}
