// gRPC's statuses, metadata and messages on an HTTP/2 stream, as its PROTOCOL-HTTP2.md has them. A gRPC library
// serves only the methods that it knows, and a proxy must carry all.
import type { Http2Stream, IncomingHttpHeaders } from "node:http2";
import querystring from "node:querystring";

export enum status {
  OK,
  CANCELLED,
  UNKNOWN,
  INVALID_ARGUMENT,
  DEADLINE_EXCEEDED,
  NOT_FOUND,
  ALREADY_EXISTS,
  PERMISSION_DENIED,
  RESOURCE_EXHAUSTED,
  FAILED_PRECONDITION,
  ABORTED,
  OUT_OF_RANGE,
  UNIMPLEMENTED,
  INTERNAL,
  UNAVAILABLE,
  DATA_LOSS,
  UNAUTHENTICATED,
}

export type Metadata = IncomingHttpHeaders;

export interface Status {
  code: status;
  details: string;
  metadata?: Metadata;
}

export const maxMessageBytes: number = 16 << 20;
/** A message starts with a byte that says whether it is compressed, and four that give its length. */
const prefixBytes = 5;
const hopHeaders =
  /^(:.*|te|date|accept-encoding|content-(length|type)|grpc-(accept-encoding|encoding|timeout|status|message))$/;

/** Drops what describes one hop, since the next writes its own. Go takes no binary values that are joined by commas. */
export function metadataOf(headers: IncomingHttpHeaders): Metadata {
  const kept = Object.entries(headers).filter(([name]) => !hopHeaders.test(name));
  return Object.fromEntries(
    kept.map(([name, value]) => [name, name.endsWith("-bin") ? `${value}`.split(/, ?/) : value]),
  );
}

export function statusOf(trailers: IncomingHttpHeaders): Status {
  const code = `${trailers["grpc-status"]}`;
  return {
    code: /^\d{1,9}$/.test(code) ? Number(code) : status.UNKNOWN,
    details: querystring.unescape(`${trailers["grpc-message"] ?? ""}`),
    metadata: metadataOf(trailers),
  };
}

export const trailersOf = ({ code, details, metadata }: Status): IncomingHttpHeaders => ({
  ...metadata,
  "grpc-status": `${code}`,
  "grpc-message": encodeURI(details),
});

export function framed(message: Buffer): Buffer {
  const prefix = Buffer.alloc(prefixBytes);
  prefix.writeUInt32BE(message.length, 1);
  return Buffer.concat([prefix, message]);
}

/** `not-one`: none, a part of one, several, or a compressed one. `no-room`: `reserve` said no. */
export type NoMessage = "not-one" | "too-large" | "no-room" | "closed";

/** The stream's one message. It is judged by its prefix, before it is read. */
export function onlyMessage(
  stream: Http2Stream,
  reserve: (bytes: number) => boolean = () => true,
): Promise<Buffer | NoMessage> {
  return new Promise((resolve) => {
    let bytes = Buffer.alloc(prefixBytes);
    let filled = 0;
    let hasPrefix = false;
    const refuse = (why: NoMessage): void => {
      stream.off("data", take);
      resolve(why);
    };
    function take(chunk: Buffer): void {
      const copied = chunk.copy(bytes, filled);
      filled += copied;
      if (hasPrefix) {
        if (copied < chunk.length) refuse("not-one");
      } else if (filled === prefixBytes) {
        const length = bytes.readUInt32BE(1);
        if (bytes[0] !== 0) refuse("not-one");
        else if (length > maxMessageBytes) refuse("too-large");
        else if (!reserve(length)) refuse("no-room");
        else {
          [bytes, filled, hasPrefix] = [Buffer.allocUnsafe(length), 0, true];
          take(chunk.subarray(copied));
        }
      }
    }
    stream.on("data", take);
    stream.on("end", () => resolve(hasPrefix && filled === bytes.length ? bytes : "not-one"));
    stream.on("close", () => resolve("closed"));
  });
}
