// The shape of each result. The engine imports only the types; the schemas feed the OpenAPI document.
import * as z from "zod/mini";
import { whyNotScannedSchema } from "./scan.ts";

const count = z.int().check(z.gte(0));

const jobStateSchema = z.enum(["queued", "running", "done", "skipped", "failed", "cancelled"]);
export type JobState = z.infer<typeof jobStateSchema>;

export const skipReasonSchema = z.enum(["root-matches", "super-privileged", "context-mount", "unsupported"]);
export type SkipReason = z.infer<typeof skipReasonSchema>;

/** Which way a volume went. */
export const strategySchema = z.enum(["skipped", "walked", "scanned", "swept", "mapped"]);
export type StrategyName = z.infer<typeof strategySchema>;

/** What ruled out a faster way. docs/fast-starts.md explains each. */
const whyNotFasterSchema = z.enum([
  "policy-always",
  "root-differs",
  "interrupted",
  "leftovers",
  "sweep-unfinished",
  "other-group-served",
  "tagging",
  "no-head-start",
  "wrong-entries",
  "idmap-off",
  "user-namespace",
  "id-zero",
  "root-unprepared",
  "needs-owner",
  "needs-relabel",
  "not-a-mount",
  "not-staged",
  "named-acl",
  "idmap-unavailable",
  "mapping-failed",
]);
export type WhyNotFaster = z.infer<typeof whyNotFasterSchema>;

const idSwapSchema = z.object({ onDisk: count, shown: count });
const idMappingSchema = z.object({ group: idSwapSchema, owner: z.optional(idSwapSchema) });
export type IdMapping = z.infer<typeof idMappingSchema>;

const partSchema = z.object({
  action: z.enum(["applied", "skipped", "incomplete"]),
  reason: z.optional(skipReasonSchema),
});
export type PartResult = z.infer<typeof partSchema>;

const failureSchema = z.object({ path: z.string(), op: z.string(), code: z.string() });
export type Failure = z.infer<typeof failureSchema>;

export const prepareResultSchema = z.object({
  id: z.string(),
  path: z.string(),
  state: jobStateSchema,
  ownership: z.optional(partSchema),
  label: z.optional(partSchema),
  scanned: count,
  changed: count,
  vanished: count,
  failed: count,
  failures: z.array(failureSchema),
  warnings: z.array(z.string()),
  mountsSkipped: z.array(z.string()),
  seconds: z.number(),
  /** Why the job failed, in one sentence. */
  cause: z.optional(z.string()),
  /** What the pod may be unable to use although the job went well, in one sentence. */
  note: z.optional(z.string()),
  /** Entries could not be listed. kubelet would keep the pod waiting for that, and so does volready. */
  podMustWait: z.optional(z.boolean()),
  /** Where this job kept its mark of unfinished work, if it wrote one. */
  mark: z.optional(z.enum(["xattr", "state-dir"])),
  strategy: z.optional(strategySchema),
  whyNotFaster: z.optional(whyNotFasterSchema),
  /** The cause of the work itself. `whyNotFaster` may name a setting or an obstacle in its place. */
  whyNotSkipped: z.optional(whyNotFasterSchema),
  whyNotScanned: z.optional(whyNotScannedSchema),
  /** The IDs that the target's mount swaps. */
  mapping: z.optional(idMappingSchema),
  /** Present when the pod started before the walk ended. `mended` entries had a wrong group, owner or label.
   * `leftAlone` entries are the pod's own, and were private or had changed since it started. */
  sweep: z.optional(z.object({ mended: count, leftAlone: count })),
  /** Present when the same pass assigned a project ID. */
  project: z.optional(z.object({ id: count, untaggable: count, foreign: count })),
});
export type PrepareResult = z.infer<typeof prepareResultSchema>;

const entryStateSchema = z.object({
  owner: z.optional(count),
  group: z.optional(count),
  /** Four octal digits. */
  mode: z.optional(z.string()),
  /** Null where the entry has no label. */
  label: z.optional(z.nullable(z.string())),
});
export type EntryState = z.infer<typeof entryStateSchema>;

export const checkResultSchema = z.extend(prepareResultSchema, {
  differing: count,
  /** An inode counts under each field in which it differs. */
  differingBy: z.optional(z.object({ owner: count, group: count, mode: count, label: count })),
  differences: z.array(z.object({ path: z.string(), have: entryStateSchema, want: entryStateSchema })),
});
export type CheckResult = z.infer<typeof checkResultSchema>;

const figureSchema = z.object({ bytes: count, inodes: count });

export const usageResultSchema = z.object({
  path: z.string(),
  bytes: count,
  inodes: count,
  method: z.enum(["quota", "statfs", "walk"]),
  limitBytes: z.optional(count),
  limitInodes: z.optional(count),
  projectId: z.optional(count),
  /** Present when a walk could not read some entries; the figures are then too low. */
  failed: z.optional(count),
  failures: z.optional(z.array(failureSchema)),
  /** Present when a walk passed mounts by. */
  mountsSkipped: z.optional(z.array(z.string())),
  /** Present with `compare`. */
  compare: z.optional(z.object({ quota: figureSchema, walk: figureSchema, explanation: z.string() })),
});
export type UsageResult = z.infer<typeof usageResultSchema>;
