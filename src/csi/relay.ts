// Carries one call between kubelet and the driver, as bytes.
import type { Readable, Writable } from "node:stream";
import { type Metadata, type ServerDuplexStream, type StatusObject, status } from "@grpc/grpc-js";
import { type Answer, asIs, type Call, connect, disconnect, endToEnd, ownAnswer } from "./upstream.ts";

export type Stream = ServerDuplexStream<Buffer, Buffer>;
/** grpc-js types its streams too narrowly for `pipe`. */
type ObjectStream = Readable & Writable;
export type Interceptor = (call: Call) => Promise<Answer>;

export function finish(stream: Stream, { status: outcome, headers, response }: Answer): status {
  if (stream.cancelled) return outcome.code;
  if (headers) stream.sendMetadata(headers);
  if (response) stream.write(response);
  // This is how grpc-js is given any status, OK included. It is sent after the messages written so far.
  stream.emit("error", outcome);
  return outcome.code;
}

/** Forwards a call of any kind, streaming in both directions. Resolves with its status code. */
export function relay(stream: Stream, socket: string): Promise<status> {
  const client = connect(socket);
  const driver = client.makeBidiStreamRequest(stream.getPath(), asIs, asIs, stream.metadata, {
    deadline: stream.getDeadline(),
  });
  const [near, far]: [ObjectStream, ObjectStream] = [stream, driver];
  near.pipe(far);
  far.pipe(near, { end: false });
  driver.on("metadata", (headers: Metadata) => stream.sendMetadata(endToEnd(headers)));
  driver.on("error", () => {}); // The status says the same.
  stream.on("cancelled", () => {
    driver.cancel();
    far.unpipe(near).resume();
  });
  const drained = new Promise((resolve) => driver.on("end", resolve));
  const ended = new Promise<StatusObject>((resolve) => driver.on("status", resolve));
  return Promise.all([ended, drained])
    .then(([outcome]) => finish(stream, { status: { ...outcome, metadata: endToEnd(outcome.metadata) } }))
    .finally(() => disconnect(client));
}

/** Hands a call with one request to `interceptor`, and sends its answer. Resolves with the status code. */
export async function intercept(stream: Stream, interceptor: Interceptor): Promise<status> {
  const gone = new AbortController();
  stream.on("cancelled", () => gone.abort());
  const request = await onlyRequest(stream);
  if (gone.signal.aborted) return status.CANCELLED;
  if (!request) return finish(stream, ownAnswer(status.UNIMPLEMENTED, "this method takes one request"));
  const answer = await interceptor({
    method: stream.getPath(),
    request,
    metadata: stream.metadata,
    deadline: Number(stream.getDeadline()),
    signal: gone.signal,
  });
  return finish(stream, answer);
}

function onlyRequest(stream: Stream): Promise<Buffer | undefined> {
  return new Promise((resolve) => {
    let first: Buffer | undefined;
    stream.on("data", (message: Buffer) => {
      if (first) resolve(undefined);
      first ??= message;
    });
    stream.on("end", () => resolve(first));
    stream.on("cancelled", () => resolve(undefined));
  });
}
