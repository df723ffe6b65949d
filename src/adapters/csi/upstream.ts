// The driver's side of a proxy. Each call gets a connection of its own, as kubelet's do, so a driver that
// starts late or restarts is reached at once, with no back-off to wait out.
import { Client, credentials, Metadata, type StatusObject, status } from "@grpc/grpc-js";
import { within } from "../../platform/util/async.ts";
import type { Hindrance } from "./standing.ts";

export const maxMessageBytes = 16 << 20;
const asIs = (bytes: Buffer): Buffer => bytes;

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
  status: StatusObject;
  headers?: Metadata;
  /** Present when the status is OK. */
  response?: Buffer;
  /** Set where the call is turned away for a reason of volready's own. If that lasts, the proxy stands aside. */
  hindrance?: Hindrance;
}

/** An answer of the proxy's own. The round trip through UTF-8 mends a surrogate pair that was cut. */
export function ownAnswer(code: status, message: string): Answer {
  const details = Buffer.from(`volready: ${message}`).toString();
  return { status: { code, details, metadata: new Metadata() } };
}

/** Tells kubelet that the volume may be mounted: it retries, and later unpublishes. */
export const tryAgain = (message: string): Answer => ownAnswer(status.ABORTED, message);

const transportHeaders = [
  "accept-encoding",
  "content-length",
  "content-type",
  "date",
  "grpc-accept-encoding",
  "grpc-encoding",
  "grpc-timeout",
  "te",
];

/** Drops what describes one hop's transport; the next hop writes its own. */
export function endToEnd(metadata: Metadata): Metadata {
  const kept = metadata.clone();
  for (const name of transportHeaders) kept.remove(name);
  return kept;
}

/** One connection for each call in flight. */
export const callsAtDrivers = new Set<object>();

function disconnect(client: Client): void {
  callsAtDrivers.delete(client);
  client.close();
}

function connect(socket: string): Client {
  const client = new Client(`unix:${socket}`, credentials.createInsecure(), {
    "grpc.use_local_subchannel_pool": 1,
    "grpc.enable_retries": 0,
    "grpc.enable_channelz": 0,
    "grpc.enable_http_proxy": 0,
    "grpc.max_receive_message_length": maxMessageBytes,
  });
  callsAtDrivers.add(client);
  return client;
}

export function askDriver(socket: string, call: Call): Promise<Answer> {
  const { method, request, metadata, deadline, signal } = call;
  if (signal.aborted) return Promise.resolve(ownAnswer(status.CANCELLED, "the caller has gone"));
  const client = connect(socket);
  return new Promise<Answer>((resolve) => {
    let headers: Metadata | undefined;
    let outcome: { error: StatusObject | null; response?: Buffer } | undefined;
    const pending = client.makeUnaryRequest(
      method,
      asIs,
      asIs,
      request,
      endToEnd(metadata),
      { deadline },
      (error, response) => {
        outcome = { error, response };
      },
    );
    const cancel = (): void => pending.cancel();
    signal.addEventListener("abort", cancel);
    pending.on("metadata", (received: Metadata) => {
      headers = endToEnd(received);
    });
    pending.on("status", (received: StatusObject) => {
      signal.removeEventListener("abort", cancel);
      const { code, details, metadata: trailers } = outcome?.error ?? received;
      resolve({
        status: { code, details, metadata: endToEnd(trailers) },
        headers,
        response: outcome?.response,
      });
    });
  }).finally(() => disconnect(client));
}

/** A call that volready makes by itself. */
export function ownCall(method: string, request: Buffer, patienceMs: number): Call {
  const { signal } = new AbortController();
  return { method, request, metadata: new Metadata(), deadline: Date.now() + patienceMs, signal };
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
