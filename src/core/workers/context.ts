import type { Caller } from "../../platform/schema/jobs.ts";
import type { Services } from "../services/services.ts";
import type { Tracker } from "../tracking/tracker.ts";

/** What the workers of one CSI proxy, or of the NRI plugin, work with. */
export interface WorkerContext {
  readonly services: Services;
  readonly volumes: Tracker;
  readonly caller: Caller;
  /** A pod starts even if some of its work fails. */
  readonly bestEffort: boolean;
}
