// The edges of the history that is being played. The modules that stand in for the real ones reach them here.
import type { ApiServer } from "./api-server.ts";
import type { Clock } from "./clock.ts";
import type { Driver } from "./driver.ts";
import type { Kernel } from "./kernel.ts";
import type { MemoryWalk } from "./walk.ts";

export const current = {} as {
  clock: Clock;
  kernel: Kernel;
  driver: Driver;
  api: ApiServer;
  /** Ends the history as a failure. */
  fail(fault: string): void;
  /** For the transcripts. */
  onMetric?(name: string, labels: object, value: number): void;
  /** For replay.test.ts. */
  onWalk?(walk: MemoryWalk, mapping: object | undefined): void;
};
