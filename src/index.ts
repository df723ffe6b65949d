export * from "./client/index.ts";
export { Refusal, type RefusalCode } from "./errors.ts";
export { escapeName, unescapeName } from "./escape.ts";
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
