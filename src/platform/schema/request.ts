// The shape of a request, the same for the CLI, the library, the API, the CSI proxy and the hook.
import * as z from "zod/mini";
import { Refusal } from "../util/errors.ts";
import { escapeName } from "../util/escape.ts";
import { keyOf, validate } from "./problems.ts";

export const limits = { pathBytes: 4095, labelBytes: 4095, excludes: 256, maxId: 4_294_967_294 } as const;

const text = (maxLength: number) =>
  z.string().check(
    z.minLength(1, "must not be empty"),
    z.maxLength(maxLength, `must be at most ${maxLength} characters`),
    z.refine((value) => !value.includes("\0"), "must not hold a NUL character"),
  );

export const pathSchema = text(limits.pathBytes);

const idRange = `must be a name or a whole number from 0 to ${limits.maxId}`;
const idOrName = z.union(
  [z.int(idRange).check(z.gte(0, idRange), z.lte(limits.maxId, idRange)), text(256)],
  idRange,
);

export const policySchema = z.enum(["on-root-mismatch", "always", "OnRootMismatch", "Always"]);
export const modesSchema = z.enum(["kubelet", "kubelet-read-only", "keep-private", "keep"]);
/** `needed` goes by a pod's users, so only a pod's settings can ask for it. */
export const podModesSchema = z.enum([...modesSchema.options, "needed"]);
const excludeSchema = z.array(pathSchema).check(z.maxLength(limits.excludes));
export const labelSchema = text(limits.labelBytes);

export const prepareRequestSchema = z.strictObject({
  path: pathSchema,
  group: z.optional(idOrName),
  owner: z.optional(idOrName),
  label: z.optional(labelSchema),
  shared: z.optional(z.boolean()),
  processType: z.optional(text(256)),
  policy: z.optional(policySchema),
  modes: z.optional(modesSchema),
  exclude: z.optional(excludeSchema),
  rootOnly: z.optional(z.boolean()),
  allowOutsideLinks: z.optional(z.boolean()),
  track: z.optional(z.boolean()),
});
export type PrepareRequest = Omit<z.infer<typeof prepareRequestSchema>, "modes"> & {
  modes?: z.infer<typeof podModesSchema>;
};

export const usageRequestSchema = z.strictObject({
  path: pathSchema,
  method: z.optional(z.enum(["auto", "quota", "statfs", "walk"])),
  compare: z.optional(z.boolean()),
});
export type UsageRequest = z.infer<typeof usageRequestSchema>;

/** How hard a walk may press on the node. */
export const pacingSchema = z.strictObject({
  threads: z.optional(z.int().check(z.gte(1), z.lte(256))),
  maxCallsPerSecond: z.optional(z.int().check(z.gte(1), z.lte(100_000_000))),
  ioPriority: z.optional(z.enum(["normal", "low", "idle"])),
});
export type Pacing = z.infer<typeof pacingSchema>;

/** Returns the checked value, or throws a refusal that names the first bad field. */
export function parseRequest<T>(schema: z.ZodMiniType<T>, input: unknown): T {
  const checked = validate(schema, input, 1);
  if (!checked.problems) return checked.value;
  const [{ path = [], message = "" } = {}] = checked.problems;
  throw new Refusal("invalid-request", escapeName(`${keyOf(path).slice(0, 200) || "request"}: ${message}`));
}
