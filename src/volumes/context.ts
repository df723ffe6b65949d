import type { Logger } from "pino";
import type { QuotaConfig } from "../config/quota.ts";
import type { JobManager } from "../jobs/manager.ts";
import type { Walks } from "../jobs/walks.ts";
import type { ProjectFiles } from "../quota/project-files.ts";
import type { Opener } from "../tree/opener.ts";
import type { Serial } from "../util/async.ts";
import type { LimitWatch } from "./monitor/limits.ts";
import type { VolumeCounters } from "./monitor/metrics.ts";
import type { FallbackWalker } from "./monitor/walker.ts";
import type { VolumeStore } from "./store/store.ts";

/** What the steps of tracking share. */
export interface Context {
  config: QuotaConfig;
  log: Logger;
  opener: Opener;
  jobs: JobManager;
  walks: Walks;
  tallies: VolumeCounters;
  store: VolumeStore;
  files: ProjectFiles;
  limits: LimitWatch;
  walker: FallbackWalker;
  /** One volume is admitted at a time, so that two cannot claim one tree. Nothing that may hang runs here. */
  admissions: Serial;
  /** Paths that were released because their directory had gone. An `untrack` that comes later still succeeds. */
  vanished: Set<string>;
  stopping: AbortSignal;
}
