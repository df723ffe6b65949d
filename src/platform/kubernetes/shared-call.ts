// Calls that many publishes wait for, each with a deadline of its own.
import { PodUnreadable } from "./unreadable.ts";

export const timeUp = (): PodUnreadable => new PodUnreadable("the API server did not answer in time");

/** What `work` gives, unless `signal` is aborted first. */
export function untilAborted<T>(work: Promise<T>, signal: AbortSignal, late = timeUp): Promise<T> {
  return new Promise((resolve, reject) => {
    const giveUp = (): void => reject(late());
    if (signal.aborted) giveUp();
    signal.addEventListener("abort", giveUp);
    work.then(resolve, reject).finally(() => signal.removeEventListener("abort", giveUp));
  });
}

/** Those who ask while the call runs share its result. It is aborted at its limit, or when the last has left. */
export class SharedCall<T> {
  readonly #work: (signal: AbortSignal) => Promise<T>;
  readonly #limitMs: number;
  readonly #late: () => PodUnreadable;
  #current?: { result: Promise<T>; abort: () => void; waiters: number };

  constructor(work: (signal: AbortSignal) => Promise<T>, limitMs: number, late = timeUp) {
    this.#work = work;
    this.#limitMs = limitMs;
    this.#late = late;
  }

  get running(): boolean {
    return this.#current !== undefined;
  }

  async join(signal: AbortSignal): Promise<T> {
    if (signal.aborted) throw this.#late();
    const call = this.#current ?? this.#start();
    call.waiters++;
    try {
      return await untilAborted(call.result, signal, this.#late);
    } finally {
      if (--call.waiters === 0) call.abort();
    }
  }

  abort(): void {
    this.#current?.abort();
  }

  #start() {
    const controller = new AbortController();
    const abort = (): void => {
      clearTimeout(timer);
      if (this.#current === call) this.#current = undefined;
      controller.abort();
    };
    const timer = setTimeout(abort, this.#limitMs);
    const result = untilAborted(this.#work(controller.signal), controller.signal, this.#late).finally(abort);
    const call = { result, abort, waiters: 0 };
    this.#current = call;
    return call;
  }
}
