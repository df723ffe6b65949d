import * as z from "zod/mini";
import type { Services } from "../../../core/services/services.ts";
import { hookProblemSchema } from "../../../platform/schema/http.ts";
import { escapeName, unescapeName } from "../../../platform/util/escape.ts";
import { defineRoute, type Route } from "../route.ts";

export function hookRoutes({ log }: Pick<Services, "log">): Route[] {
  return [
    defineRoute({
      method: "POST",
      url: "/v1/hook-problems",
      operationId: "reportHookProblem",
      summary: "Log why the OCI hook did not prepare a container's volumes",
      body: hookProblemSchema,
      response: z.object({}),
      handle({ body, caller }) {
        // The hook's text is escaped already. Any other caller's may not be.
        const problem = escapeName(unescapeName(body.problem));
        log.warn({ container: escapeName(body.container), problem, caller }, "hook problem");
        return {};
      },
    }),
  ];
}
