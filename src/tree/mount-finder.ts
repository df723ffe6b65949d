import { realpath } from "node:fs/promises";
import { absolutePath, isAtOrBelow, rebase, splitPattern } from "../util/paths.ts";
import { readMounts } from "./mountinfo.ts";

const tableMilliseconds = 1000;

/** Tells which mount a path lies on without touching the path, since the mount may be hung. */
export class MountFinder {
  /** Where the symlinks in the fixed prefixes of allowedPaths lead. */
  readonly #realPrefixes = new Map<string, string>();
  #mountPoints = new Set<string>();
  #readAt = Number.NEGATIVE_INFINITY;

  constructor(patterns: readonly string[]) {
    void this.#resolvePrefixes(patterns.map((pattern) => splitPattern(pattern).fixedPrefix));
  }

  mountPointOf(spelt: string): string {
    const path = absolutePath(spelt);
    this.#refresh();
    let real = path;
    for (const [prefix, target] of this.#realPrefixes) {
      if (isAtOrBelow(path, prefix)) real = rebase(path, prefix, target);
    }
    while (real && !this.#mountPoints.has(real)) real = real.slice(0, Math.max(0, real.lastIndexOf("/")));
    return real || "/";
  }

  /** One at a time, so that hung prefixes cost one thread of libuv's four. */
  async #resolvePrefixes(prefixes: string[]): Promise<void> {
    for (const prefix of prefixes) {
      const target = await realpath(prefix).catch(() => prefix);
      if (target !== prefix) this.#realPrefixes.set(prefix, target);
    }
  }

  #refresh(): void {
    if (performance.now() - this.#readAt < tableMilliseconds) return;
    this.#readAt = performance.now();
    try {
      this.#mountPoints = new Set(
        readMounts().map(({ mountPoint }) => Buffer.from(mountPoint, "latin1").toString()),
      );
    } catch {
      // With no descriptor to spare, the last table is the best there is.
    }
  }
}
