import { status } from "@grpc/grpc-js";
import { hasSockets } from "../config/csi.ts";
import { connectCluster } from "../kubernetes/cluster.ts";
import type { Services } from "../services/services.ts";
import type { Volumes } from "../volumes/types.ts";
import { addCapabilities, stage } from "./capabilities.ts";
import type { ProxyContext } from "./context.ts";
import { nodeMethods } from "./messages.ts";
import { methodName, registerCsiMetrics } from "./metrics.ts";
import { Publisher } from "./publish/publisher.ts";
import { finish, type Interceptor, intercept, relay, type Stream } from "./relay.ts";
import { type Listener, listenForAnyMethod } from "./server.ts";
import { answerStats } from "./stats.ts";
import { ownAnswer } from "./upstream.ts";

function interceptorsFor(context: ProxyContext): Map<string, Interceptor> {
  if (context.config.passthrough) return new Map();
  const publisher = new Publisher(context);
  return new Map<string, Interceptor>([
    [nodeMethods.capabilities, (call) => addCapabilities(context.config, call)],
    [nodeMethods.stage, (call) => stage(context.config, call)],
    [nodeMethods.publish, (call) => publisher.publish(call)],
    [nodeMethods.unpublish, (call) => publisher.unpublish(call)],
    [nodeMethods.stats, (call) => answerStats(context, call)],
  ]);
}

export function startProxy(context: ProxyContext): Promise<Listener> {
  const { config, services, metrics } = context;
  const interceptors = interceptorsFor(context);

  // Messages, metadata and the driver's status text may all hold secrets, so none of them is logged.
  async function serve(stream: Stream): Promise<void> {
    const started = performance.now();
    const path = stream.getPath();
    const about = { proxy: config.listen, method: methodName(path) };
    let code: status;
    try {
      const interceptor = interceptors.get(path);
      code = await (interceptor ? intercept(stream, interceptor) : relay(stream, config.upstream));
    } catch (error) {
      services.log.error({ ...about, err: error }, "a CSI call failed inside volready");
      code = finish(stream, ownAnswer(status.UNAVAILABLE, "an internal error; see the daemon's log"));
    }
    const seconds = (performance.now() - started) / 1000;
    metrics.called(path, code, seconds);
    services.log.debug({ ...about, code: status[code], seconds }, "CSI call");
  }

  return listenForAnyMethod(config.listen, (stream) => void serve(stream));
}

/** Starts one proxy for each entry of `csi`. */
export async function startCsiProxies(services: Services, volumes: Volumes): Promise<Listener> {
  const { csi = [] } = services.config;
  const listeners: Listener[] = [];
  const stop = async (): Promise<void> => void (await Promise.all(listeners.map((one) => one.stop())));
  const metricsFor = registerCsiMetrics(services.registry);
  const cluster = connectCluster(services.config, services.log);
  const { podEvents } = cluster;
  try {
    for (const config of csi.filter(hasSockets)) {
      const { listen, upstream, passthrough } = config;
      listeners.push(
        await startProxy({ config, services, volumes, cluster, podEvents, metrics: metricsFor(listen) }),
      );
      services.log.info({ listen, upstream, passthrough }, "CSI proxy listening");
    }
  } catch (error) {
    await stop();
    throw error;
  }
  return { stop };
}
