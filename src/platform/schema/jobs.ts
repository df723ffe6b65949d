import * as z from "zod/mini";
import { type RefusalCode, refusalKinds } from "../util/errors.ts";
import { checkResultSchema, prepareResultSchema } from "./results.ts";

/** `deciding` ends in a skip, a refusal or a walk. `queued` waits for a conflicting job, with its root closed. */
const stepSchema = z.enum(["deciding", "queued", "walking", "sweeping", "tracking", "finished"]);
export type Step = z.infer<typeof stepSchema>;

const jobFacts = {
  kind: z.enum(["prepare", "check"]),
  /** When the job was submitted, in ISO 8601. */
  createdAt: z.string(),
  caller: z.object({
    door: z.enum(["api", "csi", "nri", "daemon"]),
    pid: z.optional(z.int()),
    uid: z.optional(z.int()),
  }),
  /** The pod that the job was started for, where that is known. */
  pod: z.optional(z.object({ namespace: z.string(), name: z.string(), claim: z.optional(z.string()) })),
  step: stepSchema,
  /** As in `Progress`, while it walks. */
  expected: z.optional(z.int()),
  shareDone: z.optional(z.number()),
  secondsLeft: z.optional(z.number()),
  /** How many later requests joined it. */
  joins: z.int(),
  threads: z.int(),
  /** Present if the job was refused after it was accepted; `cause` holds the message. */
  refusal: z.optional(z.enum(Object.keys(refusalKinds) as RefusalCode[])),
};

/** A job's result so far, and what the daemon knows about the job. */
export const jobRecordSchema = z.union([
  z.extend(checkResultSchema, jobFacts),
  z.extend(prepareResultSchema, jobFacts),
]);
export type JobRecord = z.infer<typeof jobRecordSchema>;

export const jobListSchema = z.object({ jobs: z.array(jobRecordSchema) });
export type JobList = z.infer<typeof jobListSchema>;

/** Who asked, for the log. `door` is the entry point. */
export type Caller = JobRecord["caller"];
