import type { Services } from "../../core/services/services.ts";
import type { Tracker } from "../../core/tracking/tracker.ts";
import type { NriConfig } from "../../platform/config/nri.ts";

/** What the parts of the plugin work with. */
export interface PluginContext {
  config: NriConfig;
  services: Services;
  volumes: Tracker;
}
