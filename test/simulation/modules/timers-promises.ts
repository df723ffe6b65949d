// Stands in for node:timers/promises.
export const setTimeout = (
  milliseconds: number,
  value?: unknown,
  { signal }: { signal?: AbortSignal } = {},
) =>
  new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    signal?.addEventListener("abort", () => reject(signal.reason));
    globalThis.setTimeout(resolve, milliseconds, value);
  });
