import { Condition } from "./async.ts";

/** Time, in milliseconds. The simulation has a clock of its own. */
export interface Clock {
  /** Since 1970. It may step, so it serves only to compare with the times of files. */
  now(): number;
  /** Since some fixed moment. It never steps. */
  elapsed(): number;
  /** Resolves early on abort. */
  sleep(milliseconds: number, signal?: AbortSignal): Promise<void>;
}

export const systemClock: Clock = {
  now: () => Date.now(),
  // The first use of `performance` loads ten modules, and every skip asks the time.
  elapsed: () => process.uptime() * 1000,
  sleep: (milliseconds, signal) => new Condition().wait(milliseconds, signal),
};
