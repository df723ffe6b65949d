// An API server that only serves objects by path and collects events. It needs no certificates, so the benchmark
// can run it in a guest. test/kubernetes has one with TLS and watches.
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import type { Json } from "../support/daemon.ts";
import type { Scratch } from "../support/scratch.ts";

export async function serveObjects(scratch: Scratch) {
  const api = {
    objects: new Map<string, Json>(),
    reads: [] as string[],
    events: [] as Json[],
    /** A status in place of the answer to each read; 0 for none at all. */
    fault: undefined as number | undefined,
    kubeconfig: join(scratch.dir(), "kubeconfig"),
  };
  // The daemon falls back on the list if a pod's own answer is slow.
  const pods = () => [...api.objects].flatMap(([path, object]) => (path.includes("/pods/") ? object : []));
  const server = createServer(async (request, response) => {
    const { method, url = "" } = request;
    if (method === "POST") return response.end(`${api.events.push(await json(request))}`);
    api.reads.push(url);
    const found = url.startsWith("/api/v1/pods?") ? { items: pods() } : api.objects.get(url);
    if (api.fault !== 0)
      response.writeHead(api.fault ?? (found ? 200 : 404)).end(JSON.stringify(found ?? {}));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  scratch.defer(() => server.close().closeAllConnections());
  const address = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  const kubeconfig = {
    "current-context": "test",
    contexts: [{ name: "test", context: { cluster: "test", user: "test" } }],
    clusters: [{ name: "test", cluster: { server: address, "insecure-skip-tls-verify": true } }],
    users: [{ name: "test", user: { token: "none" } }],
  };
  writeFileSync(api.kubeconfig, JSON.stringify(kubeconfig));
  return api;
}
