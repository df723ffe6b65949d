import * as z from "zod/mini";
import { type RefusalCode, refusalKinds } from "../util/errors.ts";
import { checkResultSchema, prepareResultSchema } from "./results.ts";

const jobFacts = {
  kind: z.enum(["prepare", "check"]),
  /** When the job was submitted, in ISO 8601. */
  createdAt: z.string(),
  caller: z.object({
    door: z.enum(["api", "csi", "daemon"]),
    pid: z.optional(z.int()),
    uid: z.optional(z.int()),
  }),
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
