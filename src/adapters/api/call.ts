import { isUtf8 } from "node:buffer";
import type { FastifyReply, FastifyRequest } from "fastify";
import * as z from "zod/mini";
import type { Services } from "../../core/services/services.ts";
import { inodeHeader, noInode } from "../../platform/schema/http.ts";
import type { Caller } from "../../platform/schema/jobs.ts";
import { parseRequest } from "../../platform/schema/request.ts";
import { messageOf, Refusal } from "../../platform/util/errors.ts";
import { escapeName } from "../../platform/util/escape.ts";
import type { Call, Route } from "./route.ts";

const noQuery = z.strictObject({});

/** One checked request, as a route's handler sees it. */
export class ApiCall implements Call<unknown, unknown> {
  readonly body: unknown;
  readonly query: unknown;
  readonly params: Record<string, string | undefined>;
  readonly inode: string | undefined;
  #signal: AbortSignal | undefined;
  readonly #reply: FastifyReply;
  readonly #services: Pick<Services, "allowedPaths" | "opener">;

  constructor(
    route: Route,
    request: FastifyRequest,
    reply: FastifyReply,
    readonly caller: Caller,
    services: Pick<Services, "allowedPaths" | "opener">,
  ) {
    this.#reply = reply;
    this.#services = services;
    this.body = route.body && parseRequest(route.body, request.body);
    this.query = parseRequest(route.query ?? noQuery, request.query);
    this.params = request.params as Record<string, string>;
    this.inode = request.headers[inodeHeader]?.toString();
    if (this.inode !== undefined && this.inode !== noInode && !/^\d{1,20}:\d{1,20}$/.test(this.inode)) {
      throw new Refusal(
        "invalid-request",
        `the header ${inodeHeader} must be DEV:INO in decimal, or "${noInode}"`,
      );
    }
  }

  get signal(): AbortSignal {
    this.#signal ??= this.#watchClient();
    return this.#signal;
  }

  // An arrow function, so that handlers may destructure the call.
  readonly admit = async (path: string): Promise<{ trustedPrefix: string }> => {
    const admitted = this.#services.allowedPaths.admit(path);
    if (this.inode === undefined) return admitted;
    try {
      await this.#services.opener.withRoot(path, { ...admitted, inode: this.inode }, async () => {});
    } catch (error) {
      const isGoneForBoth = this.inode === noInode && error instanceof Refusal && error.code === "not-found";
      if (!isGoneForBoth) throw error;
    }
    return admitted;
  };

  readonly setStatus = (status: number): void => void this.#reply.code(status);

  #watchClient(): AbortSignal {
    const controller = new AbortController();
    const response = this.#reply.raw;
    const abortIfUnanswered = (): void => {
      if (!response.writableEnded) controller.abort(new Refusal("unavailable", "the client went away"));
    };
    if (response.closed) abortIfUnanswered();
    else response.once("close", abortIfUnanswered);
    return controller.signal;
  }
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
