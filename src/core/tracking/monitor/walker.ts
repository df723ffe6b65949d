// Measures the volumes that have no counters: one at a time, at low priority, and resting long enough after each
// walk to keep all of them within their share of time. Only the clock starts a walk, never a reader.
import { join } from "node:path";
import type { Logger } from "pino";
import type { QuotaConfig } from "../../../platform/config/quota.ts";
import type { WalkOptions } from "../../../platform/schema/options.ts";
import { readMounts } from "../../../platform/tree/mountinfo.ts";
import { runWalk } from "../../../platform/tree/walk.ts";
import { Condition, waitAtMost } from "../../../platform/util/async.ts";
import { explanationOf } from "../../../platform/util/errors.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import type { Locator } from "../store/locator.ts";
import type { VolumeStore } from "../store/store.ts";
import type { TrackedVolume } from "../store/volume.ts";
import type { VolumeMetrics } from "./metrics.ts";

/** A walk that makes no progress for this long is on a hung mount, and the others stop waiting for it. */
const stallMilliseconds = 30_000;
const cancelMilliseconds = 2000;
/** A shorter rest is owed until it has added up: waking costs more CPU than a small volume's walk. */
const shortestRestMilliseconds = 100;
/** What a repeated walk counts as at least, so that a thousand small volumes do not keep an idle node busy. */
const leastWorkMilliseconds = 20;
const longestTimer = 2 ** 31 - 1;

interface Parts {
  config: Pick<QuotaConfig, "walkIntervalSeconds" | "walkSharePercent">;
  log: Logger;
  metrics: Pick<VolumeMetrics, "errors" | "walks" | "walkSeconds">;
  store: Pick<VolumeStore, "has">;
  locator: Pick<Locator, "withDirectory">;
}

/** A walk stops at each other device. Where nothing is mounted there, that is a subvolume, whose data is the volume's. */
function hasSubvolume({ seen }: TrackedVolume, skipped: Buffer[]): boolean {
  if (!seen || skipped.length === 0) return false;
  const top = Buffer.from(seen.facts.realPath).toString("latin1");
  const mountPoints = new Set(readMounts().map(({ mountPoint }) => mountPoint));
  return skipped.some((name) => !mountPoints.has(join(top, name.toString("latin1"))));
}

export class UsageWalker {
  readonly #parts: Parts;
  readonly #unmeasured = new Set<TrackedVolume>();
  /** When each is due, earliest first. */
  readonly #measured = new Map<TrackedVolume, number>();
  readonly #walks = new Map<TrackedVolume, { stopper: AbortController; done: Promise<void> }>();
  readonly #scheduled = new Condition();

  constructor(parts: Parts) {
    this.#parts = parts;
  }

  async run(stopping: AbortSignal): Promise<void> {
    const restPerWork = 100 / this.#parts.config.walkSharePercent - 1;
    const never = new Condition();
    for (let rest = 0; !stopping.aborted; ) {
      const [first] = this.#unmeasured;
      const [[volume, dueAt] = [undefined, Number.POSITIVE_INFINITY]] = first
        ? [[first, 0] as const]
        : this.#measured;
      const startedAt = performance.now();
      if (!volume || dueAt > startedAt) {
        await this.#scheduled.wait(Math.max(dueAt - startedAt, shortestRestMilliseconds), stopping);
        rest = Math.max(0, rest - (performance.now() - startedAt));
        continue;
      }
      this.#unmeasured.delete(volume);
      this.#measured.delete(volume);
      if (!this.#isWalkable(volume)) continue;
      rest += Math.max(await this.#walk(volume), first ? 0 : leastWorkMilliseconds) * restPerWork;
      if (rest < shortestRestMilliseconds) continue;
      await never.wait(Math.min(Math.ceil(rest), longestTimer), stopping);
      rest = 0;
    }
  }

  /** Call it whenever a volume may have come to need walks. */
  schedule(volume: TrackedVolume): void {
    if (!this.#isWalkable(volume) || this.#measured.has(volume) || this.#walks.has(volume)) return;
    this.#unmeasured.add(volume);
    this.#scheduled.notify();
  }

  /** Stops the volume's walk, and gives it a moment to close its descriptors. */
  async cancel(volume: TrackedVolume): Promise<void> {
    const walk = this.#walks.get(volume);
    walk?.stopper.abort();
    if (walk) await waitAtMost(cancelMilliseconds, walk.done);
    this.#unmeasured.delete(volume);
    this.#measured.delete(volume);
  }

  #isWalkable(volume: TrackedVolume): boolean {
    return volume.method?.by === "walk" && !volume.stopWriting && this.#parts.store.has(volume);
  }

  /** Returns the milliseconds for which the walk was at work. */
  async #walk(volume: TrackedVolume): Promise<number> {
    const { config, metrics } = this.#parts;
    const stopper = new AbortController();
    const startedAt = performance.now();
    let movedAt = startedAt;
    let answered = false;
    const stalled = await new Promise<boolean>((resolve) => {
      const stall = setTimeout(resolve, stallMilliseconds, true).unref();
      const done = this.#measure(volume, stopper, () => {
        movedAt = performance.now();
        answered = true;
        stall.refresh();
      }).finally(() => {
        clearTimeout(stall);
        this.#walks.delete(volume);
        this.#measured.set(volume, performance.now() + config.walkIntervalSeconds * 1000);
        if (this.#measured.size === 1) this.#scheduled.notify();
        resolve(false);
      });
      this.#walks.set(volume, { stopper, done });
    });
    if (stalled) {
      stopper.abort();
      this.#report(volume, "its filesystem stopped answering during the walk");
    }
    // The others do not pay for time spent waiting on a dead server.
    const worked = (stalled || !answered ? movedAt : performance.now()) - startedAt;
    metrics.walks.inc();
    metrics.walkSeconds.inc(worked / 1000);
    return worked;
  }

  async #measure(volume: TrackedVolume, stopper: AbortController, onAdvance: () => void): Promise<void> {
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
      const { bytes, inodes, failed, mounts } = await this.#parts.locator.withDirectory(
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
      this.#report(volume, missed ? `${missed}, so the figures are too low` : undefined);
    } catch (error) {
      if (!signal.aborted && volume.seen) this.#report(volume, explanationOf(error));
    }
  }

  #report(volume: TrackedVolume, cause: string | undefined): void {
    const { log, metrics } = this.#parts;
    if (cause) metrics.errors.inc({ op: "measure" });
    if (cause && cause !== volume.walkProblem) {
      log.warn({ path: escapeName(volume.path), cause }, "volume could not be measured");
    }
    volume.walkProblem = cause;
  }
}
