import { once } from "node:events";
import { createServer, type Server, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import type { Services } from "../../core/services/services.ts";
import { parseListenAddress } from "../../platform/config/schema.ts";
import { type Readiness, statusOf } from "../../platform/schema/daemon.ts";
import { health } from "../../platform/schema/http.ts";
import { errnoOf, messageOf, Refusal } from "../../platform/util/errors.ts";
import { httpTimeouts } from "./limits.ts";
import { wrongMethod } from "./route.ts";

const maxConnections = 64;
const routes = ["/metrics", "/healthz", "/readyz"];
const methods = ["GET", "HEAD"];

/** Serves /metrics, /healthz and /readyz on TCP. It shares no router with the API, so it cannot serve anything else. */
export async function listenForScrapes(
  listen: string,
  { registry, log }: Pick<Services, "registry" | "log">,
  readiness: () => Promise<Readiness>,
): Promise<{ server: Server; address: string }> {
  const server = createServer(httpTimeouts, async (request, response) => {
    const [route = ""] = request.url?.split("?") ?? [];
    try {
      if (routes.includes(route) && !methods.includes(request.method ?? "")) {
        response.setHeader("allow", methods.join(", "));
        sendJson(response, 405, wrongMethod(request.method ?? "", route, methods));
      } else if (route === "/metrics") {
        const text = await registry.metrics();
        response.writeHead(200, { "content-type": registry.contentType }).end(text);
      } else if (route === "/healthz") {
        sendJson(response, 200, health);
      } else if (route === "/readyz") {
        const answer = await readiness();
        sendJson(response, statusOf(answer), answer);
      } else {
        sendJson(
          response,
          404,
          new Refusal("not-found", "this address serves only /metrics, /healthz and /readyz"),
        );
      }
    } catch (error) {
      log.error({ err: error }, "scrape failed");
      response.writeHead(500).end();
    }
  });
  server.maxConnections = maxConnections;

  const { host, port } = parseListenAddress(listen) ?? {};
  try {
    await once(server.listen(port, host || undefined), "listening");
  } catch (error) {
    const cause = errnoOf(error) ?? messageOf(error);
    throw new Refusal("invalid-request", `metrics.listen: cannot listen on ${listen} (${cause})`, {
      remedy: "name a free address",
    });
  }
  server.on("error", (error) => log.error({ err: error }, "cannot accept a scrape"));
  const bound = server.address() as AddressInfo;
  const boundHost = bound.family === "IPv6" ? `[${bound.address}]` : bound.address;
  return { server, address: `${boundHost}:${bound.port}` };
}

function sendJson(response: ServerResponse, status: number, value: object): void {
  response.writeHead(status, { "content-type": "application/json" }).end(JSON.stringify(value));
}
