import * as z from "zod/mini";
import { version } from "../../package.ts";
import { healthSchema } from "../../platform/schema/http.ts";
import { refusalKinds } from "../../platform/util/errors.ts";
import type { Route } from "./route.ts";

const errorSchema = z.object({
  error: z.object({ code: z.enum([...Object.keys(refusalKinds), "internal"]), message: z.string() }),
});

function jsonSchemaOf(schema: z.ZodMiniType, io: "input" | "output"): z.core.JSONSchema.BaseSchema {
  const { $schema, ...rest } = z.toJSONSchema(schema, { io, unrepresentable: "any" });
  return rest;
}

const json = (schema: z.ZodMiniType, io: "input" | "output" = "output"): object => ({
  content: { "application/json": { schema: jsonSchemaOf(schema, io) } },
});

const text = (type: string): object => ({ content: { [type]: { schema: { type: "string" } } } });

function parametersOf({ url, query }: Route): object[] {
  const inPath = [...url.matchAll(/:(\w+)/g)].map(([, name]) => ({
    name,
    in: "path",
    required: true,
    schema: { type: "string" },
  }));
  // A query's values arrive as text. Their converted form is what a client needs to know.
  const { properties = {}, required = [] } = query ? jsonSchemaOf(query, "output") : {};
  const inQuery = Object.entries(properties).map(([name, schema]) => ({
    name,
    in: "query",
    required: required.includes(name),
    schema,
  }));
  return [...inPath, ...inQuery];
}

function operationOf(route: Route): object {
  return {
    operationId: route.operationId,
    summary: route.summary,
    parameters: parametersOf(route),
    requestBody: route.body && { required: true, ...json(route.body, "input") },
    responses: {
      200: { description: "The result", ...json(route.response) },
      202: route.accepted && { description: route.accepted, ...json(route.response) },
      503: route.unavailable && { description: route.unavailable, ...json(route.response) },
      default: { $ref: "#/components/responses/Refusal" },
    },
  };
}

const plainGet = (operationId: string, summary: string, content: object): Record<string, object> => ({
  get: { operationId, summary, responses: { 200: { description: summary, ...content } } },
});

/** The OpenAPI document, made from the schemas that check the requests. */
export function describeApi(routes: Route[]): object {
  const paths: Record<string, Record<string, object>> = {};
  for (const route of routes) {
    const path = route.url.replace(/:(\w+)/g, "{$1}");
    paths[path] = { ...paths[path], [route.method.toLowerCase()]: operationOf(route) };
  }
  return {
    openapi: "3.1.0",
    info: { title: "volready", version, description: "HTTP/1.1 with JSON on a Unix socket." },
    paths: {
      ...paths,
      "/v1/events": plainGet("streamEvents", "Job progress and limit events", text("text/event-stream")),
      "/metrics": plainGet("getMetrics", "Prometheus metrics", text("text/plain")),
      "/healthz": plainGet("getHealth", "Whether the daemon answers", json(healthSchema)),
      "/openapi.json": plainGet("getOpenApi", "This document", json(z.looseObject({}))),
    },
    components: { responses: { Refusal: { description: "A refusal", ...json(errorSchema) } } },
  };
}
