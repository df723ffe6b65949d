export { check, type Options, prepare, usage } from "./core/operations.ts";
export { cancelJob, listJobs } from "./platform/client/jobs.ts";
export { listVolumes, track, untrack } from "./platform/client/volumes.ts";
export type { JobRecord } from "./platform/schema/jobs.ts";
export type { Progress } from "./platform/schema/options.ts";
export type { PrepareRequest, UsageRequest } from "./platform/schema/request.ts";
export type {
  CheckResult,
  Failure,
  JobState,
  PrepareResult,
  SkipReason,
  UsageResult,
} from "./platform/schema/results.ts";
export type { TrackRequest, UntrackResult, Volume } from "./platform/schema/volumes.ts";
export { Refusal, type RefusalCode } from "./platform/util/errors.ts";
export { escapeName, unescapeName } from "./platform/util/escape.ts";
