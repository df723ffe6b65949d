import type { Logger } from "pino";
import type { Registry } from "prom-client";
import type { Config } from "../config/schema.ts";
import type { Jobs } from "../jobs/types.ts";
import type { AllowedPaths } from "./allowed-paths.ts";
import type { Events } from "./events.ts";

/** What the daemon lends to each of its parts. */
export interface Services {
  config: Config;
  log: Logger;
  registry: Registry;
  jobs: Jobs;
  events: Pick<Events, "publish">;
  allowedPaths: AllowedPaths;
}
