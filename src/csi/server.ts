// A gRPC server on a Unix socket that takes every method, known or not.
import { once } from "node:events";
import { createServer, type Socket } from "node:net";
import { Server, ServerCredentials } from "@grpc/grpc-js";
import { listenOnSocket, lockSocket } from "../host/socket.ts";
import type { Stream } from "./relay.ts";
import { asIs, maxMessageBytes } from "./upstream.ts";

const maxConnections = 1024;

export interface Listener {
  /** Drops the calls in flight, which their callers see as UNAVAILABLE, and removes the socket. */
  stop(): Promise<void>;
}

export async function listenForAnyMethod(path: string, handle: (stream: Stream) => void): Promise<Listener> {
  const grpc = new Server({ "grpc.max_receive_message_length": maxMessageBytes, "grpc.enable_channelz": 0 });
  // grpc-js has no public catch-all, so its table of handlers is replaced. On the wire, every kind of call
  // is a two-way stream.
  const get = (method: string) => ({
    path: method,
    type: "bidi",
    func: handle,
    serialize: asIs,
    deserialize: asIs,
  });
  Object.assign(grpc, { handlers: { get } });

  const injector = grpc.createConnectionInjector(ServerCredentials.createInsecure());
  const connections = new Set<Socket>();
  const server = createServer((connection) => {
    connections.add(connection.on("close", () => connections.delete(connection)));
    injector.injectConnection(connection);
  });
  server.maxConnections = maxConnections;

  await lockSocket(path);
  await listenOnSocket(server, path, undefined);

  return {
    async stop() {
      const closed = once(server.close(), "close");
      for (const connection of connections) connection.destroy();
      grpc.forceShutdown();
      await closed;
    },
  };
}
