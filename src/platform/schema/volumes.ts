// Requests and results of track, untrack and volumes, the same for the CLI, the library and the API.
import * as z from "zod/mini";
import { pathSchema } from "./request.ts";

const count = z.int().check(z.gte(0));

const quantityForm = "must be a number of bytes, or a Kubernetes quantity such as 10Gi";
const inodesForm = "must be a whole number, 0 or more";

export const trackRequestSchema = z.strictObject({
  path: pathSchema,
  name: z.optional(
    z.string().check(z.minLength(1, "must not be empty"), z.maxLength(253, "must be at most 253 characters")),
  ),
  /** 0 removes a limit; one that is left out stays as it is. */
  limitBytes: z.optional(
    z.union(
      [z.int(quantityForm).check(z.gte(0, quantityForm)), z.string().check(z.maxLength(40))],
      quantityForm,
    ),
  ),
  limitInodes: z.optional(z.int(inodesForm).check(z.gte(0, inodesForm))),
});
export type TrackRequest = z.infer<typeof trackRequestSchema>;

export const sourceSchema = z.enum(["api", "discover", "csi", "nri"]);
export type Source = z.infer<typeof sourceSchema>;

export const resourceSchema = z.enum(["bytes", "inodes"]);
export type Resource = z.infer<typeof resourceSchema>;

export const trackingStateSchema = z.enum(["active", "tagging", "unmounted", "releasing"]);
export type TrackingState = z.infer<typeof trackingStateSchema>;

/** `statfs` is for a volume that is a whole filesystem. */
export const volumeMethodSchema = z.enum(["quota", "statfs", "walk"]);

export const volumeSchema = z.object({
  path: z.string(),
  name: z.optional(z.string()),
  source: sourceSchema,
  state: trackingStateSchema,
  method: volumeMethodSchema,
  /** Why the volume is walked. */
  reason: z.optional(z.string()),
  projectId: z.optional(count),
  /** Present when someone else, such as kubelet, assigned the project. */
  foreignProject: z.optional(z.boolean()),
  /** The figures are absent until the volume has been measured. */
  bytes: z.optional(count),
  inodes: z.optional(count),
  ageSeconds: z.optional(z.number()),
  limitBytes: z.optional(count),
  limitInodes: z.optional(count),
  limitsReached: z.optional(z.array(resourceSchema)),
  podUid: z.optional(z.string()),
  /** Of several pods, the first is named. A claim keeps its namespace and name while it has none. */
  namespace: z.optional(z.string()),
  pod: z.optional(z.string()),
  claim: z.optional(z.string()),
  /** Why the last attempt to tag, measure or release the volume failed. It is tried again. */
  problem: z.optional(z.string()),
  warnings: z.array(z.string()),
});
export type Volume = z.infer<typeof volumeSchema>;

export const volumeListSchema = z.object({ volumes: z.array(volumeSchema) });

export const untrackResultSchema = z.object({
  path: z.string(),
  /** `releasing` while the volume's filesystem is away: the rest is done when it returns. */
  state: z.enum(["released", "releasing"]),
  projectId: z.optional(count),
  warnings: z.array(z.string()),
});
export type UntrackResult = z.infer<typeof untrackResultSchema>;
