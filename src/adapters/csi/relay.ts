// Carries one call between kubelet and the driver, as bytes.
import http2, { type IncomingHttpHeaders, type ServerHttp2Stream } from "node:http2";
import {
  framed,
  maxMessageBytes,
  metadataOf,
  type NoMessage,
  onlyMessage,
  status,
  statusOf,
  trailersOf,
} from "./grpc.ts";
import { hasTooManyFields, maxFields } from "./messages.ts";
import type { IncomingCall } from "./server.ts";
import { type Answer, type Call, ownAnswer, withCall } from "./upstream.ts";

export type Interceptor = (call: Call) => Promise<Answer>;

/** Requests above the first size share the second between them, so that many large ones cannot exhaust memory. */
const [smallRequestBytes, largeRequestsBytes] = [64 << 10, 2 * maxMessageBytes];
const timeoutUnitsMs: Record<string, number> = { H: 3_600_000, M: 60_000, S: 1000, m: 1, u: 1e-3, n: 1e-6 };
const responseHeaders = { ":status": 200, "content-type": "application/grpc" };

let largeBytesHeld = 0;

const isOpen = (stream: ServerHttp2Stream): boolean => !stream.destroyed && !stream.closed;

/** Sends the trailers after whatever has been written. Returns their status code. */
function close(stream: ServerHttp2Stream, trailers: IncomingHttpHeaders): status {
  if (isOpen(stream)) {
    // Whatever is left of the request is dropped.
    stream.resume();
    if (!stream.headersSent) stream.respond({ ...responseHeaders, ...trailers }, { endStream: true });
    else stream.once("wantTrailers", () => stream.sendTrailers(trailers)).end();
  }
  return statusOf(trailers).code;
}

export function finish({ stream }: IncomingCall, answer: Answer): status {
  const { headers, response } = answer;
  if (isOpen(stream) && !stream.headersSent && (headers || response)) {
    stream.respond({ ...headers, ...responseHeaders }, { waitForTrailers: true });
    if (response) stream.write(framed(response));
  }
  return close(stream, trailersOf(answer.status));
}

/** Forwards a call of any kind, streaming in both directions. Resolves with its status code. */
export function relay({ stream: near, headers }: IncomingCall, socket: string): Promise<status> {
  return withCall(socket, headers, async ({ stream: far, trailers }) => {
    far.on("response", (received, flags) => {
      const isLast = flags & http2.constants.NGHTTP2_FLAG_END_STREAM;
      if (!isLast && isOpen(near)) near.respond(received, { waitForTrailers: true });
    });
    near.pipe(far).pipe(near, { end: false });
    const callerGone = new Promise<undefined>((resolve) => near.on("close", () => resolve(undefined)));
    const last = await Promise.race([trailers, callerGone]);
    near.unpipe();
    return last ? close(near, last) : status.CANCELLED;
  });
}

/** Hands a call with one request to `interceptor`, and sends its answer. Resolves with the status code. */
export async function intercept(incoming: IncomingCall, interceptor: Interceptor): Promise<status> {
  const { stream, headers, path: method } = incoming;
  const [, amount, unit = ""] = /^(\d{1,8})([HMSmun])$/.exec(`${headers["grpc-timeout"]}`) ?? [];
  const deadline =
    Date.now() + Math.ceil(Number(amount ?? Number.POSITIVE_INFINITY) * (timeoutUnitsMs[unit] ?? 1));
  const gone = new AbortController();
  stream.on("close", () => stream.headersSent || gone.abort());

  let held = 0;
  const reserve = (bytes: number): boolean => {
    if (bytes <= smallRequestBytes) return true;
    if (largeBytesHeld + bytes > largeRequestsBytes) return false;
    held = bytes;
    largeBytesHeld += bytes;
    return true;
  };
  try {
    const request = await onlyMessage(stream, reserve);
    if (!Buffer.isBuffer(request)) return finish(incoming, refusals[request]);
    if (hasTooManyFields(method, request))
      return finish(incoming, tooLarge(`it has over ${maxFields} fields`));
    const metadata = metadataOf(headers);
    return finish(incoming, await interceptor({ method, request, metadata, deadline, signal: gone.signal }));
  } finally {
    largeBytesHeld -= held;
  }
}

const tooLarge = (why: string): Answer =>
  ownAnswer(status.RESOURCE_EXHAUSTED, `the request is refused: ${why}`);

const refusals: Record<NoMessage, Answer> = {
  "not-one": ownAnswer(status.UNIMPLEMENTED, "this method takes one request, uncompressed"),
  "too-large": tooLarge(`it exceeds ${maxMessageBytes >> 20} MiB`),
  "no-room": tooLarge("too many large requests are being served"),
  closed: ownAnswer(status.CANCELLED, "the caller has gone"),
};
