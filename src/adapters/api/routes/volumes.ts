import * as z from "zod/mini";
import type { Tracker } from "../../../core/tracking/tracker.ts";
import { pathSchema } from "../../../platform/schema/request.ts";
import {
  trackRequestSchema,
  untrackResultSchema,
  volumeListSchema,
  volumeSchema,
} from "../../../platform/schema/volumes.ts";
import { defineRoute, type Route } from "../route.ts";

export function volumeRoutes(volumes: Tracker): Route[] {
  return [
    defineRoute({
      method: "GET",
      url: "/v1/volumes",
      operationId: "listVolumes",
      summary: "List the tracked volumes with their latest figures. It starts no walk.",
      response: volumeListSchema,
      handle: async () => ({ volumes: await volumes.list() }),
    }),
    defineRoute({
      method: "POST",
      url: "/v1/volumes",
      operationId: "trackVolume",
      summary: "Track a volume, or change the name or limits of one that is tracked.",
      body: trackRequestSchema,
      response: volumeSchema,
      handle: async ({ body, caller, admit }) => volumes.track(body, { caller, ...(await admit(body.path)) }),
    }),
    defineRoute({
      method: "DELETE",
      url: "/v1/volumes",
      operationId: "untrackVolume",
      summary: "Stop tracking a volume, clear its limits and free its project ID.",
      query: z.strictObject({ path: pathSchema }),
      response: untrackResultSchema,
      handle: async ({ query, caller, admit }) =>
        volumes.untrack(query.path, { caller, ...(await admit(query.path)) }),
    }),
  ];
}
