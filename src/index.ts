export { cancelJob, listJobs } from "./client/operations.ts";
export { Refusal, type RefusalCode } from "./errors.ts";
export { escapeName, unescapeName } from "./escape.ts";
export type { JobRecord } from "./jobs/listing.ts";
export { check, type Options, prepare, usage } from "./operations.ts";
export type { Progress } from "./request/options.ts";
export type {
  CheckResult,
  Failure,
  JobState,
  PrepareResult,
  SkipReason,
  UsageResult,
} from "./request/results.ts";
export type { PrepareRequest, UsageRequest } from "./request/schema.ts";
export { listVolumes, track, untrack } from "./volumes/client.ts";
export type { TrackRequest, UntrackResult, Volume } from "./volumes/schema.ts";
