import { within } from "../jobs/waiting.ts";
import type { Call } from "./upstream.ts";

/** How long a step may take, at most `limitMs`, and still leave time to answer before the call's deadline. */
export function budgetMs({ deadline }: Pick<Call, "deadline">, limitMs: number): number {
  const left = deadline - Date.now();
  const margin = Math.min(left / 4, 5000);
  return Math.max(0, Math.floor(Math.min(limitMs, left - margin)));
}

/** The result of `work`, or undefined once the budget is spent or the caller has gone. The work goes on. */
export function withinCall<T>(call: Call, limitMs: number, work: Promise<T>): Promise<T | undefined> {
  const callerGone = new Promise<undefined>((resolve) => {
    call.signal.addEventListener("abort", () => resolve(undefined));
  });
  return within(budgetMs(call, limitMs), Promise.race([work, callerGone]));
}
