// Puts the daemon together, and takes it apart again.
import type { Server } from "node:http";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { destination, type Logger, pino, stdTimeFunctions } from "pino";
import { jobRoutes } from "../api/routes/jobs.ts";
import { usageRoute } from "../api/routes/usage.ts";
import { volumeRoutes } from "../api/routes/volumes.ts";
import { listenForScrapes } from "../api/scrapes.ts";
import { createApiServer } from "../api/server.ts";
import type { Config } from "../config/schema.ts";
import { shrinkWhenIdle } from "../host/memory.ts";
import { listenOnSocket, lockForLife, lockSocket } from "../host/socket.ts";
import { ServiceManager } from "../host/systemd.ts";
import { version } from "../package.ts";
import { resolveDesiredState } from "../prepare/desired.ts";
import { createServices } from "../services/services.ts";
import { within } from "../util/async.ts";
import { errnoOf, messageOf, Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { startVolumes } from "../volumes/service.ts";
import { watchProcess } from "./process-metrics.ts";

/** Only calls stuck on a dead mount take this long to stop. Their roots are marked already. */
const stopMilliseconds = 5000;
const lastAnswersMilliseconds = 250;

/** Runs until `stopRequested` resolves with its reason. Throws a `Refusal` if the daemon cannot start. */
export async function serve(config: Config, stopRequested: Promise<string>): Promise<void> {
  const log = createLog(config);
  const socketGroup = await socketGroupOf(config);
  await lockSocket(config.socket);
  lockStateDir(config.stateDir, log);

  const services = createServices(config, log);
  const { registry, events, jobs } = services;
  watchProcess(registry);

  const systemd = new ServiceManager(log);
  const parts: { stop(): Promise<void> }[] = [jobs];
  const servers: Server[] = [];
  try {
    const volumes = await startVolumes(services);
    parts.unshift(volumes);
    if (config.csi?.length) {
      const { startCsiProxies } = await import("../csi/proxy.ts");
      parts.unshift(await startCsiProxies(services, volumes));
    }
    const scrapes = config.metrics?.listen
      ? await listenForScrapes(config.metrics.listen, services)
      : undefined;
    if (scrapes) servers.push(scrapes.server);
    const routes = [...jobRoutes(volumes, services), usageRoute(volumes, services), ...volumeRoutes(volumes)];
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
function lockStateDir(stateDir: string, log: Logger): void {
  try {
    if (lockForLife(join(stateDir, "daemon.lock"), 0o700)) return;
  } catch (error) {
    log.warn({ stateDir, code: errnoOf(error) }, "cannot write to the state directory");
    return;
  }
  throw new Refusal("conflict", `a daemon already uses the state directory ${quote(stateDir)}`, {
    remedy: "stop it, or name another",
  });
}

/** The ID of `socketGroup`, looked up as a request's group is. */
async function socketGroupOf({ socket, socketGroup }: Config): Promise<number | undefined> {
  if (socketGroup === undefined) return undefined;
  try {
    return (await resolveDesiredState({ path: socket, group: socketGroup })).group;
  } catch (error) {
    throw new Refusal("invalid-request", `socketGroup: ${messageOf(error)}`);
  }
}
