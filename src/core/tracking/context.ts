import type { QuotaConfig } from "../../platform/config/quota.ts";
import type { Condition } from "../../platform/util/async.ts";
import type { ProjectFiles } from "../quota/project-files.ts";
import type { Services } from "../services/services.ts";
import type { LimitWatch } from "./monitor/limits.ts";
import type { VolumeMetrics } from "./monitor/metrics.ts";
import type { VolumeStore } from "./store/store.ts";

/** What the steps of tracking work with. */
export interface Tracking extends Pick<Services, "log" | "events" | "opener" | "jobs" | "walks"> {
  config: QuotaConfig;
  quotasOn: boolean;
  cluster(): Services["cluster"];
  metrics: VolumeMetrics;
  store: VolumeStore;
  files: ProjectFiles;
  limits: LimitWatch;
  /** The readings of counters that are under way, by device. One that hangs holds up only its own volumes. */
  readings: Map<number | undefined, Promise<void>>;
  /** Notified when a volume may have come to need walks. */
  walkWanted: Condition;
  stopping: AbortSignal;
}
