// Carries one call between kubelet and the driver, as bytes. The format is that of gRPC's PROTOCOL-HTTP2.md.
import http2, { type OutgoingHttpHeaders, type ServerHttp2Stream } from "node:http2";
import { connect } from "node:net";
import { Metadata, status } from "@grpc/grpc-js";
import { errnoOf } from "../../platform/util/errors.ts";
import { hasTooManyFields, maxFields } from "./messages.ts";
import type { IncomingCall } from "./server.ts";
import { type Answer, type Call, callsAtDrivers, maxMessageBytes, ownAnswer } from "./upstream.ts";

export type Interceptor = (call: Call) => Promise<Answer>;

/** A message starts with a byte that says whether it is compressed, and four that give its length. */
const prefixBytes = 5;
/** Requests above the first size share the second between them, so that many large ones cannot exhaust memory. */
const [smallRequestBytes, largeRequestsBytes] = [64 << 10, 2 * maxMessageBytes];
const timeoutUnitsMs: Record<string, number> = { H: 3_600_000, M: 60_000, S: 1000, m: 1, u: 1e-3, n: 1e-6 };
const responseHeaders = { ":status": 200, "content-type": "application/grpc" };

let largeBytesHeld = 0;

const trailersOf = ({ status: { code, details, metadata } }: Answer): OutgoingHttpHeaders => ({
  ...metadata.toHttp2Headers(),
  "grpc-status": code,
  "grpc-message": encodeURI(details),
});

const isOpen = (stream: ServerHttp2Stream): boolean => !stream.destroyed && !stream.closed;

/** Sends the trailers after whatever has been written. Returns their status code. */
function close(stream: ServerHttp2Stream, trailers: OutgoingHttpHeaders): status {
  if (isOpen(stream)) {
    // Whatever is left of the request is dropped.
    stream.resume();
    if (!stream.headersSent) stream.respond({ ...responseHeaders, ...trailers }, { endStream: true });
    else stream.once("wantTrailers", () => stream.sendTrailers(trailers)).end();
  }
  return Number(trailers["grpc-status"] ?? status.UNKNOWN);
}

export function finish({ stream }: IncomingCall, answer: Answer): status {
  const { headers, response } = answer;
  if (isOpen(stream) && !stream.headersSent && (headers || response)) {
    stream.respond({ ...headers?.toHttp2Headers(), ...responseHeaders }, { waitForTrailers: true });
    if (response) {
      const prefix = Buffer.alloc(prefixBytes);
      prefix.writeUInt32BE(response.length, 1);
      stream.write(Buffer.concat([prefix, response]));
    }
  }
  return close(stream, trailersOf(answer));
}

/** Forwards a call of any kind, streaming in both directions. Resolves with its status code. */
export function relay({ stream: near, headers }: IncomingCall, socket: string): Promise<status> {
  const connection = connect(socket);
  const session = http2.connect("http://localhost", { createConnection: () => connection });
  let failure = "it hung up";
  let trailers: OutgoingHttpHeaders | undefined;
  session.on("error", () => {});
  connection.on("error", (error) => {
    failure = errnoOf(error) ?? failure;
  });
  callsAtDrivers.add(session);
  return new Promise<status | undefined>((resolve) => {
    const far = session.request({ ...headers, ":authority": "localhost" });
    near.on("close", () => resolve(status.CANCELLED)).pipe(far);
    far.on("response", (received, flags) => {
      if (flags & http2.constants.NGHTTP2_FLAG_END_STREAM) trailers = received;
      else if (isOpen(near)) near.respond(received, { waitForTrailers: true });
    });
    far.on("trailers", (received) => {
      trailers = received;
    });
    for (const event of ["end", "error", "close"]) far.on(event, () => resolve(undefined));
    far.pipe(near, { end: false });
  })
    .then((code) => {
      near.unpipe();
      const silence = () => ownAnswer(status.UNAVAILABLE, `the driver gave no answer (${failure})`);
      return code ?? close(near, trailers ?? trailersOf(silence()));
    })
    .finally(() => {
      callsAtDrivers.delete(session);
      session.destroy();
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
    const request = await onlyRequest(stream, reserve);
    if (!Buffer.isBuffer(request)) return finish(incoming, request);
    if (hasTooManyFields(method, request))
      return finish(incoming, tooLarge(`it has over ${maxFields} fields`));
    const metadata = Metadata.fromHttp2Headers(headers);
    return finish(incoming, await interceptor({ method, request, metadata, deadline, signal: gone.signal }));
  } finally {
    largeBytesHeld -= held;
  }
}

const tooLarge = (why: string): Answer =>
  ownAnswer(status.RESOURCE_EXHAUSTED, `the request is refused: ${why}`);

/** The call's one message, or else the answer that refuses it. A message is judged by its prefix, before it is read. */
function onlyRequest(
  stream: ServerHttp2Stream,
  reserve: (bytes: number) => boolean,
): Promise<Buffer | Answer> {
  const notOne = () => ownAnswer(status.UNIMPLEMENTED, "this method takes one request, uncompressed");
  return new Promise((resolve) => {
    let bytes = Buffer.alloc(prefixBytes);
    let filled = 0;
    let hasPrefix = false;
    const refuse = (answer: Answer): void => {
      stream.off("data", take);
      resolve(answer);
    };
    function take(chunk: Buffer): void {
      const copied = chunk.copy(bytes, filled);
      filled += copied;
      if (hasPrefix) {
        if (copied < chunk.length) refuse(notOne());
      } else if (filled === prefixBytes) {
        const length = bytes.readUInt32BE(1);
        if (bytes[0] !== 0) refuse(notOne());
        else if (length > maxMessageBytes) refuse(tooLarge(`it exceeds ${maxMessageBytes >> 20} MiB`));
        else if (!reserve(length)) refuse(tooLarge("too many large requests are being served"));
        else {
          [bytes, filled, hasPrefix] = [Buffer.allocUnsafe(length), 0, true];
          take(chunk.subarray(copied));
        }
      }
    }
    stream.on("data", take);
    stream.on("end", () => resolve(hasPrefix && filled === bytes.length ? bytes : notOne()));
    stream.on("close", () => resolve(ownAnswer(status.CANCELLED, "the caller has gone")));
  });
}
