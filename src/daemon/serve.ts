// Puts the daemon together, and takes it apart again.
import type { Server } from "node:http";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import type { Logger } from "pino";
import { daemonRoutes } from "../adapters/api/routes/daemon.ts";
import { hookRoutes } from "../adapters/api/routes/hook.ts";
import { idmapRoute } from "../adapters/api/routes/idmap.ts";
import { jobRoutes } from "../adapters/api/routes/jobs.ts";
import { usageRoute } from "../adapters/api/routes/usage.ts";
import { volumeRoutes } from "../adapters/api/routes/volumes.ts";
import { listenForScrapes } from "../adapters/api/scrapes.ts";
import { createApiServer } from "../adapters/api/server.ts";
import type { Proxies } from "../adapters/csi/proxies/proxies.ts";
import type { Plugin } from "../adapters/nri/plugin.ts";
import { resolveDesiredState } from "../core/prepare/desired.ts";
import { createServices } from "../core/services/services.ts";
import { startTracking } from "../core/tracking/service.ts";
import { version } from "../package.ts";
import type { Config } from "../platform/config/schema.ts";
import { type KeptSocket, keepListening } from "../platform/host/kept-socket.ts";
import { LockFile } from "../platform/host/lock.ts";
import { shrinkWhenIdle } from "../platform/host/memory.ts";
import { ownerOnly, type SocketAccess, SocketFile } from "../platform/host/socket.ts";
import { ServiceManager } from "../platform/host/systemd.ts";
import { type Cause, readinessOf } from "../platform/schema/daemon.ts";
import { Serial, sharedWhilePending, within } from "../platform/util/async.ts";
import { errnoOf, messageOf, Refusal } from "../platform/util/errors.ts";
import { quote } from "../platform/util/escape.ts";
import { startPulse } from "./guard/pulse.ts";
import { createLog } from "./log.ts";
import { watchProcess } from "./process-metrics.ts";
import { reconnect, reloader } from "./reload.ts";
import { StartupTaint } from "./startup-taint.ts";

/** Only calls stuck on a dead mount take this long to stop. Their roots are marked already. */
const stopMilliseconds = 5000;
const lastAnswersMilliseconds = 250;

/**
 * Runs until `stopRequested` resolves with its reason. Throws a `Refusal` if the daemon cannot start.
 * `loadAgain` reads the config for a reload.
 */
