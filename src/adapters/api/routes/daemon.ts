import {
  type Readiness,
  type Reloaded,
  readinessSchema,
  reloadedSchema,
  statusOf,
} from "../../../platform/schema/daemon.ts";
import { defineRoute, type Route } from "../route.ts";

export function daemonRoutes(readiness: () => Promise<Readiness>, reload: () => Promise<Reloaded>): Route[] {
  return [
    defineRoute({
      method: "GET",
      url: "/readyz",
      operationId: "getReadiness",
      summary: "Whether every socket is served, every driver answers, and pods can be read",
      response: readinessSchema,
      unavailable: "Not ready, with each cause",
      async handle({ reply }) {
        const answer = await readiness();
        reply.code(statusOf(answer));
        return answer;
      },
    }),
    defineRoute({
      method: "POST",
      url: "/v1/reload",
      operationId: "reload",
      summary: "Read the config file again; if it is refused, the old one stays",
      response: reloadedSchema,
      handle: reload,
    }),
  ];
}
