import { EventEmitter } from "node:events";
import type { Logger } from "pino";
import type { Config } from "../../platform/config/schema.ts";
import { MetricRegistry } from "../../platform/host/metrics.ts";
import { type Cluster, connectCluster } from "../../platform/kubernetes/cluster.ts";
import { Opener } from "../../platform/tree/opener.ts";
import { protectKubeletDir } from "../../platform/tree/system-dirs.ts";
import { JobManager } from "../jobs/manager.ts";
import { watchJobs } from "../jobs/metrics.ts";
import { type Events, JobReporter } from "../jobs/reporter.ts";
import { Turns } from "../jobs/turns.ts";
import { Walks } from "../jobs/walks.ts";
import { Tree } from "../prepare/tree.ts";
import { watchWaitingPods } from "../records/metrics.ts";
import { Records } from "../records/records.ts";
import { type AllowedPaths, allowPaths } from "./allowed-paths.ts";

/** What the daemon's parts share. Each part names the ones that it needs, with `Pick`. */
export interface Services {
  config: Config;
  log: Logger;
  registry: MetricRegistry;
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
  const registry = new MetricRegistry();
  // limits.connections bounds the listeners.
  const events: Events = new EventEmitter();
  events.setMaxListeners(0);
  const opener = new Opener({ patterns: [...config.allowedPaths, ...config.discover] });
  const reporter = new JobReporter(log, registry, events);
  const jobs = new JobManager(opener, reporter, config.limits.history);
  const { stateDir } = config;
  const turns = new Turns({
    config,
    reporter,
    open: (path, opening) => Tree.open(opener, path, opening, stateDir),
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
