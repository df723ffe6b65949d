import { mountTable } from "../native/mounts.ts";
import { repeat } from "../util/async.ts";
import { absolutePath, isAtOrBelow, rebase, splitPattern } from "../util/paths.ts";

const updateSeconds = 1;

/** Tells which mount a path lies on without touching the path, since the mount may be hung. */
export class MountFinder {
  /** The fixed prefixes of allowedPaths, the longest first, and where their symlinks lead. */
  readonly #prefixes: string[];
  #realPrefixes: string[] = [];

  /** With patterns it serves a daemon, and keeps up with new mounts even if no root on them ever opens. */
  constructor(patterns: readonly string[]) {
    this.#prefixes = patterns
      .map((pattern) => splitPattern(pattern).fixedPrefix)
      .sort((a, b) => b.length - a.length);
    if (patterns.length === 0) return;
    // With no descriptor or thread to spare, what was last known is the best there is.
    const keepLast = (): void => {};
    this.#update().catch(keepLast);
    repeat(updateSeconds, () => this.#update(), keepLast);
  }

  mountPointOf(spelt: string): string {
    const path = absolutePath(spelt);
    const at = this.#prefixes.findIndex((prefix) => isAtOrBelow(path, prefix));
    const [prefix, real] = [this.#prefixes[at], this.#realPrefixes[at]];
    return mountTable().mountPointOf(prefix && real ? rebase(path, prefix, real) : path);
  }

  async #update(): Promise<void> {
    this.#realPrefixes = (await mountTable().resolveLinks(this.#prefixes)).map(String);
  }
}
