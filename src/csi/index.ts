import type { Services } from "../daemon/services.ts";
import { createPodReader, noPodReader } from "../kubernetes/pods.ts";
import type { Volumes } from "../volumes/types.ts";
import { readsPods } from "./config.ts";
import { registerCsiMetrics } from "./metrics.ts";
import { startProxy } from "./proxy.ts";
import type { Listener } from "./server.ts";

/** Starts one proxy for each entry of `csi`. The Kubernetes client is loaded only if one reads pods. */
export async function startCsiProxies(services: Services, volumes: Volumes): Promise<Listener> {
  const { csi = [], kubernetes } = services.config;
  const listeners: Listener[] = [];
  const stop = async (): Promise<void> => void (await Promise.all(listeners.map((one) => one.stop())));
  const metricsFor = registerCsiMetrics(services.registry);
  const pods = kubernetes && csi.some(readsPods) ? await createPodReader(kubernetes) : noPodReader;
  try {
    for (const config of csi) {
      const { listen, upstream, passthrough } = config;
      listeners.push(await startProxy({ config, services, volumes, pods, metrics: metricsFor(listen) }));
      services.log.info({ listen, upstream, passthrough }, "CSI proxy listening");
    }
  } catch (error) {
    await stop();
    throw error;
  }
  return { stop };
}
