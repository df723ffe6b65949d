// Tracks the directories that match `discover`. It polls: pods come and go under several levels of wildcards,
// where watches would be many and could miss one. The survey releases those that have gone.
import { readdir } from "node:fs/promises";
import { join } from "node:path";
import { messageOf } from "../../util/errors.ts";
import { escapeName } from "../../util/escape.ts";
import { matchesName, splitPattern } from "../../util/paths.ts";
import type { Context } from "../context.ts";

const mostAtOnce = 4;
const retryMilliseconds = 60_000;

/** The directories that match. Below the fixed prefix, a symlink matches nothing. */
async function expand(directory: string, globs: string[]): Promise<string[]> {
  const [glob, ...rest] = globs;
  const entries = await readdir(directory, { withFileTypes: true }).catch(() => undefined);
  if (!entries) return [];
  if (glob === undefined) return [directory];
  const found: string[] = [];
  for (const entry of entries) {
    if (!entry.isDirectory() || !matchesName(glob, entry.name)) continue;
    const path = join(directory, entry.name);
    // A match is not listed itself: it may be huge, or on a mount that hangs.
    found.push(...(rest.length > 0 ? await expand(path, rest) : [path]));
  }
  return found;
}

export class Discovery {
  readonly #waiting = new Map<string, string>();
  readonly #running = new Set<string>();
  readonly #refused = new Map<string, { cause: string; retryAt: number }>();
  readonly #context: Context;
  readonly #patterns: readonly string[];
  readonly #track: (path: string, trustedPrefix: string) => Promise<unknown>;

  constructor(
    context: Context,
    patterns: readonly string[],
    track: (path: string, trustedPrefix: string) => Promise<unknown>,
  ) {
    this.#context = context;
    this.#patterns = patterns;
    this.#track = track;
  }

  async scan(): Promise<void> {
    const matches = new Map<string, string>();
    for (const { fixedPrefix, globs } of this.#patterns.map(splitPattern)) {
      for (const path of await expand(fixedPrefix, globs)) matches.set(path, fixedPrefix);
    }
    for (const path of this.#refused.keys()) if (!matches.has(path)) this.#refused.delete(path);

    const inSight = this.#context.store.all().filter((volume) => volume.seen);
    const tracked = new Set(inSight.flatMap((volume) => volume.entry.paths));
    this.#waiting.clear();
    for (const [path, prefix] of matches) {
      const due = (this.#refused.get(path)?.retryAt ?? 0) <= performance.now();
      if (due && !tracked.has(path) && !this.#running.has(path)) this.#waiting.set(path, prefix);
    }
    this.#startSome();
  }

  #startSome(): void {
    for (const [path, prefix] of this.#waiting) {
      if (this.#running.size >= mostAtOnce || this.#context.stopping.aborted) return;
      this.#waiting.delete(path);
      this.#running.add(path);
      void this.#track(path, prefix)
        .catch((error: unknown) => this.#noteRefusal(path, messageOf(error)))
        .finally(() => {
          this.#running.delete(path);
          this.#startSome();
        });
    }
  }

  #noteRefusal(path: string, cause: string): void {
    const { log, tallies } = this.#context;
    tallies.errors.inc({ op: "track" });
    if (this.#refused.get(path)?.cause !== cause) {
      log.warn({ path: escapeName(path), cause }, "discovered volume could not be tracked");
    }
    this.#refused.set(path, { cause, retryAt: performance.now() + retryMilliseconds });
  }
}
