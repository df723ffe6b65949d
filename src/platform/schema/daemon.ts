// What the daemon says about itself.
import * as z from "zod/mini";

const causeSchema = z.object({
  cause: z.enum([
    "lost-listener",
    "silent-driver",
    "unreadable-pods",
    "not-attached",
    "mounts-out-of-sight",
    "refused-publish",
    "standing-aside",
    "starting",
    "stopping",
  ]),
  /** Absent where no socket is at fault. */
  socket: z.optional(z.string()),
  driver: z.optional(z.string()),
  message: z.string(),
});
export type Cause = z.infer<typeof causeSchema>;

export const readinessSchema = z.object({
  status: z.enum(["ok", "not-ready"]),
  causes: z.array(causeSchema),
});
export type Readiness = z.infer<typeof readinessSchema>;

export const readinessOf = (causes: Cause[]): Readiness => ({
  status: causes.length === 0 ? "ok" : "not-ready",
  causes,
});

export const statusOf = ({ status }: Readiness): number => (status === "ok" ? 200 : 503);

export const reloadedSchema = z.object({ changed: z.array(z.string()) });
export type Reloaded = z.infer<typeof reloadedSchema>;
