import type { Services } from "../daemon/services.ts";
import type { PodReader } from "../kubernetes/pods.ts";
import type { Volumes } from "../volumes/types.ts";
import type { ProxyConfig } from "./config.ts";
import type { ProxyMetrics } from "./metrics.ts";

/** What the parts of one proxy work with. */
export interface ProxyContext {
  config: ProxyConfig;
  services: Services;
  volumes: Volumes;
  pods: PodReader;
  metrics: ProxyMetrics;
}
