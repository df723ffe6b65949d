// A route is declared once. The same schemas check its requests and describe it in the OpenAPI document.
import type { FastifyReply } from "fastify";
import type * as z from "zod/mini";
import type { Caller } from "../../platform/schema/jobs.ts";
import { Refusal } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import { alternatives } from "../../platform/util/format.ts";

export interface Call<Body, Query> {
  body: Body;
  query: Query;
  params: Record<string, string | undefined>;
  caller: Caller;
  /** "DEV:INO" that the client sees at the request's path, if it said. */
  inode: string | undefined;
  /** Aborted when the client goes away or the daemon stops. Made on first use. */
  readonly signal: AbortSignal;
  /**
   * Checks `path` against allowedPaths, and that the client sees the same inode there if it named one.
   * Every route that opens a client's path starts with this. Throws a `Refusal`.
   */
  admit(path: string): Promise<{ trustedPrefix: string }>;
  /** For another status than 200. */
  reply: Pick<FastifyReply, "code">;
}

export interface Route<Body = unknown, Query = unknown> {
  method: "GET" | "POST" | "DELETE";
  /** A parameter is spelt `:name`. */
  url: string;
  operationId: string;
  summary: string;
  body?: z.ZodMiniType<Body>;
  /** Values arrive as strings: see `quotedNumber` and `booleanValue`. Without a schema, none is taken. */
  query?: z.ZodMiniType<Query>;
  response: z.ZodMiniType;
  /** Set where the route may answer 202; it says what that means. */
  accepted?: string;
  /** Set where the route may answer 503 with its own response, not a refusal. */
  unavailable?: string;
  /** Returns the JSON answer, or throws a `Refusal`. */
  handle(call: Call<Body, Query>): Promise<unknown> | unknown;
}

/** Infers the types of `body` and `query` for `handle`. */
export function defineRoute<Body = undefined, Query = undefined>(route: Route<Body, Query>): Route {
  return route;
}

/** Sent with status 405 and an `Allow` header. */
export const wrongMethod = (method: string, path: string, allowed: readonly string[]): Refusal =>
  new Refusal("invalid-request", `${quote(path)} takes no ${method}`, {
    remedy: `use ${alternatives(allowed)}`,
  });
