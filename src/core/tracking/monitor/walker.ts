// Measures the volumes that have no counters: one at a time, at low priority, and resting long enough after each
// walk to keep all of them within their share of time. Only the clock starts a walk, never a reader.
import { join } from "node:path";
import type { WalkOptions } from "../../../platform/schema/options.ts";
import { readMounts } from "../../../platform/tree/mountinfo.ts";
import { runWalk } from "../../../platform/tree/walk.ts";
import { waitAtMost } from "../../../platform/util/async.ts";
import { systemClock } from "../../../platform/util/clock.ts";
import { explanationOf } from "../../../platform/util/errors.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import type { Tracking } from "../context.ts";
import { withDirectoryOf } from "../store/locate.ts";
import type { TrackedVolume } from "../store/volume.ts";

/** A walk that makes no progress for this long is on a hung mount, and the others stop waiting for it. */
const stallMilliseconds = 30_000;
const cancelMilliseconds = 2000;
/** A shorter rest is owed until it has added up: waking costs more CPU than a small volume's walk. */
const shortestRestMilliseconds = 100;
/** What a repeated walk counts as at least, so that a thousand small volumes do not keep an idle node busy. */
const leastWorkMilliseconds = 20;
const longestTimer = 2 ** 31 - 1;

/** A walk stops at each other device. Where nothing is mounted there, that is a subvolume, whose data is the volume's. */
function hasSubvolume({ seen }: TrackedVolume, skipped: Buffer[]): boolean {
  if (!seen || skipped.length === 0) return false;
  const top = Buffer.from(seen.facts.realPath).toString("latin1");
  const mountPoints = new Set(readMounts().map(({ mountPoint }) => mountPoint));
  return skipped.some((name) => !mountPoints.has(join(top, name.toString("latin1"))));
}

const needsWalks = ({ method, stopWriting, measuring }: TrackedVolume): boolean =>
  method?.by === "walk" && !stopWriting && !measuring;

/** Call it whenever a volume may have come to need walks. */
export function scheduleWalks({ walkWanted }: Tracking, volume: TrackedVolume): void {
  if (needsWalks(volume)) walkWanted.notify();
}

/** Gives the walk a moment to close its descriptors. */
export async function stopMeasuring({ measuring }: TrackedVolume): Promise<void> {
  measuring?.stopper.abort();
  if (measuring) await waitAtMost(cancelMilliseconds, measuring.done);
}

export async function keepWalking(tracking: Tracking): Promise<void> {
  const { config, store, walkWanted, stopping } = tracking;
  const restPerWork = 100 / config.walkSharePercent - 1;
  for (let rest = 0; !stopping.aborted; ) {
    let next: TrackedVolume | undefined;
    for (const volume of store.all())
      if (needsWalks(volume) && (!next || volume.walkAt < next.walkAt)) next = volume;
    const [now, dueAt] = [performance.now(), next?.walkAt ?? Number.POSITIVE_INFINITY];
    if (!next || dueAt > now) {
      await walkWanted.wait(Math.max(dueAt - now, shortestRestMilliseconds), stopping);
      rest = Math.max(0, rest - (performance.now() - now));
      continue;
    }
    rest += Math.max(await walk(tracking, next), dueAt === 0 ? 0 : leastWorkMilliseconds) * restPerWork;
    if (rest < shortestRestMilliseconds) continue;
    await systemClock.sleep(Math.min(Math.ceil(rest), longestTimer), stopping);
    rest = 0;
  }
}

/** Returns the milliseconds for which the walk was at work. */
async function walk(tracking: Tracking, volume: TrackedVolume): Promise<number> {
  const { config, metrics } = tracking;
  const stopper = new AbortController();
  const startedAt = performance.now();
  let movedAt = startedAt;
  let answered = false;
  const stalled = await new Promise<boolean>((resolve) => {
    const stall = setTimeout(resolve, stallMilliseconds, true).unref();
    const done = measure(tracking, volume, stopper, () => {
      movedAt = performance.now();
      answered = true;
      stall.refresh();
    }).finally(() => {
      clearTimeout(stall);
      volume.measuring = undefined;
      volume.walkAt = performance.now() + config.walkIntervalSeconds * 1000;
      scheduleWalks(tracking, volume);
      resolve(false);
    });
    volume.measuring = { stopper, done };
  });
  if (stalled) {
    stopper.abort();
    report(tracking, volume, "its filesystem stopped answering during the walk");
  }
  // The others do not pay for time spent waiting on a dead server.
  const worked = (stalled || !answered ? movedAt : performance.now()) - startedAt;
  metrics.walks.inc();
  metrics.walkSeconds.inc(worked / 1000);
  return worked;
}

async function measure(
  tracking: Tracking,
  volume: TrackedVolume,
  stopper: AbortController,
  onAdvance: () => void,
): Promise<void> {
  const { signal } = stopper;
  let scanned = 0;
  const options: WalkOptions = {
    signal,
    ioPriority: "low",
    threads: 1,
    onProgress(progress) {
      if (progress.scanned > scanned && !signal.aborted) onAdvance();
      scanned = progress.scanned;
    },
  };
  try {
    const { bytes, inodes, failed, mounts } = await withDirectoryOf(
      tracking.opener,
      volume,
      (directory, use) => {
        use.signal.addEventListener("abort", () => stopper.abort());
        return runWalk(directory, { task: "usage" }, options);
      },
    );
    if (signal.aborted || volume.method?.by !== "walk") return;
    volume.figure = { bytes, inodes, at: performance.now() };
    const unread = failed > 0 && `${failed} entries could not be read`;
    const missed = unread || (hasSubvolume(volume, mounts) && "its btrfs subvolumes are not counted");
    report(tracking, volume, missed ? `${missed}, so the figures are too low` : undefined);
  } catch (error) {
    if (!signal.aborted && volume.seen) report(tracking, volume, explanationOf(error));
  }
}

function report(tracking: Tracking, volume: TrackedVolume, cause: string | undefined): void {
  const { log, metrics } = tracking;
  if (cause) metrics.errors.inc({ op: "measure" });
  if (cause && cause !== volume.walkProblem) {
    log.warn({ path: escapeName(volume.path), cause }, "volume could not be measured");
  }
  volume.walkProblem = cause;
}
