// A node for pods that are only specs: the proxy, the test driver, and an API server that knows the pods.
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { stringify } from "yaml";
import type { Message } from "../csi/protocol.ts";
import { startRig } from "../csi/rig.ts";
import { until } from "../support/run.ts";
import type { Scratch } from "../support/scratch.ts";

export interface PodSpec {
  user: number;
  fsGroup: number;
  policy?: "Always" | "OnRootMismatch";
}

async function serveKubeconfig(scratch: Scratch, pods: Map<string, Message>): Promise<string> {
  const server = createServer(({ url = "" }, response) => {
    const { pathname } = new URL(url, "http://localhost");
    const body = pathname.endsWith("/pods")
      ? { items: [...pods.values()] }
      : pods.get(pathname.split("/pods/")[1] ?? "");
    response
      .writeHead(body ? 200 : 404, { "content-type": "application/json" })
      .end(JSON.stringify(body ?? {}));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  scratch.defer(() => server.close().closeAllConnections());
  const cluster = {
    server: `http://127.0.0.1:${(server.address() as AddressInfo).port}`,
    "insecure-skip-tls-verify": true,
  };
  const file = join(scratch.dir(), "kubeconfig");
  writeFileSync(
    file,
    stringify({
      "current-context": "test",
      contexts: [{ name: "test", context: { cluster: "test", user: "test" } }],
      clusters: [{ name: "test", cluster }],
      users: [{ name: "test", user: { token: "test" } }],
    }),
  );
  return file;
}

export type Node = Awaited<ReturnType<typeof startNode>>;
export type Pod = ReturnType<Node["schedule"]>;

export async function startNode(scratch: Scratch, proxy: Message = {}, config: Message = {}) {
  const pods = new Map<string, Message>();
  const kubernetes = { kubeconfig: await serveKubeconfig(scratch, pods), nodeName: "worker" };
  const rig = await startRig(scratch, { policy: "pod", ...proxy }, { kubernetes, ...config });

  /** A new pod that claims `directory`. */
  function schedule(directory: string, { user, fsGroup, policy }: PodSpec) {
    const uid = randomUUID();
    pods.set(uid, {
      metadata: { uid, name: uid, namespace: "default" },
      spec: {
        securityContext: { runAsUser: user, runAsGroup: user, fsGroup, fsGroupChangePolicy: policy },
        volumes: [{ name: "data", persistentVolumeClaim: { claimName: "data" } }],
        containers: [{ name: "main", volumeMounts: [{ name: "data", mountPath: "/data" }] }],
      },
    });
    const attributes = { "csi.storage.k8s.io/pod.name": uid, "csi.storage.k8s.io/pod.namespace": "default" };
    const volume = rig.volume(directory, { group: `${fsGroup}`, podUid: uid, attributes });

    /** As kubelet, repeats a call until it hears OK. */
    async function insist(call: typeof volume.publish): Promise<void> {
      let details = "";
      await until("the call succeeds", async () => {
        const reply = await call();
        details = `${reply.code}: ${reply.details}`;
        return reply.code === "OK";
      }).catch(() => {
        throw new Error(`${volume.target}: ${details}`);
      });
    }

    return {
      ...volume,
      start: () => insist(volume.publish),
      stop: () => insist(volume.unpublish).finally(() => pods.delete(uid)),
    };
  }

  const isIdle = async (): Promise<boolean> =>
    (await rig.jobs()).every(({ state }) => state !== "queued" && state !== "running");

  // Listing many jobs is work for the daemon, so it is not asked often.
  const untilIdle = () =>
    until("every job has ended", async () => (await isIdle()) || sleep(100, false), 300_000);

  return { rig, schedule, isIdle, untilIdle };
}
