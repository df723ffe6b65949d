import { type Server, STATUS_CODES } from "node:http";
import type { Socket } from "node:net";
import { peerCredentials } from "../../platform/native/service.ts";
import type { Caller } from "../../platform/schema/jobs.ts";
import { Refusal, refusalKinds } from "../../platform/util/errors.ts";
import { receiveSeconds } from "./limits.ts";

/** Connections past the limit that are still told why. Beyond these, they are closed at once. */
const refusalRoom = 64;
const refusalMilliseconds = 1000;

/** Counts the API's connections, and knows who is at the other end of each. */
export class Connections {
  readonly #callers = new Map<Socket, Caller>();
  readonly #limit: number;

  constructor(server: Server, limit: number) {
    this.#limit = limit;
    server.maxConnections = limit + refusalRoom;
    server.on("connection", (socket: Socket) => this.#accept(socket));
  }

  /** Throws a `Refusal` for a connection that came past the limit. */
  callerOn(socket: Socket): Caller {
    const caller = this.#callers.get(socket);
    if (caller) return caller;
    throw new Refusal("busy", `${this.#limit} connections are open, which is limits.connections`, {
      remedy: "try again later",
    });
  }

  #accept(socket: Socket): void {
    if (this.#callers.size >= this.#limit) {
      const timer = setTimeout(() => socket.destroy(), refusalMilliseconds);
      socket.once("close", () => clearTimeout(timer));
      return;
    }
    this.#callers.set(socket, { door: "api", ...peerCredentials(socket) });
    socket.once("close", () => this.#callers.delete(socket));
  }
}

/** Answers what never became a request, in the API's own form. */
export function refuseMalformed(error: Error & { code?: string }, socket: Socket): void {
  if (socket.writable && error.code !== "ECONNRESET") {
    const refusal = refusalOfMalformed(error.code);
    const status = refusalKinds[refusal.code].http;
    const body = JSON.stringify(refusal);
    socket.write(
      `HTTP/1.1 ${status} ${STATUS_CODES[status]}\r\nconnection: close\r\n` +
        `content-type: application/json\r\ncontent-length: ${body.length}\r\n\r\n${body}`,
    );
  }
  socket.destroy();
}

function refusalOfMalformed(code: string | undefined): Refusal {
  if (code === "HPE_HEADER_OVERFLOW") return new Refusal("too-large", "the URL and headers exceed 16 KiB");
  if (code === "ERR_HTTP_REQUEST_TIMEOUT") {
    return new Refusal("invalid-request", `the request did not arrive in full within ${receiveSeconds} s`);
  }
  return new Refusal("invalid-request", "this is not valid HTTP/1.1");
}
