import type { VolumePod } from "../../core/records/record.ts";
import type { Services } from "../../core/services/services.ts";
import type { Tracker } from "../../core/tracking/tracker.ts";
import type { WorkerContext } from "../../core/workers/context.ts";
import { VolumeWorker } from "../../core/workers/worker.ts";
import { type ProxyConfig, proxyName } from "../../platform/config/csi.ts";
import type { ProxyMetrics } from "./metrics.ts";

/** What the parts of one proxy work with. */
export interface ProxyContext {
  config: ProxyConfig;
  services: Services;
  volumes: Tracker;
  metrics: ProxyMetrics;
}

/** A reload changes the proxy's config while a sweep goes on, so it is read at each use. */
export const workerContextOf = (context: ProxyContext): WorkerContext => ({
  services: context.services,
  volumes: context.volumes,
  caller: { door: "csi" },
  get bestEffort() {
    return context.config.onFailure === "continue";
  },
});

export const workerOf = (context: ProxyContext, volumeId: string): VolumeWorker =>
  new VolumeWorker(
    workerContextOf(context),
    context.services.records.of(proxyName(context.config), volumeId),
  );

export const podsOf = ({ config, services }: ProxyContext): VolumePod[] =>
  services.records.pods().filter(({ volume }) => volume.source === proxyName(config));
