import type { ProxyConfig } from "../config/csi.ts";
import type { Cluster, PodEvents } from "../kubernetes/cluster.ts";
import type { Services } from "../services/services.ts";
import type { Volumes } from "../volumes/types.ts";
import type { ProxyMetrics } from "./metrics.ts";

/** What the parts of one proxy work with. */
export interface ProxyContext {
  config: ProxyConfig;
  services: Services;
  volumes: Volumes;
  cluster: Cluster;
  podEvents: PodEvents;
  metrics: ProxyMetrics;
}
