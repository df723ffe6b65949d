// Measures the volumes that have no quota: one at a time, at low priority, and resting long enough after each
// walk to keep all of them within their share of time. Only the clock starts a walk, never a reader.
import { setTimeout as sleep } from "node:timers/promises";
import type { Logger } from "pino";
import type { QuotaConfig } from "../../config/quota.ts";
import { walkUsage } from "../../usage/usage.ts";
import { messageOf } from "../../util/errors.ts";
import { escapeName } from "../../util/escape.ts";
import { withRecordedRoot } from "../store/place.ts";
import type { VolumeStore } from "../store/store.ts";
import type { Tracked } from "../store/tracked.ts";
import type { VolumeCounters } from "./metrics.ts";

/** A walk that makes no progress for this long is on a hung mount, and the others stop waiting for it. */
const stallMilliseconds = 30_000;
const longestTimer = 2 ** 31 - 1;

export class FallbackWalker {
  readonly #walks = new Map<Tracked, { path: string; abort: AbortController; done: Promise<void> }>();
  readonly #lastWalked = new WeakMap<Tracked, number>();
  #wake?: () => void;
  readonly #config: Pick<QuotaConfig, "walkIntervalSeconds" | "walkSharePercent">;
  readonly #store: VolumeStore;
  readonly #log: Logger;
  readonly #tallies: VolumeCounters;

  constructor(
    config: Pick<QuotaConfig, "walkIntervalSeconds" | "walkSharePercent">,
    store: VolumeStore,
    log: Logger,
    tallies: VolumeCounters,
  ) {
    this.#config = config;
    this.#store = store;
    this.#log = log;
    this.#tallies = tallies;
  }

  async run(stopping: AbortSignal): Promise<void> {
    stopping.addEventListener("abort", () => {
      for (const { abort } of this.#walks.values()) abort.abort();
      this.wake();
    });
    while (!stopping.aborted) {
      const { volume, dueAt } = this.#next();
      const wait = dueAt - performance.now();
      if (!volume || wait > 0) {
        await this.#doze(wait);
        continue;
      }
      const worked = await this.#walk(volume);
      const rest = Math.min(worked * (100 / this.#config.walkSharePercent - 1), longestTimer);
      await sleep(Math.ceil(rest), undefined, { signal: stopping, ref: false }).catch(() => {});
    }
  }

  /** Says that a volume may need its first walk. It does not cut a rest short. */
  wake(): void {
    this.#wake?.();
  }

  /** Stops the volume's walk, if it goes through `path` or none is named, and waits for its descriptors. */
  async abandon(volume: Tracked, path?: string): Promise<void> {
    const walk = this.#walks.get(volume);
    if (!walk || (path && path !== walk.path)) return;
    walk.abort.abort();
    await walk.done;
  }

  #next(): { volume?: Tracked; dueAt: number } {
    const interval = this.#config.walkIntervalSeconds * 1000;
    let next: { volume?: Tracked; dueAt: number } = { dueAt: performance.now() + interval };
    for (const volume of this.#store.all()) {
      const walkable = volume.method?.by === "walk" && volume.seen && !volume.writing;
      if (!walkable || this.#walks.has(volume)) continue;
      const dueAt = (this.#lastWalked.get(volume) ?? -interval) + interval;
      if (dueAt < next.dueAt) next = { volume, dueAt };
    }
    return next;
  }

  #doze(milliseconds: number): Promise<void> {
    return new Promise((resolve) => {
      const timer = setTimeout(resolve, Math.ceil(milliseconds)).unref();
      this.#wake = () => {
        clearTimeout(timer);
        resolve();
      };
    });
  }

  /** Returns the milliseconds for which the walk was at work. */
  async #walk(volume: Tracked): Promise<number> {
    const abort = new AbortController();
    const startedAt = performance.now();
    let movedAt = startedAt;
    const stalled = await new Promise<boolean>((resolve) => {
      const stall = setTimeout(resolve, stallMilliseconds, true).unref();
      const done = this.#measure(volume, abort.signal, () => {
        movedAt = performance.now();
        stall.refresh();
      }).finally(() => {
        clearTimeout(stall);
        this.#walks.delete(volume);
        this.#lastWalked.set(volume, performance.now());
        resolve(false);
      });
      this.#walks.set(volume, { path: volume.path, abort, done });
    });
    if (stalled) {
      abort.abort();
      this.#report(volume, "its filesystem stopped answering during the walk");
    }
    const worked = (stalled ? movedAt : performance.now()) - startedAt;
    this.#tallies.walks.inc();
    this.#tallies.walkSeconds.inc(worked / 1000);
    return worked;
  }

  async #measure(volume: Tracked, signal: AbortSignal, onAdvance: () => void): Promise<void> {
    let scanned = 0;
    const onProgress = (progress: { scanned: number }): void => {
      if (progress.scanned > scanned && !signal.aborted) onAdvance();
      scanned = progress.scanned;
    };
    try {
      const { bytes, inodes, failed } = await withRecordedRoot(volume.path, volume.entry.place, (root) =>
        walkUsage(root, { signal, onProgress, ioPriority: "low", threads: 1 }),
      );
      if (signal.aborted || volume.method?.by !== "walk") return;
      volume.figure = { bytes, inodes, at: performance.now() };
      this.#report(
        volume,
        failed ? `${failed} entries could not be read, so the figures are too low` : undefined,
      );
    } catch (error) {
      if (!signal.aborted) this.#report(volume, escapeName(messageOf(error)));
    }
  }

  #report(volume: Tracked, cause: string | undefined): void {
    if (cause) this.#tallies.errors.inc({ op: "measure" });
    if (cause && cause !== volume.walkProblem) {
      this.#log.warn({ path: escapeName(volume.path), cause }, "volume could not be measured");
    }
    volume.walkProblem = cause;
  }
}
