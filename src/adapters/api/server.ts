import type { Server } from "node:http";
import Fastify, { type FastifyReply } from "fastify";
import type { Services } from "../../core/services/services.ts";
import { health } from "../../platform/schema/http.ts";
import { errnoOf, messageOf, Refusal, refusalKinds } from "../../platform/util/errors.ts";
import { escapeName, quote } from "../../platform/util/escape.ts";
import { nearest } from "../../platform/util/nearest.ts";
import { callOf, parseBody } from "./call.ts";
import { Connections, refuseMalformed } from "./connections.ts";
import { streamEvents } from "./event-stream.ts";
import { httpTimeouts, maxBodyBytes } from "./limits.ts";
import { describeApi } from "./openapi.ts";
import { type Route, wrongMethod } from "./route.ts";

const methods = ["GET", "HEAD", "POST", "DELETE"] as const;
const shortages = new Set(["EMFILE", "ENFILE", "ENOMEM", "EAGAIN"]);

/** zod checks the requests. Naming compilers keeps fastify from loading its own, which cost megabytes. */
const noCompiler = (): never => {
  throw new Error("routes take no fastify schema");
};

/** Builds the API's server. It does not listen yet. */
export async function createApiServer(routes: Route[], services: Services): Promise<Server> {
  const { config, log, registry, events } = services;
  const answerError = errorAnswerer(services);
  const app = Fastify({
    http: httpTimeouts,
    requestTimeout: httpTimeouts.requestTimeout,
    keepAliveTimeout: httpTimeouts.keepAliveTimeout,
    bodyLimit: maxBodyBytes,
    clientErrorHandler: refuseMalformed,
    frameworkErrors: (error, _request, reply) => answerError(error, reply),
    schemaController: {
      compilersFactory: { buildValidator: () => noCompiler, buildSerializer: () => noCompiler },
    },
  });
  const connections = new Connections(app.server, config.limits.connections);

  app.addHook("onRequest", (request, _reply, done) => {
    connections.callerOn(request.socket);
    done();
  });
  app.removeAllContentTypeParsers();
  app.addContentTypeParser("*", { parseAs: "buffer" }, async (_request: unknown, bytes: Buffer) =>
    parseBody(bytes),
  );
  app.setErrorHandler((error, _request, reply) => answerError(error, reply));
  app.setNotFoundHandler(({ method, url }, reply) => {
    const [path = ""] = url.split("?");
    const allowed = methods.filter((other) => app.findRoute({ method: other, url: path }));
    if (allowed.length > 0) {
      reply.header("allow", allowed.join(", "));
      throw wrongMethod(method, path, allowed);
    }
    const near = nearest(path, [...routes.map((route) => route.url), "/v1/events", "/healthz", "/metrics"]);
    throw new Refusal("not-found", `there is no route ${method} ${quote(url)}`, {
      remedy: near ? `did you mean ${near}?` : "GET /openapi.json lists them",
    });
  });

  for (const route of routes) {
    app.route({
      method: route.method,
      url: route.url,
      handler: async (request, reply) =>
        route.handle(callOf(route, reply, connections.callerOn(request.socket), services)),
    });
  }
  app.get("/healthz", async () => health);
  app.get("/openapi.json", async () => describeApi(routes));
  app.get("/metrics", async (_request, reply) =>
    reply.type(registry.contentType).send(await registry.metrics()),
  );
  app.get("/v1/events", { exposeHeadRoute: false }, (_request, reply) => {
    streamEvents(events, reply.hijack().raw);
  });

  await app.ready();
  app.server.once("listening", () => {
    app.server.on("error", (error) => log.error({ err: error }, "cannot accept a connection"));
  });
  return app.server;
}

function errorAnswerer({ log, registry }: Services): (error: unknown, reply: FastifyReply) => void {
  const code = [...Object.keys(refusalKinds), "internal"];
  const refusals = registry.counter("volready_api_refusals_total", "Requests that the API turned down.", {
    code,
  });

  return (error, reply) => {
    if (reply.request.socket.destroyed) return void reply.hijack();
    const refusal = asRefusal(error);
    refusals.inc({ code: refusal?.code ?? "internal" });
    if (refusal) {
      const { path, errno, job, limit } = refusal.fields;
      log.debug(
        { ...refusal.toJSON(), path: path && escapeName(path), errno, job, limit },
        "request refused",
      );
      if (refusal.code === "busy") reply.header("retry-after", "1");
      reply.code(reply.hasHeader("allow") ? 405 : refusalKinds[refusal.code].http).send(refusal.toJSON());
    } else {
      log.error({ err: error }, "request failed");
      reply.code(500).send({ error: { code: "internal", message: escapeName(messageOf(error)) } });
    }
  };
}

function asRefusal(error: unknown): Refusal | undefined {
  if (error instanceof Refusal) return error;
  const { statusCode = 500 } = (error ?? {}) as { statusCode?: number };
  if (statusCode === 413) return new Refusal("too-large", `the body exceeds ${maxBodyBytes / 1024} KiB`);
  if (statusCode < 500) return new Refusal("invalid-request", escapeName(messageOf(error).slice(0, 400)));
  const code = errnoOf(error) ?? "";
  if (!shortages.has(code)) return undefined;
  return new Refusal("busy", `the daemon is short of descriptors, threads or memory (${code})`, {
    remedy: "try again later",
  });
}
