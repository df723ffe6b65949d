// A gRPC server that takes every method, known or not.
import { createServer, type Server as NetServer, type Socket } from "node:net";
import { Duplex } from "node:stream";
import { type ConnectionInjector, Server, ServerCredentials } from "@grpc/grpc-js";
import { Condition } from "../util/async.ts";
import type { Stream } from "./relay.ts";
import { asIs, maxMessageBytes } from "./upstream.ts";

const maxConnections = 1024;
const lastBytesMs = 1000;

export class AnyMethodServer {
  /** Its owner makes it listen. */
  readonly listener: NetServer;
  readonly #injector: ConnectionInjector;
  readonly #connections = new Set<Socket>();
  readonly #emptied = new Condition();

  /** `mayWrite` is asked just before each write(2). If it says no, the connection is cut. */
  constructor(handle: (stream: Stream) => void, mayWrite?: () => boolean) {
    const grpc = new Server({
      "grpc.max_receive_message_length": maxMessageBytes,
      "grpc.enable_channelz": 0,
    });
    // grpc-js has no public catch-all, so its table of handlers is replaced. On the wire, every kind of call
    // is a two-way stream.
    const get = (path: string) => ({ path, type: "bidi", func: handle, serialize: asIs, deserialize: asIs });
    Object.assign(grpc, { handlers: { get } });
    this.#injector = grpc.createConnectionInjector(ServerCredentials.createInsecure());

    this.listener = createServer((connection) => {
      this.#connections.add(connection);
      connection.on("close", () => {
        this.#connections.delete(connection);
        if (this.#connections.size === 0) this.#emptied.notify();
      });
      this.#injector.injectConnection(mayWrite ? fenced(connection, mayWrite) : connection);
    });
    this.listener.maxConnections = maxConnections;
  }

  /** Callers see UNAVAILABLE for the calls in flight. */
  cutConnections(): void {
    for (const connection of this.#connections) connection.destroy();
  }

  /** Says goodbye to idle clients, lets the last answers out, and cuts what is left. */
  async end(): Promise<void> {
    this.#injector.destroy();
    if (this.#connections.size > 0) await this.#emptied.wait(lastBytesMs);
    this.cutConnections();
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
