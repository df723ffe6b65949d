import type { ProxyConfig } from "../config/csi.ts";
import type { PodReader } from "../kubernetes/pods.ts";
import type { Services } from "../services/services.ts";
import type { Volumes } from "../volumes/types.ts";
import type { ProxyMetrics } from "./metrics.ts";

/** What the parts of one proxy work with. */
export interface ProxyContext {
  config: ProxyConfig;
  services: Services;
  volumes: Volumes;
  pods: PodReader;
  metrics: ProxyMetrics;
}
