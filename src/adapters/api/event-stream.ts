import type { ServerResponse } from "node:http";
import type { Events } from "../../core/services/events.ts";
import { maxEventBacklogBytes } from "./limits.ts";

const heartbeatMilliseconds = 15_000;

/** Sends each event from now on as a server-sent event, until the client goes away or falls behind. */
export function streamEvents(events: Events, response: ServerResponse): void {
  const send = (text: string): void => {
    if (response.writableLength > maxEventBacklogBytes) response.destroy();
    else response.write(text);
  };
  response.writeHead(200, { "content-type": "text/event-stream", "cache-control": "no-store" });
  send(": connected\n\n");

  const unsubscribe = events.subscribe((type, data) =>
    send(`event: ${type}\ndata: ${JSON.stringify(data)}\n\n`),
  );
  const heartbeat = setInterval(send, heartbeatMilliseconds, ": alive\n\n");
  response.once("close", () => {
    unsubscribe();
    clearInterval(heartbeat);
  });
}
