// Takes gRPC calls of every method, known or not, as HTTP/2 streams. grpc-js serves only registered methods.
import http2, { type IncomingHttpHeaders, type ServerHttp2Session, type ServerHttp2Stream } from "node:http2";
import { createServer, type Server as NetServer, type Socket } from "node:net";
import { Duplex } from "node:stream";
import { Condition } from "../../platform/util/async.ts";

const maxConnections = 1024;
const lastBytesMs = 1000;
/** kubelet and the liveness sidecar hang up after each call, so a connection that idles this long is another's. */
const lastingIdleMs = 2000;

export type CutReason = "too-many-connections" | "handed-back";

export interface IncomingCall {
  stream: ServerHttp2Stream;
  headers: IncomingHttpHeaders;
  path: string;
  /** `maySend` is asked just before each write(2) of the answer. If it says no, the connection is cut. */
  fence(maySend: () => boolean): void;
}

export interface CallHandler {
  serve(call: IncomingCall): void;
  cut(reason: CutReason): void;
}

interface Connection {
  socket: Socket;
  session?: ServerHttp2Session;
  fences: Map<ServerHttp2Stream, () => boolean>;
  calls: number;
  idleSince: number;
}

export class AnyMethodServer {
  /** Its owner makes it listen. */
  readonly listener: NetServer = createServer((socket) => this.#accept(socket));
  readonly #http2 = http2.createServer();
  readonly #handler: CallHandler;
  readonly #connections = new Set<Connection>();
  readonly #emptied = new Condition();

  constructor(handler: CallHandler) {
    this.#handler = handler;
    this.listener.maxConnections = maxConnections;
    this.listener.on("drop", () => handler.cut("too-many-connections"));
  }

  /** How many clients keep a connection open between calls. Each loses it when the daemon stops. */
  get lastingConnections(): number {
    const now = performance.now();
    return [...this.#connections].filter(
      ({ calls, idleSince }) => calls === 0 && now - idleSince > lastingIdleMs,
    ).length;
  }

  /** Says goodbye to idle clients, lets the last answers out, and cuts what is left. */
  async end(): Promise<void> {
    for (const { session } of this.#connections) session?.close();
    if (this.#connections.size > 0) await this.#emptied.wait(lastBytesMs);
    for (const { socket } of this.#connections) socket.destroy();
  }

  #accept(socket: Socket): void {
    const connection: Connection = { socket, fences: new Map(), calls: 0, idleSince: performance.now() };
    this.#connections.add(connection);
    socket.on("close", () => {
      this.#connections.delete(connection);
      if (this.#connections.size === 0) this.#emptied.notify();
    });
    this.#http2.once("session", (session: ServerHttp2Session) => {
      connection.session = session;
      session.on("stream", (stream, headers) => this.#take(connection, stream, headers));
    });
    this.#http2.emit(
      "connection",
      fenced(socket, () => this.#mayWrite(connection)),
    );
  }

  #take(connection: Connection, stream: ServerHttp2Stream, headers: IncomingHttpHeaders): void {
    connection.calls++;
    // Every error is followed by "close".
    stream
      .on("error", () => {})
      .on("close", () => {
        connection.calls--;
        connection.idleSince = performance.now();
      });
    const fence = (maySend: () => boolean) => void connection.fences.set(stream, maySend);
    this.#handler.serve({ stream, headers, path: headers[":path"] ?? "", fence });
  }

  #mayWrite({ fences }: Connection): boolean {
    for (const [stream, maySend] of fences) {
      if (!maySend()) {
        this.#handler.cut("handed-back");
        return false;
      }
      // A stream closes as its last frame is made, so that frame is in this write or an earlier one.
      if (stream.closed) fences.delete(stream);
    }
    return true;
  }
}

/** Given a socket, node:http2 writes to it from C++, some turns of the event loop after it was told to. */
function fenced(socket: Socket, mayWrite: () => boolean): Duplex {
  const fence: Duplex = new Duplex({
    allowHalfOpen: false,
    read: () => void socket.resume(),
    writev(chunks, done) {
      const bytes = Buffer.concat(chunks.map(({ chunk }) => chunk));
      if (mayWrite()) socket.write(bytes, () => done());
      else fence.destroy();
    },
    final: (done) => void socket.end(() => done()),
    destroy(error, done) {
      socket.destroy();
      done(error);
    },
  });
  socket.on("data", (bytes) => fence.push(bytes) || socket.pause());
  socket.on("error", () => {}).on("close", () => fence.destroy());
  return fence;
}
