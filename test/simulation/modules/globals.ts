// Replaces the timers, the clocks and chance. It affects the whole process, so only search.ts imports it.
import type { Event } from "../edges/clock.ts";
import { current } from "../edges/current.ts";

class Timer {
  event: Event;
  readonly #arm: () => void;

  constructor(run: () => void, milliseconds: number, repeats: boolean) {
    const fire = (): void => {
      if (repeats) this.#arm();
      run();
    };
    this.#arm = () => {
      this.event = current.clock.after(milliseconds, "daemon's timer", fire);
    };
    this.#arm();
  }

  refresh(): void {
    current.clock.cancel(this.event);
    this.#arm();
  }

  unref(): this {
    return this;
  }
}

const aborted = Object.assign(new Error("This operation was aborted"), { name: "AbortError" });
const timedOut = Object.assign(new Error("The operation was aborted due to timeout"), {
  name: "TimeoutError",
});

/** Node's own has real timers, and costs more than all the rest of a publish. */
class Signal {
  aborted = false;
  reason: unknown;
  #listeners: (() => void)[] = [];

  static timeout(milliseconds: number): Signal {
    const signal = new Signal();
    new Timer(() => signal.fire(timedOut), milliseconds, false);
    return signal;
  }

  static any(signals: Signal[]): Signal {
    const either = new Signal();
    for (const signal of signals) {
      if (signal.aborted) either.fire(signal.reason);
      else signal.addEventListener("abort", () => either.fire(signal.reason));
    }
    return either;
  }

  addEventListener(_: string, listener: () => void): void {
    if (!this.#listeners.includes(listener)) this.#listeners.push(listener);
  }

  removeEventListener(_: string, listener: () => void): void {
    this.#listeners = this.#listeners.filter((other) => other !== listener);
  }

  throwIfAborted(): void {
    if (this.aborted) throw this.reason;
  }

  fire(reason: unknown): void {
    if (this.aborted) return;
    this.aborted = true;
    this.reason = reason;
    for (const listener of [...this.#listeners]) if (this.#listeners.includes(listener)) listener();
  }
}

class Controller {
  readonly signal = new Signal();

  abort(reason: unknown = aborted): void {
    this.signal.fire(reason);
  }
}

/** The product's modules remember some times, so each history begins long after the last. */
let uptimeAtStart = 0;

export function beginHistory(): void {
  uptimeAtStart += 10_000_000;
}

const uptime = (): number => uptimeAtStart + (current.clock?.elapsed ?? 0);
const clear = (timer?: Timer): void => timer && current.clock.cancel(timer.event);

Object.assign(globalThis, {
  setTimeout: (run, milliseconds, value) => new Timer(() => run(value), milliseconds, false),
  setInterval: (run, milliseconds) => new Timer(run, milliseconds, true),
  clearTimeout: clear,
  clearInterval: clear,
});
for (const [name, value] of Object.entries({
  AbortController: Controller,
  AbortSignal: Signal,
  performance: { now: uptime },
}))
  Object.defineProperty(globalThis, name, { value });
Date.now = () => current.clock?.now ?? 0;
Math.random = () => current.clock?.random() ?? 0;
// Whole seconds at the start keep the differences exact, whichever history came before.
process.uptime = () => uptimeAtStart / 1000 + Math.round((current.clock?.elapsed ?? 0) * 1.024) / 1024;
process.hrtime.bigint = () => BigInt(current.clock?.elapsed ?? 0) * 1_000_000n;
process.geteuid = () => 0;
