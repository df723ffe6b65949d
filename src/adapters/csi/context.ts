import type { Services } from "../../core/services/services.ts";
import type { Volumes } from "../../core/volumes/types.ts";
import type { ProxyConfig } from "../../platform/config/csi.ts";
import type { Cluster, PodEvents } from "../../platform/kubernetes/cluster.ts";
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
