// The driver's side of a proxy. Each call gets a connection of its own, as kubelet's do, so a driver that
// starts late or restarts is reached at once, with no back-off to wait out.
import http2, { type ClientHttp2Stream, type IncomingHttpHeaders } from "node:http2";
import { connect } from "node:net";
import { within } from "../../platform/util/async.ts";
import { errnoOf } from "../../platform/util/errors.ts";
import {
  framed,
  type Metadata,
  maxMessageBytes,
  metadataOf,
  onlyMessage,
  type Status,
  status,
  statusOf,
  trailersOf,
} from "./grpc.ts";
import type { Hindrance } from "./standing.ts";

/** `grpc-timeout` has at most eight digits. A call that has longer, over a day, is sent with no deadline. */
const longestTimeoutMs = 99_999_999;

/** A call with one request and one response, as kubelet made it. */
export interface Call {
  method: string;
  request: Buffer;
  metadata: Metadata;
  /** In milliseconds since the epoch; Infinity for none. */
  deadline: number;
  /** Aborted when the caller has gone. */
  signal: AbortSignal;
}

export interface Answer {
  status: Status;
  headers?: Metadata;
  /** Present when the status is OK. */
  response?: Buffer;
  /** Set where the call is turned away for a reason of volready's own. If that lasts, the proxy stands aside. */
  hindrance?: Hindrance;
}

/** An answer of the proxy's own. The round trip through UTF-8 mends a surrogate pair that was cut. */
export function ownAnswer(code: status, message: string): Answer {
  const details = Buffer.from(`volready: ${message}`).toString();
  return { status: { code, details } };
}

/** Tells kubelet that the volume may be mounted: it retries, and later unpublishes. */
export const tryAgain = (message: string): Answer => ownAnswer(status.ABORTED, message);

/** One connection for each call in flight. */
export const callsAtDrivers = new Set<object>();

interface OpenCall {
  stream: ClientHttp2Stream;
  /** The driver's, or UNAVAILABLE if the call ended without any. */
  trailers: Promise<IncomingHttpHeaders>;
}

/** Opens a call of any kind at the driver, and hangs up once `use` has ended. */
export async function withCall<T>(
  socket: string,
  headers: IncomingHttpHeaders,
  use: (call: OpenCall) => Promise<T>,
): Promise<T> {
  let failure = "it hung up";
  const connection = connect(socket).on("error", (error) => {
    failure = errnoOf(error) ?? failure;
  });
  const session = http2.connect("http://localhost", { createConnection: () => connection });
  callsAtDrivers.add(session.on("error", () => {}));
  try {
    const stream = session.request({ ...headers, ":method": "POST", ":authority": "localhost" });
    const ended = new Promise<IncomingHttpHeaders | undefined>((resolve) => {
      let received: IncomingHttpHeaders | undefined;
      stream.on("response", (first, flags) => {
        if (flags & http2.constants.NGHTTP2_FLAG_END_STREAM) received = first;
      });
      stream.on("trailers", (last) => {
        received = last;
      });
      for (const event of ["end", "error", "close"]) stream.on(event, () => resolve(received));
    });
    const silence = () => ownAnswer(status.UNAVAILABLE, `the driver gave no answer (${failure})`).status;
    return await use({ stream, trailers: ended.then((received) => received ?? trailersOf(silence())) });
  } finally {
    callsAtDrivers.delete(session);
    session.destroy();
  }
}

async function answerOf({ stream, trailers }: OpenCall): Promise<Answer> {
  let headers: Metadata | undefined;
  stream.on("response", (received, flags) => {
    if (!(flags & http2.constants.NGHTTP2_FLAG_END_STREAM)) headers = metadataOf(received);
  });
  const response = await onlyMessage(stream);
  if (response === "too-large") {
    return ownAnswer(status.RESOURCE_EXHAUSTED, `the driver's answer exceeds ${maxMessageBytes >> 20} MiB`);
  }
  const outcome = statusOf(await trailers);
  if (outcome.code !== status.OK) return { status: outcome, headers };
  if (Buffer.isBuffer(response)) return { status: outcome, headers, response };
  return ownAnswer(status.UNAVAILABLE, "the driver's answer is not one uncompressed message");
}

export async function askDriver(socket: string, call: Call): Promise<Answer> {
  const { method, request, metadata, deadline, signal } = call;
  const callerGone = ownAnswer(status.CANCELLED, "the caller has gone");
  const timeUp = ownAnswer(status.DEADLINE_EXCEEDED, "the driver has not answered in time");
  const leftMs = Math.ceil(deadline - Date.now());
  if (signal.aborted) return callerGone;
  if (leftMs <= 0) return timeUp;
  const hasDeadline = leftMs <= longestTimeoutMs;
  const headers = {
    ...metadata,
    ":path": method,
    "content-type": "application/grpc",
    te: "trailers",
    ...(hasDeadline && { "grpc-timeout": `${leftMs}m` }),
  };
  return withCall(socket, headers, async (open) => {
    const cancel = (): void => void open.stream.destroy();
    signal.addEventListener("abort", cancel);
    open.stream.end(framed(request));
    const answer = await within(hasDeadline ? leftMs : Number.POSITIVE_INFINITY, answerOf(open));
    signal.removeEventListener("abort", cancel);
    return signal.aborted && !answer?.response ? callerGone : (answer ?? timeUp);
  });
}

/** A call that volready makes by itself. */
export function ownCall(method: string, request: Buffer, patienceMs: number): Call {
  const { signal } = new AbortController();
  return { method, request, metadata: {}, deadline: Date.now() + patienceMs, signal };
}

export const askEmpty = (socket: string, method: string, patienceMs: number): Promise<Answer> =>
  askDriver(socket, ownCall(method, Buffer.alloc(0), patienceMs));

/** How long a step may take, at most `limitMs`, and still leave time to answer before the call's deadline. */
export function budgetMs({ deadline }: Pick<Call, "deadline">, limitMs: number): number {
  const left = deadline - Date.now();
  const margin = Math.min(left / 4, 5000);
  return Math.max(0, Math.floor(Math.min(limitMs, left - margin)));
}

/** The result of `work`, or undefined once the budget is spent or the caller has gone. The work goes on. */
export function withinCall<T>(call: Call, limitMs: number, work: Promise<T>): Promise<T | undefined> {
  const callerGone = new Promise<undefined>((resolve) => {
    call.signal.addEventListener("abort", () => resolve(undefined));
  });
  return within(budgetMs(call, limitMs), Promise.race([work, callerGone]));
}
