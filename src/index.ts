export { cancelJob, listJobs } from "./client/jobs.ts";
export { listVolumes, track, untrack } from "./client/volumes.ts";
export { check, type Options, prepare, usage } from "./operations.ts";
export type { JobRecord } from "./schema/jobs.ts";
export type { Progress } from "./schema/options.ts";
export type { PrepareRequest, UsageRequest } from "./schema/request.ts";
export type {
  CheckResult,
  Failure,
  JobState,
  PrepareResult,
  SkipReason,
  UsageResult,
} from "./schema/results.ts";
export type { TrackRequest, UntrackResult, Volume } from "./schema/volumes.ts";
export { Refusal, type RefusalCode } from "./util/errors.ts";
export { escapeName, unescapeName } from "./util/escape.ts";
