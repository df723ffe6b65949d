// A stand-in for the API server, on loopback with real TLS, so that it can misbehave. test/kubelet has a real one.
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import type { ServerResponse } from "node:http";
import { createServer } from "node:https";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import type { TLSSocket } from "node:tls";
import { stringify } from "yaml";
import type { Json } from "../support/daemon.ts";
import { shell } from "../support/run.ts";
import type { Scratch } from "../support/scratch.ts";

/** A root, an intermediate CA below it, and from that one the server's certificate and two nodes'. */
function makeCertificates(directory: string): void {
  shell(
    directory,
    `issue() {
       openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -config /dev/null \\
         -keyout "$1.key" -out "$1.crt" -subj "$2" "\${@:3}"
     }
     issue root /CN=root -addext basicConstraints=critical,CA:true
     issue ca /CN=intermediate -addext basicConstraints=critical,CA:true -CA root.crt -CAkey root.key
     issue server /CN=server -addext subjectAltName=IP:127.0.0.1,DNS:api.test -CA ca.crt -CAkey ca.key
     for node in one two; do
       issue $node /O=system:nodes/CN=system:node:node-$node -CA ca.crt -CAkey ca.key
       cat $node.crt $node.key > $node.pem
     done`,
  );
}

export type ApiServer = Awaited<ReturnType<typeof startApiServer>>;

