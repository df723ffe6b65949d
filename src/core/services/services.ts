import type { Logger } from "pino";
import { Registry } from "prom-client";
import type { Config } from "../../platform/config/schema.ts";
import { Opener } from "../../platform/tree/opener.ts";
import { protectKubeletDir } from "../../platform/tree/system-dirs.ts";
import { systemClock } from "../../platform/util/clock.ts";
import { JobManager } from "../jobs/manager.ts";
import { JobMetrics, watchJobs } from "../jobs/metrics.ts";
import { JobReporter } from "../jobs/reporter.ts";
import type { Walks } from "../jobs/walks.ts";
import { resolveDesiredState } from "../prepare/desired.ts";
import { DiskTree } from "../prepare/disk.ts";
import { watchWaitingPods } from "../workers/metrics.ts";
import { Workers } from "../workers/workers.ts";
import { type AllowedPaths, allowPaths } from "./allowed-paths.ts";
import { Events } from "./events.ts";

/** What the daemon's parts share. Each part names the ones that it needs, with `Pick`. */
export interface Services {
  config: Config;
  log: Logger;
  registry: Registry;
  events: Events;
  allowedPaths: AllowedPaths;
  opener: Opener;
  jobs: JobManager;
  /** The same object as `workers`, for the parts that have no pods. */
  walks: Walks;
  workers: Workers;
}

export function createServices(config: Config, log: Logger): Services {
  protectKubeletDir(config.kubeletDir);
  const registry = new Registry();
  const events = new Events();
  const opener = new Opener({ patterns: [...config.allowedPaths, ...config.discover] });
  const reporter = new JobReporter(log, new JobMetrics(registry), events);
  const jobs = new JobManager(opener, reporter, config.limits.history);
  const { limits, stateDir, threads, maxCallsPerSecond, ioPriority } = config;
  const workers = new Workers({
    clock: systemClock,
    jobs,
    reporter,
    limits,
    pacing: { threads, maxCallsPerSecond, ioPriority },
    open: (path, opening) => DiskTree.open(opener, path, opening, stateDir),
    resolve: resolveDesiredState,
  });
  watchWaitingPods(registry, workers);
  watchJobs(registry, jobs, opener);
  return {
    config,
    log,
    registry,
    events,
    allowedPaths: allowPaths(config.allowedPaths),
    opener,
    jobs,
    walks: workers,
    workers,
  };
}
