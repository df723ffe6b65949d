// A stand-in for the API server, on loopback with real TLS, so that it can misbehave. test/kubelet has a real one.
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:https";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { stringify } from "yaml";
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
    /** By path. */
    objects: new Map(),
    requests: [],
    events: [],
    /** Who each token is. */
    users: { hunter2: "someone" },
    /** A status in place of the answer; 0 for none at all. */
    fault: (_url: string): number | undefined => undefined,
  });
  const state = fresh();

  function answer(url: URL, user: string, body) {
    if (url.pathname.endsWith("/selfsubjectreviews")) return { status: { userInfo: { username: user } } };
    if (url.pathname.endsWith("/events")) return state.events.push({ path: url.pathname, ...body }) && body;
    if (url.pathname !== "/api/v1/pods") return state.objects.get(url.pathname);
    const selector = url.searchParams.get("fieldSelector");
    return {
      items: [...state.objects.values()].filter(({ spec }) => selector === `spec.nodeName=${spec.nodeName}`),
    };
  }

  const tls = {
    cert: pem("server.crt") + pem("ca.crt"),
    key: pem("server.key"),
    ca: [pem("root.crt"), pem("ca.crt")],
  };
  const server = createServer(
    { ...tls, requestCert: true, rejectUnauthorized: false },
    async (request, response) => {
      const { url, method, headers, socket } = request;
      const token = headers.authorization?.replace("Bearer ", "");
      const user = (socket.authorized && socket.getPeerCertificate().subject?.CN) || state.users[token];
      const body = method === "POST" ? await json(request) : undefined;
      state.requests.push({ url, user });
      const fault = user ? state.fault(url) : 401;
      if (fault === 0) return;
      const found = !fault && answer(new URL(url, "https://api.test"), user, body);
      response.writeHead(fault ?? (found ? 200 : 404)).end(JSON.stringify(found || { message: "hunter2" }));
    },
  );
  await once(server.listen(0, "127.0.0.1"), "listening");
  scratch.defer(() => server.close().closeAllConnections());
  const { port } = server.address();

  return Object.assign(state, {
    directory,
    port,
    pem,
    reset: () => void Object.assign(state, fresh()),
    lists: () => state.requests.filter(({ url }) => url.startsWith("/api/v1/pods?")),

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

    addPod(spec = {}, namespace = "default") {
      const uid = randomUUID();
      const metadata = { namespace, name: `pod-${uid}`, uid };
      const pod = { metadata, spec: { nodeName: "node-one", containers: [{ name: "main" }], ...spec } };
      state.objects.set(`/api/v1/namespaces/${namespace}/pods/${metadata.name}`, pod);
      return metadata;
    },

    addClaim(name: string, spec, annotations = {}, namespace = "default") {
      const claim = { metadata: { name, annotations }, spec };
      state.objects.set(`/api/v1/namespaces/${namespace}/persistentvolumeclaims/${name}`, claim);
    },
  });
}
