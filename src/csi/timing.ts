import { setTimeout as sleep } from "node:timers/promises";
import type { Call } from "./upstream.ts";

/** How long a step may take, at most `limitMs`, and still leave time to answer before the call's deadline. */
export function budgetMs({ deadline }: Pick<Call, "deadline">, limitMs: number): number {
  const left = deadline - Date.now();
  const margin = Math.min(left / 4, 5000);
  return Math.max(0, Math.floor(Math.min(limitMs, left - margin)));
}

/** The result of `work`, or undefined once the budget is spent or the caller has gone. The work goes on. */
export async function within<T>(call: Call, limitMs: number, work: Promise<T>): Promise<T | undefined> {
  const done = new AbortController();
  const stop = (): void => done.abort();
  call.signal.addEventListener("abort", stop);
  const timeUp = sleep(budgetMs(call, limitMs), undefined, { signal: done.signal }).catch(() => undefined);
  try {
    return await Promise.race([work, timeUp]);
  } finally {
    call.signal.removeEventListener("abort", stop);
    stop();
  }
}
