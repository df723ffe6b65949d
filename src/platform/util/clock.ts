import { Condition } from "./async.ts";

/** Time, in milliseconds. */
export const systemClock = {
  /** Since 1970. It may step, so it serves only to compare with the times of files. */
  now: (): number => Date.now(),
  /** It never steps. The first use of `performance` would load ten modules, and every skip asks the time. */
  elapsed: (): number => process.uptime() * 1000,
  /** Resolves early on abort. */
  sleep: (milliseconds: number, signal?: AbortSignal): Promise<void> =>
    new Condition().wait(milliseconds, signal),
};
