// How many entries a walk will meet, where that is known or can fairly be guessed, and so how far along it is.
import { quotaAddon } from "../../platform/native/quota.ts";
import type { Progress, WalkOptions } from "../../platform/schema/options.ts";
import type { JobState } from "../../platform/schema/results.ts";
import type { Root } from "../../platform/tree/root.ts";
import { judgeProject, whyNoQuotasOn } from "./support.ts";

/** Others count what a server or a pool holds, or, as btrfs does, count no inodes. */
export const countsItsOwnUse: ReadonlySet<string> = new Set(["xfs", "ext2", "ext3", "ext4", "f2fs", "jfs"]);

const mostRemembered = 1024;
/** Smaller trees are done before anyone looks. */
const fewestRemembered = 100;
/** The time left follows the pace of about this long, since caches warm up and a sweep slows down. */
const paceSeconds = 5;

const lastCounts = new Map<string, number>();

/** Keeps the count of a walk that ran to its end, for the next one in this process. */
export function rememberCount<Result extends { state: JobState; scanned: number }>(
  root: Root,
  result: Result,
): Result {
  if (result.state !== "done" || result.scanned < fewestRemembered) return result;
  lastCounts.delete(root.durableKey());
  lastCounts.set(root.durableKey(), result.scanned);
  const [oldest = ""] = lastCounts.keys();
  if (lastCounts.size > mostRemembered) lastCounts.delete(oldest);
  return result;
}

async function expectedEntries(root: Root): Promise<number | undefined> {
  const { fsType } = root.mount;
  const { inodes, freeInodes } = root.facts.statfs;
  if (root.isWholeFilesystem && countsItsOwnUse.has(fsType)) return inodes - freeInodes;
  if (root.facts.isDirectory && !whyNoQuotasOn(fsType)) {
    const verdict = await judgeProject(root, await quotaAddon().projectFacts(root.handle));
    if ("counters" in verdict) return verdict.counters.inodes;
  }
  return lastCounts.get(root.durableKey());
}

/** Adds `expected`, `shareDone` and `secondsLeft` to the progress, until the walk shows the guess to be too low. */
export function withEstimates<Options extends WalkOptions>(root: Root, options: Options): Options {
  const { onProgress, beforeWalk } = options;
  if (!onProgress) return options;
  let expected: number | undefined;
  let [older, newer] = [
    { scanned: 0, seconds: 0 },
    { scanned: 0, seconds: 0 },
  ];
  return {
    ...options,
    async beforeWalk(): Promise<void> {
      await beforeWalk?.();
      expected = await expectedEntries(root).catch(() => undefined);
    },
    onProgress(progress: Progress): void {
      const { scanned, seconds } = progress;
      if (!expected || scanned > expected) return void onProgress(progress);
      if (seconds - newer.seconds >= paceSeconds) [older, newer] = [newer, progress];
      const perSecond = (scanned - older.scanned) / (seconds - older.seconds);
      const secondsLeft = perSecond > 0 ? Math.round((expected - scanned) / perSecond) : undefined;
      onProgress({
        ...progress,
        expected,
        shareDone: Math.floor((1000 * scanned) / expected) / 1000,
        secondsLeft,
      });
    },
  };
}
