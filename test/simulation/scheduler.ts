// The simulation's time. Nothing happens by itself: each call to the disk waits for its turn, and takes one tick.
import type { Clock } from "../../src/platform/util/clock.ts";

export const tickMs = 25;

interface Timer {
  at: number;
  wake(): void;
}

export class Scheduler implements Clock {
  #elapsed = 0;
  #offset = 1_800_000_000_000;
  #calls: (() => void)[] = [];
  #timers: Timer[] = [];

  now(): number {
    return this.#offset + this.#elapsed;
  }

  elapsed(): number {
    return this.#elapsed;
  }

  step(milliseconds: number): void {
    this.#offset += milliseconds;
  }

  pass(milliseconds: number): void {
    this.#elapsed += milliseconds;
  }

  sleep(milliseconds: number, signal?: AbortSignal): Promise<void> {
    if (signal?.aborted) return Promise.resolve();
    return new Promise((resolve) => {
      const timer = { at: this.#elapsed + milliseconds, wake: resolve };
      this.#timers.push(timer);
      signal?.addEventListener("abort", () => {
        this.#timers = this.#timers.filter((other) => other !== timer);
        resolve();
      });
    });
  }

  /** Resolves when the history lets the next call go ahead. */
  turn(): Promise<void> {
    return new Promise((resolve) => this.#calls.push(resolve));
  }

  get isIdle(): boolean {
    return this.#calls.length === 0 && this.#timers.length === 0;
  }

  /** Moves the time on. With `isDaemonsTurn`, one timer that is due fires, or else one call goes ahead. */
  tick(isDaemonsTurn: boolean): void {
    this.#elapsed += tickMs;
    if (!isDaemonsTurn) return;
    const due = this.#timers.findIndex(({ at }) => at <= this.#elapsed);
    if (due >= 0) this.#timers.splice(due, 1)[0].wake();
    else this.#calls.shift()?.();
  }

  /** Whatever the daemon was waiting for never comes. */
  forgetDaemon(): void {
    this.#calls = [];
    this.#timers = [];
  }
}
