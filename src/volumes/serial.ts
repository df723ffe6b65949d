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

/** Waits for `work`, but no longer than `milliseconds`. The work goes on, and must report its own errors. */
export async function waitAtMost(milliseconds: number, work: Promise<unknown>): Promise<void> {
  let timer: NodeJS.Timeout | undefined;
  const late = new Promise((resolve) => {
    timer = setTimeout(resolve, milliseconds);
  });
  await Promise.race([work.catch(() => {}), late]);
  clearTimeout(timer);
}

/** Runs `task` again and again, with a pause after each run. Returns the function that ends it. */
export function repeat(
  seconds: number,
  task: () => Promise<void>,
  onError: (error: unknown) => void,
): () => void {
  let stopped = false;
  const timer = setTimeout(async () => {
    await task().catch(onError);
    if (!stopped) timer.refresh();
  }, seconds * 1000).unref();
  return () => {
    stopped = true;
    clearTimeout(timer);
  };
}
