import type { Logger } from "pino";
import type { Jobs } from "../jobs/types.ts";
import type { QuotaConfig } from "./config.ts";
import type { Ledger } from "./ledger.ts";
import type { LimitWatch } from "./limits.ts";
import type { Tallies } from "./metrics.ts";
import type { ProjectFiles } from "./project-files.ts";
import type { Serial } from "./serial.ts";
import type { FallbackWalker } from "./walker.ts";

/** What the steps of tracking share. */
export interface Context {
  config: QuotaConfig;
  log: Logger;
  jobs: Jobs;
  tallies: Tallies;
  ledger: Ledger;
  files: ProjectFiles;
  limits: LimitWatch;
  walker: FallbackWalker;
  /** One volume is admitted at a time, so that two cannot claim one tree. Nothing that may hang runs here. */
  admissions: Serial;
  /** Paths that were released because their directory had gone. An `untrack` that comes later still succeeds. */
  vanished: Set<string>;
  stopping: AbortSignal;
}
