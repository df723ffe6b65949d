// One life of the daemon, put together as src/daemon/serve.ts does. No other file of the simulation calls the product.
import * as z from "zod/mini";
import { registerCsiMetrics } from "../../src/adapters/csi/metrics.ts";
import { CsiProxy } from "../../src/adapters/csi/proxy.ts";
import { Plugin } from "../../src/adapters/nri/plugin.ts";
import { createServices } from "../../src/core/services/services.ts";
import { startTracking } from "../../src/core/tracking/service.ts";
import { reloader } from "../../src/daemon/reload.ts";
import { configSchema } from "../../src/platform/config/schema.ts";
import { driverName } from "./edges/api-server.ts";
import { current } from "./edges/current.ts";
import type { Reply } from "./edges/driver.ts";
import { sharedDisk } from "./edges/kernel.ts";
import type { Setting } from "./history.ts";

const parsed = new Map<string, object>();

/** `written` is as in the config file. */
export function configFrom(written: object) {
  const key = JSON.stringify(written);
  if (!parsed.has(key)) parsed.set(key, z.parse(configSchema, JSON.parse(key)));
  return { ...parsed.get(key) };
}

export function configOf(setting: Setting) {
  const { modes, owner, tracking, headStart, idmap, labelBy, onFailure, passthrough } = setting;
  const shared = {
    modes,
    owner,
    track: tracking === "track",
    limit: tracking === "limit" ? "size" : undefined,
  };
  const label = labelBy && "pod";
  const csi = {
    ...shared,
    driver: driverName,
    policy: "pod",
    backgroundAfterSeconds: headStart,
    idmap,
    label,
    labelBy,
    onFailure,
    passthrough,
  };
  return configFrom({
    kubernetes: { nodeName: "node" },
    allowedPaths: setting.forbidsPaths ? [] : setting.source === "nri" ? [`${sharedDisk}/*`] : undefined,
    ...(setting.source === "nri"
      ? {
          nri: {
            ...shared,
            modes: modes === "needed" ? undefined : modes,
            storageClasses: ["class"],
            policy: "pod",
          },
        }
      : { csi: [csi] }),
  });
}

const proxyConfigOf = ({ csi: [entry] }) => ({
  ...entry,
  listen: "/proxy.sock",
  upstream: "/driver.sock",
  fsGroupPolicy: entry.fsGroupPolicy ?? "File",
});

/** The log can only make a history fail: with a programming error that the daemon has caught. */
export function logOf(tell?: (line: string) => void) {
  const write = (fields, message) => {
    if (fields?.err instanceof TypeError || fields?.err instanceof ReferenceError)
      current.fail(`${message}: ${fields.err.stack}`);
    if (/is not a function|Cannot read properties/.test(fields?.cause))
      current.fail(`${message}: ${fields.cause}`);
    tell?.(`${message ?? ""} ${JSON.stringify(fields)}`);
  };
  return { trace() {}, debug() {}, info: write, warn: write, error: write };
}

/** `endpoint.isAttached` says whether kubelet's calls lead here. */
export async function assemble(config, log, endpoint: { isAttached: boolean }) {
  const services = createServices(config, log);
  const volumes = await startTracking(services);
  if (config.nri) return { services, plugin: new Plugin({ config: config.nri, services, volumes }) };

  const metrics = registerCsiMetrics(services.registry)(driverName);
  const proxy = new CsiProxy({ config: proxyConfigOf(config), services, volumes, metrics });
  const handler = proxy.handlerAt(Object.assign(endpoint, { renew: () => endpoint.isAttached }));
  setInterval(() => proxy.tick(), 1000);
  return {
    services,
    attach() {
      proxy.noteAttach();
      proxy.startWalks();
    },
    handBack: () => proxy.stopWalks(),
    reload: (next: object) =>
      reloader(
        services,
        async () => next,
        async (loaded) => proxy.configure(proxyConfigOf(loaded)),
      )(),
    serve(method: string, request: Buffer, signal: AbortSignal, reply: (reply: Reply) => void): void {
      const call = { method, request, metadata: {}, deadline: Date.now() + 120_000, signal };
      handler.serve({ path: method, call, reply, fence() {} });
    },
  };
}

export type Daemon = Awaited<ReturnType<typeof assemble>>;