export async function serve(
  config: Config,
  stopRequested: Promise<string>,
  loadAgain: () => Promise<Config>,
): Promise<void> {
  const log = createLog(config);
  const socketAccess = await socketAccessOf(config);
  const socketFile = new SocketFile(config.socket);
  await socketFile.claim();
  lockStateDir(config.stateDir, log);

  const services = createServices(config, log);
  const { registry, jobs } = services;
  watchProcess(registry);

  const systemd = new ServiceManager(log);
  const parts: { stop(): Promise<void> }[] = [jobs];
  const servers: Server[] = [];
  let proxies: Proxies | undefined;
  let plugin: Plugin | undefined;
  let apiSocket: KeptSocket | undefined;
  let isStopping = false;
  let stopPulse: (() => void) | undefined;
  const changes = new Serial();
  const taint = new StartupTaint(services, async () => [
    ...((await proxies?.obstacles()) ?? []),
    ...(config.nri && !plugin?.isConnected
      ? [{ cause: "the container runtime has not taken the NRI plugin on" }]
      : []),
  ]);
  try {
    const volumes = await startTracking(services);
    parts.unshift(volumes);
    const applyToProxies = (next: Config): Promise<void> =>
      changes.run(async () => {
        if (isStopping) throw new Refusal("unavailable", "the daemon is stopping");
        // gRPC costs megabytes, so a daemon with no proxy does not load it.
        if (next.csi?.length)
          proxies ??= new (await import("../adapters/csi/proxies/proxies.ts")).Proxies(services, volumes);
        await proxies?.open(next);
        reconnect(services, next);
        await proxies?.apply(next);
        if (apiSocket) taint.lift(next.kubernetes?.startupTaint);
      });
    const causesNow = async (): Promise<Cause[]> => {
      if (!apiSocket) return [{ cause: "starting", message: "the daemon is starting" }];
      if (isStopping) return [{ cause: "stopping", message: "the daemon is stopping" }];
      return [...apiSocket.causes(), ...((await proxies?.causes()) ?? [])];
    };
    // Probes that overlap share one round of calls: anyone on the network may be able to ask.
    const readiness = sharedWhilePending(async () => readinessOf(await causesNow()));

    // What can keep the daemon from starting comes before it gets into kubelet's way.
    const scrapes = config.metrics?.listen
      ? await listenForScrapes(config.metrics.listen, services, readiness)
      : undefined;
    if (scrapes) servers.push(scrapes.server);
    const routes = [
      ...jobRoutes(volumes, services),
      usageRoute(volumes, services),
      idmapRoute(services),
      ...volumeRoutes(volumes),
      ...hookRoutes(services),
      ...daemonRoutes(readiness, reloader(services, loadAgain, applyToProxies)),
    ];
    const api = await createApiServer(routes, services);
    await applyToProxies(config);
    apiSocket = await keepListening(socketFile, api, socketAccess, log);
    servers.push(api);
    if (config.nri) {
      const context = { config: config.nri, services, volumes };
      plugin = new (await import("../adapters/nri/plugin.ts")).Plugin(context);
      stopPulse = startPulse(config.socket, (err) => log.error({ err }, "cannot show the guard a pulse"));
    }
    taint.lift(config.kubernetes?.startupTaint);

    shrinkWhenIdle();
    systemd.ready();
    log.info({ version, socket: config.socket, metrics: scrapes?.address }, "ready");
    log.info({ signal: await stopRequested }, "stopping");
    systemd.stopping();
  } finally {
    isStopping = true;
    taint.lift(undefined);
    plugin?.stop();
    stopPulse?.();
    await changes.idle();
    await proxies?.drain();
    await shutDown(servers, apiSocket, parts, log);
    await proxies?.end();
    services.cluster.close();
  }
  log.info("stopped");
}

/** Callers that wait for a job are answered with its cancelled result before their connections close. */
async function shutDown(
  servers: Server[],
  apiSocket: KeptSocket | undefined,
  parts: { stop(): Promise<void> }[],
  log: Logger,
): Promise<void> {
  const closed = Promise.all(servers.map((server) => new Promise((resolve) => server.close(resolve))));
  apiSocket?.close();
  const stopped = parts.map((part) =>
    part.stop().catch((error) => log.error({ err: error }, "cannot stop cleanly")),
  );
  if (!(await within(stopMilliseconds, Promise.all(stopped)))) {
    log.warn("some work is stuck in its filesystem; leaving without it");
  }
  await Promise.race([closed, sleep(lastAnswersMilliseconds)]);
}

/** Two daemons would overwrite each other's records. A full or read-only disk is no reason to stay away. */
function lockStateDir(stateDir: string, log: Logger): void {
  try {
    if (new LockFile(join(stateDir, "daemon.lock"), 0o700).hold()) return;
  } catch (error) {
    log.warn({ stateDir, code: errnoOf(error) }, "cannot write to the state directory");
    return;
  }
  throw new Refusal("conflict", `a daemon already uses the state directory ${quote(stateDir)}`, {
    remedy: "stop it, or name another",
  });
}

/** `socketGroup` is looked up as a request's group is. */
async function socketAccessOf({ socket, socketGroup }: Config): Promise<SocketAccess> {
  if (socketGroup === undefined) return ownerOnly;
  try {
    return { mode: 0o660, gid: (await resolveDesiredState({ path: socket, group: socketGroup })).group };
  } catch (error) {
    throw new Refusal("invalid-request", `socketGroup: ${messageOf(error)}`);
  }
}
