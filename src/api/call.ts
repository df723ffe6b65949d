import type { FastifyReply, FastifyRequest } from "fastify";
import * as z from "zod/mini";
import type { Services } from "../daemon/services.ts";
import { Refusal } from "../errors.ts";
import type { Caller } from "../jobs/types.ts";
import { parseRequest } from "../request/schema.ts";
import { inodeHeader, noInode } from "./headers.ts";
import type { Call, Route } from "./route.ts";

const noQuery = z.strictObject({});

/** One checked request, as a route's handler sees it. */
export class ApiCall implements Call<unknown, unknown> {
  readonly body: unknown;
  readonly query: unknown;
  readonly params: Record<string, string | undefined>;
  readonly inode: string | undefined;
  #signal: AbortSignal | undefined;

  constructor(
    route: Route,
    request: FastifyRequest,
    private readonly reply: FastifyReply,
    readonly caller: Caller,
    private readonly services: Services,
  ) {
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
    const admitted = this.services.allowedPaths.admit(path);
    if (this.inode === undefined) return admitted;
    try {
      await this.services.jobs.withRoot(path, { ...admitted, inode: this.inode }, async () => {});
    } catch (error) {
      const isGoneForBoth = this.inode === noInode && error instanceof Refusal && error.code === "not-found";
      if (!isGoneForBoth) throw error;
    }
    return admitted;
  };

  readonly setStatus = (status: number): void => void this.reply.code(status);

  #watchClient(): AbortSignal {
    const controller = new AbortController();
    const response = this.reply.raw;
    const abortIfUnanswered = (): void => {
      if (!response.writableEnded) controller.abort(new Refusal("unavailable", "the client went away"));
    };
    if (response.closed) abortIfUnanswered();
    else response.once("close", abortIfUnanswered);
    return controller.signal;
  }
}
