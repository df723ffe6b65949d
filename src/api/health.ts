import * as z from "zod/mini";
import { version } from "../package.ts";

export const healthSchema = z.object({ status: z.literal("ok"), version: z.string() });
export type Health = z.infer<typeof healthSchema>;

export const health: Health = { status: "ok", version };
