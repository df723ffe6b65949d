// Puts the daemon together, and takes it apart again.
import type { Server } from "node:http";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { destination, type Logger, pino, stdTimeFunctions } from "pino";
import { Registry } from "prom-client";
import { jobRoutes } from "../api/job-routes.ts";
import { createApiServer } from "../api/server.ts";
import { usageRoute } from "../api/usage-route.ts";
import type { Config } from "../config/schema.ts";
import { errnoOf, Refusal } from "../errors.ts";
import { quote } from "../escape.ts";
import { JobManager } from "../jobs/manager.ts";
import { JobReporter } from "../jobs/reporter.ts";
import { within } from "../jobs/waiting.ts";
import { JobMetrics, watchJobs } from "../metrics/jobs.ts";
import { listenForScrapes } from "../metrics/listener.ts";
import { watchProcess } from "../metrics/process.ts";
import { version } from "../package.ts";
import { startVolumes, volumeRoutes } from "../volumes/index.ts";
import { allowPaths } from "./allowed-paths.ts";
import { Events } from "./events.ts";
import { socketGroupOf } from "./group.ts";
import { lockForLife } from "./lock.ts";
import { shrinkWhenIdle } from "./memory.ts";
import type { Services } from "./services.ts";
import { claimSocket, listenOnSocket } from "./socket.ts";
import { ServiceManager } from "./systemd.ts";

/** Only calls stuck on a dead mount take this long to stop. Their roots are marked already. */
const stopMilliseconds = 5000;
const lastAnswersMilliseconds = 250;

/** Runs until `stopRequested` resolves with its reason. Throws a `Refusal` if the daemon cannot start. */
export async function serve(config: Config, stopRequested: Promise<string>): Promise<void> {
  const log = createLog(config);
  const socketGroup = await socketGroupOf(config);
  await claimSocket(config.socket);
  claimStateDir(config.stateDir, log);

  const registry = new Registry();
  const events = new Events();
  const jobs = new JobManager(config, new JobReporter(log, new JobMetrics(registry), events));
  const services: Services = {
    config,
    log,
    registry,
    jobs,
    events,
    allowedPaths: allowPaths(config.allowedPaths),
  };
  watchJobs(registry, jobs);
  watchProcess(registry);

  const systemd = new ServiceManager(log);
  const parts: { stop(): Promise<void> }[] = [jobs];
  const servers: Server[] = [];
  try {
    const volumes = await startVolumes(services);
    parts.unshift(volumes);
    if (config.csi?.length) {
      const { startCsiProxies } = await import("../csi/index.ts");
      parts.unshift(await startCsiProxies(services, volumes));
    }
    const scrapes = config.metrics?.listen
      ? await listenForScrapes(config.metrics.listen, services)
      : undefined;
    if (scrapes) servers.push(scrapes.server);
    const routes = [
      ...jobRoutes(jobs, volumes, services),
      usageRoute(volumes, services),
      ...volumeRoutes(volumes),
    ];
    const api = await createApiServer(routes, services, events);
    await listenOnSocket(api, config.socket, socketGroup);
    servers.push(api);

    shrinkWhenIdle(log);
    systemd.ready();
    log.info({ version, socket: config.socket, metrics: scrapes?.address }, "ready");
    log.info({ signal: await stopRequested }, "stopping");
    systemd.stopping();
  } finally {
    await shutDown(servers, parts, log);
  }
  log.info("stopped");
}

/** Callers that wait for a job are answered with its cancelled result before their connections close. */
async function shutDown(servers: Server[], parts: { stop(): Promise<void> }[], log: Logger): Promise<void> {
  const closed = Promise.all(servers.map((server) => new Promise((resolve) => server.close(resolve))));
  const stopped = parts.map((part) =>
    part.stop().catch((error) => log.error({ err: error }, "cannot stop cleanly")),
  );
  if (!(await within(stopMilliseconds, Promise.all(stopped)))) {
    log.warn("some work is stuck in its filesystem; leaving without it");
  }
  await Promise.race([closed, sleep(lastAnswersMilliseconds)]);
}

function createLog({ logLevel }: Config): Logger {
  // Written at once, so a crash loses no line. A log that cannot be written must not stop the work.
  const stream = destination({ fd: 2, sync: true, maxLength: 1024 * 1024 }).on("error", () => {});
  const formatters = { level: (level: string): object => ({ level }) };
  return pino({ level: logLevel, base: null, timestamp: stdTimeFunctions.isoTime, formatters }, stream);
}

/** Two daemons would overwrite each other's records. A full or read-only disk is no reason to stay away. */
function claimStateDir(stateDir: string, log: Logger): void {
  try {
    if (lockForLife(join(stateDir, "daemon.lock"), 0o700)) return;
  } catch (error) {
    log.warn({ stateDir, code: errnoOf(error) }, "cannot write to the state directory");
    return;
  }
  throw new Refusal(
    "conflict",
    `a daemon already uses the state directory ${quote(stateDir)}; stop it, or name another`,
  );
}
