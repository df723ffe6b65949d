// What the daemon and its clients agree on, beside requests and results.
import * as z from "zod/mini";
import { version } from "../../package.ts";
/** "DEV:INO" of the request's path as the client sees it. The daemon refuses if it sees another inode. */
export const inodeHeader = "volready-inode";

/** The header's value where the client sees nothing at the path. */
export const noInode = "none";

export const healthSchema = z.object({ status: z.literal("ok"), version: z.string() });
export type Health = z.infer<typeof healthSchema>;

export const health: Health = { status: "ok", version };

export const defaultSocket = "/run/volready/volready.sock";

export const hookProblemSchema = z.strictObject({
  container: z.string().check(z.maxLength(256)),
  problem: z.string().check(z.maxLength(2048)),
});
export type HookProblem = z.infer<typeof hookProblemSchema>;
