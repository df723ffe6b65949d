import * as z from "zod/mini";
import type { Services } from "../../../core/services/services.ts";
import { whyMountsCannotBeMapped } from "../../../platform/tree/remount.ts";
import { defineRoute, type Route } from "../route.ts";

export function idmapRoute(services: Pick<Services, "config">): Route {
  return defineRoute({
    method: "GET",
    url: "/v1/idmap",
    operationId: "getIdmap",
    summary: "Whether the daemon can map mounts, and if not, why",
    response: z.object({
      available: z.boolean(),
      problem: z.optional(z.string()),
      remedy: z.optional(z.string()),
    }),
    async handle() {
      const refusal = await whyMountsCannotBeMapped(services.config.allowedPaths);
      return { available: !refusal, problem: refusal?.problem, remedy: refusal?.fields.remedy };
    },
  });
}
