import * as z from "zod/mini";

/** Why a tree was walked, and not scanned in disk order. docs/performance.md explains each. */
export const whyNotScannedSchema = z.enum([
  "other-filesystem",
  "part-of-filesystem",
  "mounts-below",
  "excludes",
  "label",
  "tagging",
  "call-cap",
  "root-differs",
  "many-wrong",
  "needs-name",
  "no-permission",
  "no-device",
  "no-library",
  "mapped-mount",
  "low-memory",
  "small-blocks",
  "unknown-feature",
  "unreadable",
]);
export type WhyNotScanned = z.infer<typeof whyNotScannedSchema>;