export async function startApiServer(scratch: Scratch) {
  const directory = scratch.dir();
  makeCertificates(directory);
  const pem = (name: string) => readFileSync(join(directory, name), "utf8");
  const fresh = () => ({
    /** By path. A pod that is put here directly is listed, but no watch hears of it. */
    objects: new Map(),
    requests: [] as { url: string; user?: string }[],
    events: [] as Json[],
    /** Who each token is. */
    users: { hunter2: "someone" } as Record<string, string>,
    /** A status in place of the answer; 0 for none at all. */
    fault: (_url: string): number | undefined => undefined,
  });
  const state = fresh();

  /** Every change to a pod. A resource version is a position in it, and those before `oldest` have expired. */
  const history = { changes: [] as Json[], oldest: 0 };
  const watches = new Map<ServerResponse, (change: Json) => void>();
  const continuations: Json[] = [];

  function selects(url: URL, { metadata, spec, status }: Json): boolean {
    const fields: Json = {
      "metadata.name": metadata?.name,
      "spec.nodeName": spec?.nodeName,
      "status.phase": status?.phase,
    };
    return `${url.searchParams.get("fieldSelector")}`
      .split(",")
      .map((term) => term.split(/(!?=)/))
      .every(([field = "", operator, value]) => (fields[field] === value) === (operator === "="));
  }

  /** As the real server does, it ignores `limit` for a list from its cache. */
  function list(url: URL) {
    const { limit, resourceVersion, continue: token } = Object.fromEntries(url.searchParams);
    const { pods, version } = token
      ? continuations[Number(token)]
      : {
          pods: [...state.objects.values()].filter((pod) => selects(url, pod)),
          version: history.changes.length,
        };
    const count = (resourceVersion !== "0" && Number(limit)) || pods.length;
    const next =
      pods.length > count ? `${continuations.push({ pods: pods.slice(count), version }) - 1}` : undefined;
    return { metadata: { resourceVersion: `v${version}`, continue: next }, items: pods.slice(0, count) };
  }

  function watch(url: URL, response: ServerResponse): void {
    const send = (type: string, object: Json) => response.write(`${JSON.stringify({ type, object })}\n`);
    const version = Number(url.searchParams.get("resourceVersion")?.slice(1));
    response.writeHead(200).flushHeaders();
    if (version < history.oldest) {
      send("ERROR", { kind: "Status", code: 410, reason: "Expired" });
      response.end();
      return;
    }
    const tell = ({ before, after, resourceVersion }: Json) => {
      const [was, is] = [before, after].map((pod) => pod && selects(url, pod));
      const pod = is ? after : before;
      const type = is ? (was ? "MODIFIED" : "ADDED") : "DELETED";
      if (was || is) send(type, { ...pod, metadata: { ...pod.metadata, resourceVersion } });
    };
    history.changes.slice(version).forEach(tell);
    watches.set(response, tell);
    response.on("close", () => watches.delete(response));
  }

  function putPod({ namespace, name }: Json, after: Json): void {
    const path = `/api/v1/namespaces/${namespace}/pods/${name}`;
    const change = {
      before: state.objects.get(path),
      after,
      resourceVersion: `v${history.changes.length + 1}`,
    };
    if (after) state.objects.set(path, after);
    else state.objects.delete(path);
    history.changes.push(change);
    for (const tell of watches.values()) tell(change);
  }

  function answer(url: URL, user: string | undefined, body: Json) {
    if (url.pathname.endsWith("/selfsubjectreviews")) return { status: { userInfo: { username: user } } };
    if (url.pathname.endsWith("/events")) return state.events.push({ path: url.pathname, ...body }) && body;
    return url.pathname === "/api/v1/pods" ? list(url) : state.objects.get(url.pathname);
  }

  const tls = {
    cert: pem("server.crt") + pem("ca.crt"),
    key: pem("server.key"),
    ca: [pem("root.crt"), pem("ca.crt")],
  };
  const server = createServer(
    { ...tls, requestCert: true, rejectUnauthorized: false },
    async (request, response) => {
      const { url = "", method, headers } = request;
      const socket = request.socket as TLSSocket;
      const token = headers.authorization?.replace("Bearer ", "") ?? "";
      const user =
        (socket.authorized && (socket.getPeerCertificate().subject?.CN as string)) || state.users[token];
      const body = method === "POST" ? await json(request) : undefined;
      state.requests.push({ url, user });
      const fault = user ? state.fault(url) : 401;
      if (fault === 0) return;
      const parsed = new URL(url, "https://api.test");
      if (!fault && parsed.searchParams.has("watch")) return watch(parsed, response);
      const found = !fault && answer(parsed, user, body);
      if (fault === 429) response.setHeader("retry-after", "1");
      response.writeHead(fault ?? (found ? 200 : 404)).end(JSON.stringify(found || { message: "hunter2" }));
    },
  );
  await once(server.listen(0, "127.0.0.1"), "listening");
  scratch.defer(() => server.close().closeAllConnections());
  const { port } = server.address() as AddressInfo;

  return Object.assign(state, {
    directory,
    port,
    pem,
    reset(): void {
      for (const { metadata, spec } of state.objects.values())
        if (spec?.nodeName) putPod(metadata, undefined);
      Object.assign(state, fresh());
    },
    /** Without the watches, and without the probes, which select a name. */
    lists: () =>
      state.requests.filter(({ url }) => /^\/api\/v1\/pods\?(?!.*(watch=|metadata\.name))/.test(url)),
    watchCount: () => watches.size,
    dropWatches(): void {
      for (const response of watches.keys()) response.destroy();
      watches.clear();
    },
    /** The open watches stay open, and hear nothing more. */
    silenceWatches(): void {
      for (const response of watches.keys()) watches.set(response, () => {});
    },
    expireVersions(): void {
      history.oldest = history.changes.length;
    },

    /** Writes a kubeconfig beside the certificates, unless `path` says otherwise. */
    kubeconfig(user = { token: "hunter2" }, cluster = {}, path = join(directory, randomUUID())) {
      const usual = {
        server: `https://127.0.0.1:${port}`,
        "certificate-authority": join(directory, "root.crt"),
      };
      const config = {
        "current-context": "test",
        contexts: [{ name: "test", context: { cluster: "test", user: "test" } }],
        clusters: [{ name: "test", cluster: { ...usual, ...cluster } }],
        users: [{ name: "test", user }],
      };
      writeFileSync(path, stringify(config));
      return path;
    },

    addPod(spec = {}, namespace = "default", status = {}) {
      const uid = randomUUID();
      const metadata = { namespace, name: `pod-${uid}`, uid };
      const pod = {
        metadata,
        spec: { nodeName: "node-one", containers: [{ name: "main" }], ...spec },
        status,
      };
      putPod(metadata, pod);
      return metadata;
    },

    /** `change` replaces the pod's `metadata`, `spec` or `status`. */
    changePod(metadata: Json, change: Json) {
      const pod = state.objects.get(`/api/v1/namespaces/${metadata.namespace}/pods/${metadata.name}`);
      putPod(metadata, { ...pod, ...change });
    },

    deletePod: (metadata: Json) => putPod(metadata, undefined),

    addClaim(name: string, spec: Json, annotations = {}, namespace = "default") {
      const claim = { metadata: { name, annotations }, spec };
      state.objects.set(`/api/v1/namespaces/${namespace}/persistentvolumeclaims/${name}`, claim);
    },
  });
}
