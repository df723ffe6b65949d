import type { NriConfig } from "../config/nri.ts";
import type { Cluster } from "../kubernetes/cluster.ts";
import type { Services } from "../services/services.ts";
import type { Volumes } from "../volumes/types.ts";

/** What the parts of the plugin work with. */
export interface PluginContext {
  config: NriConfig;
  services: Services;
  volumes: Volumes;
  cluster(): Cluster;
}
