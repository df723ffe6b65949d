// The simulation's time. Nothing happens by itself: timers and calls to the edges wait in one queue, and the history
// takes them out one at a time. So the daemon can be killed between any two.

export interface Event {
  at: number;
  run(): void;
  /** Those of the daemon die with it. A `call` is work at an edge, which keeps the node from being at rest. */
  kind: "daemon's timer" | "daemon's call" | "node's timer" | "node's call";
}

/** A linear congruential generator is enough to make choices, and a hundred times faster than fast-check's. */
export function generator(seed: number): () => number {
  let state = Math.imul(seed + 1, 0x9e3779b1) >>> 0;
  return () => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return state / 2 ** 32;
  };
}

export const isCall = ({ kind }: Event): boolean => kind === "daemon's call" || kind === "node's call";

export class Clock {
  /** Milliseconds since the history began. */
  elapsed = 0;
  readonly random: () => number;
  #offset = 1_800_000_000_000;
  /** The next is last. */
  #queue: Event[] = [];

  constructor(seed: number) {
    this.random = generator(seed);
  }

  get now(): number {
    return this.#offset + this.elapsed;
  }

  get next(): Event | undefined {
    return this.#queue[this.#queue.length - 1];
  }

  get hasCalls(): boolean {
    return this.#queue.some(isCall);
  }

  step(milliseconds: number): void {
    this.#offset += milliseconds;
  }

  after(milliseconds: number, kind: Event["kind"], run: () => void): Event {
    const event = { at: this.elapsed + Math.max(1, Math.ceil(milliseconds || 0)), run, kind };
    const queue = this.#queue;
    let place = queue.length;
    for (; place > 0 && queue[place - 1].at <= event.at; place--) queue[place] = queue[place - 1];
    queue[place] = event;
    return event;
  }

  cancel(event: Event): void {
    const place = this.#queue.indexOf(event);
    if (place < 0) return;
    this.#queue.copyWithin(place, place + 1);
    this.#queue.pop();
  }

  /** A call that takes effect when its turn comes, which is within twice `milliseconds`. */
  call<T>(work: () => T, milliseconds = 2, kind: Event["kind"] = "daemon's call"): Promise<T> {
    return new Promise((resolve, reject) => {
      this.after(milliseconds * 2 * this.random(), kind, () => {
        try {
          resolve(work());
        } catch (error) {
          reject(error);
        }
      });
    });
  }

  runNext(): void {
    const event = this.#queue.pop();
    this.elapsed = Math.max(this.elapsed, event.at);
    event.run();
  }

  /** Whatever the daemon was waiting for never comes. */
  forgetDaemon(): void {
    this.#queue = this.#queue.filter(({ kind }) => kind.startsWith("node"));
  }
}

/** Resolves once all code has done what it can without another event. Node runs ticks after the last microtask. */
export const drained = (): Promise<void> => new Promise((resolve) => process.nextTick(resolve));
