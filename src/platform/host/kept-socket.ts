import type { Server } from "node:net";
import type { Logger } from "pino";
import type { Cause } from "../schema/daemon.ts";
import { repeat } from "../util/async.ts";
import { explanationOf } from "../util/errors.ts";
import type { SocketAccess, SocketFile } from "./socket.ts";

export interface KeptSocket {
  causes(): Cause[];
  /** Takes no more connections, and removes the socket. */
  close(): void;
}

/** Listens, and listens again whenever the socket or its directory is deleted. Throws a `Refusal` the first time. */
export async function keepListening(
  file: SocketFile,
  server: Server,
  access: SocketAccess,
  log: Pick<Logger, "warn" | "error">,
): Promise<KeptSocket> {
  const socket = file.path;
  let failure: string | undefined;
  let closed = false;
  await file.listen(server, access);
  const stopMending = repeat(
    1,
    async () => {
      if (await file.listen(server, access)) log.warn({ socket }, "the socket was deleted; listening again");
      if (closed) file.close(server);
      failure = undefined;
    },
    (error) => {
      const cause = explanationOf(error);
      if (cause !== failure) log.error({ socket, cause }, "the socket is lost");
      failure = cause;
    },
  );
  return {
    causes: () =>
      closed || file.isInPlace
        ? []
        : [{ cause: "lost-listener", socket, message: failure ?? "it was deleted" }],
    close() {
      closed = true;
      stopMending();
      file.close(server);
    },
  };
}
