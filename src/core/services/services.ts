import type { Logger } from "pino";
import { Registry } from "prom-client";
import type { Config } from "../../platform/config/schema.ts";
import { type Cluster, connectCluster } from "../../platform/kubernetes/cluster.ts";
import { Opener } from "../../platform/tree/opener.ts";
import { protectKubeletDir } from "../../platform/tree/system-dirs.ts";
import { JobManager } from "../jobs/manager.ts";
import { JobMetrics, watchJobs } from "../jobs/metrics.ts";
import { JobReporter } from "../jobs/reporter.ts";
import { Turns } from "../jobs/turns.ts";
import { Walks } from "../jobs/walks.ts";
import { DiskTree } from "../prepare/disk.ts";
import { watchWaitingPods } from "../records/metrics.ts";
import { Records } from "../records/records.ts";
import { type AllowedPaths, allowPaths } from "./allowed-paths.ts";
import { Events } from "./events.ts";

/** What the daemon's parts share. Each part names the ones that it needs, with `Pick`. */
export interface Services {
  config: Config;
  log: Logger;
  registry: Registry;
  events: Events;
  allowedPaths: AllowedPaths;
  /** A reload may replace it, so it is read at each use. */
  cluster: Cluster;
  opener: Opener;
  jobs: JobManager;
  turns: Turns;
  walks: Walks;
  records: Records;
}

export function createServices(config: Config, log: Logger): Services {
  protectKubeletDir(config.kubeletDir);
  const registry = new Registry();
  const events = new Events();
  const opener = new Opener({ patterns: [...config.allowedPaths, ...config.discover] });
  const reporter = new JobReporter(log, new JobMetrics(registry), events);
  const jobs = new JobManager(opener, reporter, config.limits.history);
  const { stateDir } = config;
  const turns = new Turns({
    config,
    reporter,
    open: (path, opening) => DiskTree.open(opener, path, opening, stateDir),
  });
  const records = new Records(stateDir, log);
  watchWaitingPods(registry, records);
  watchJobs(registry, jobs, opener);
  return {
    config,
    log,
    registry,
    events,
    allowedPaths: allowPaths(config.allowedPaths),
    cluster: connectCluster(config, log),
    opener,
    jobs,
    turns,
    walks: new Walks(jobs, turns),
    records,
  };
}
