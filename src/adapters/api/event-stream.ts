import type { ServerResponse } from "node:http";
import type { Events } from "../../core/jobs/reporter.ts";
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

  const tell = (type: string, data: object): void =>
    send(`event: ${type}\ndata: ${JSON.stringify(data)}\n\n`);
  events.on("event", tell);
  const heartbeat = setInterval(send, heartbeatMilliseconds, ": alive\n\n");
  response.once("close", () => {
    events.off("event", tell);
    clearInterval(heartbeat);
  });
}
