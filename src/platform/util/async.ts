// Waiting, with bounds.

/** A condition variable. Unlike a race with a promise, a wait that times out leaves nothing behind. */
export class Condition {
  readonly #sleepers = new Set<() => void>();

  notify(): void {
    for (const wake of this.#sleepers) wake();
  }

  /** Resolves at the next `notify`, after `milliseconds`, or on abort. */
  wait(milliseconds = Number.POSITIVE_INFINITY, signal?: AbortSignal): Promise<void> {
    if (signal?.aborted) return Promise.resolve();
    return new Promise((resolve) => {
      const wake = (): void => {
        clearTimeout(timer);
        signal?.removeEventListener("abort", wake);
        this.#sleepers.delete(wake);
        resolve();
      };
      const timer = Number.isFinite(milliseconds) ? setTimeout(wake, milliseconds) : undefined;
      signal?.addEventListener("abort", wake);
      this.#sleepers.add(wake);
    });
  }
}

/** What `work` gives, or undefined if that takes over `milliseconds`. The work itself goes on. */
export function within<T>(milliseconds: number, work: Promise<T>): Promise<T | undefined> {
  return new Promise((resolve, reject) => {
    const timer = Number.isFinite(milliseconds) ? setTimeout(resolve, milliseconds, undefined) : undefined;
    work.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}

/** Calls that overlap share one run of `work`. */
export function sharedWhilePending<T>(work: () => Promise<T>): () => Promise<T> {
  let pending: Promise<T> | undefined;
  return () => {
    pending ??= work().finally(() => {
      pending = undefined;
    });
    return pending;
  };
}

/** Runs tasks one after another, in the order they were given. */
export class Serial {
  #tail: Promise<unknown> = Promise.resolve();
  #unfinished = 0;

  get busy(): boolean {
    return this.#unfinished > 0;
  }

  run<T>(task: () => Promise<T>): Promise<T> {
    this.#unfinished++;
    const result = this.#tail.then(task).finally(() => this.#unfinished--);
    this.#tail = result.catch(() => {});
    return result;
  }

  async idle(): Promise<void> {
    await this.#tail;
  }
}

/** Says whether `work` has ended within `milliseconds`. The work goes on, and must report its own errors. */
export async function waitAtMost(milliseconds: number, work: Promise<unknown>): Promise<boolean> {
  return (await within(milliseconds, Promise.allSettled([work]))) !== undefined;
}

/** Runs `task` again and again, with a pause after each run. Returns the function that ends it. */
export function repeat(
  seconds: number,
  task: () => Promise<unknown>,
  onError: (error: unknown) => void,
  { firstAfterSeconds = seconds } = {},
): () => void {
  let stopped = false;
  const turn = async (): Promise<void> => {
    await task().catch(onError);
    if (!stopped) timer = setTimeout(turn, seconds * 1000).unref();
  };
  let timer = setTimeout(turn, firstAfterSeconds * 1000).unref();
  return () => {
    stopped = true;
    clearTimeout(timer);
  };
}
