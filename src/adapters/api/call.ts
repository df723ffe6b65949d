import { isUtf8 } from "node:buffer";
import type { FastifyReply } from "fastify";
import * as z from "zod/mini";
import type { Services } from "../../core/services/services.ts";
import { inodeHeader, noInode } from "../../platform/schema/http.ts";
import type { Caller } from "../../platform/schema/jobs.ts";
import { parseRequest } from "../../platform/schema/request.ts";
import { isRefusal, messageOf, Refusal } from "../../platform/util/errors.ts";
import { escapeName } from "../../platform/util/escape.ts";
import type { Call, Route } from "./route.ts";

const noQuery = z.strictObject({});

/** One checked request, as a route's handler sees it. */
export function callOf(
  route: Route,
  reply: FastifyReply,
  caller: Caller,
  { allowedPaths, opener }: Pick<Services, "allowedPaths" | "opener">,
): Call<unknown, unknown> {
  const { request } = reply;
  const body = route.body && parseRequest(route.body, request.body);
  const query = parseRequest(route.query ?? noQuery, request.query);
  const inode = request.headers[inodeHeader]?.toString();
  if (inode !== undefined && inode !== noInode && !/^\d{1,20}:\d{1,20}$/.test(inode)) {
    throw new Refusal(
      "invalid-request",
      `the header ${inodeHeader} must be DEV:INO in decimal, or "${noInode}"`,
    );
  }
  let signal: AbortSignal | undefined;
  return {
    body,
    query,
    params: request.params as Record<string, string>,
    caller,
    inode,
    reply,
    get signal() {
      signal ??= watchClient(reply.raw);
      return signal;
    },
    async admit(path) {
      const admitted = allowedPaths.admit(path);
      if (inode === undefined) return admitted;
      await opener
        .withRoot(path, { ...admitted, inode }, async () => {})
        .catch((error: unknown) => {
          const isGoneForBoth = inode === noInode && isRefusal(error, "not-found");
          if (!isGoneForBoth) throw error;
        });
      return admitted;
    },
  };
}

function watchClient(response: FastifyReply["raw"]): AbortSignal {
  const controller = new AbortController();
  const abortIfUnanswered = (): void => {
    if (!response.writableEnded) controller.abort(new Refusal("unavailable", "the client went away"));
  };
  if (response.closed) abortIfUnanswered();
  else response.once("close", abortIfUnanswered);
  return controller.signal;
}

/** Reads any body as JSON, whatever its declared type: `curl -d` calls it a form. */
export function parseBody(bytes: Buffer): unknown {
  if (bytes.length === 0) return undefined;
  if (!isUtf8(bytes))
    throw new Refusal("invalid-request", "the body is not UTF-8", { remedy: "send JSON in UTF-8" });
  try {
    return JSON.parse(bytes.toString().replace(/^\uFEFF/, ""));
  } catch (error) {
    throw new Refusal("invalid-request", `the body is not JSON: ${escapeName(messageOf(error))}`);
  }
}
