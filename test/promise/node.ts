// A node for pods that are only specs: the proxy, the test driver, and an API server that knows the pods.
import { setTimeout as sleep } from "node:timers/promises";
import type { Message } from "../csi/protocol.ts";
import { startRig } from "../csi/rig.ts";
import { startApiServer } from "../kubernetes/api-server.ts";
import { until } from "../support/run.ts";
import type { Scratch } from "../support/scratch.ts";

export interface PodSpec {
  user: number;
  fsGroup: number;
  policy?: "Always" | "OnRootMismatch";
}

export type Node = Awaited<ReturnType<typeof startNode>>;
export type Pod = ReturnType<Node["schedule"]>;

export async function startNode(scratch: Scratch, proxy: Message = {}, config: Message = {}) {
  const api = await startApiServer(scratch);
  const kubernetes = { kubeconfig: api.kubeconfig(), nodeName: "node-one" };
  const rig = await startRig(scratch, { policy: "pod", ...proxy }, { kubernetes, ...config });

  /** A new pod that claims `directory`. */
  function schedule(directory: string, { user, fsGroup, policy }: PodSpec) {
    const { uid, name, namespace } = api.addPod({
      securityContext: { runAsUser: user, runAsGroup: user, fsGroup, fsGroupChangePolicy: policy },
      volumes: [{ name: "data", persistentVolumeClaim: { claimName: "data" } }],
      containers: [{ name: "main", volumeMounts: [{ name: "data", mountPath: "/data" }] }],
    });
    const attributes = { "csi.storage.k8s.io/pod.name": name, "csi.storage.k8s.io/pod.namespace": namespace };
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
      stop: () => insist(volume.unpublish),
    };
  }

  const isIdle = async (): Promise<boolean> =>
    (await rig.jobs()).every(({ state }) => state !== "queued" && state !== "running");

  // Listing many jobs is work for the daemon, so it is not asked often.
  const untilIdle = () =>
    until("every job has ended", async () => (await isIdle()) || sleep(100, false), 300_000);

  return { rig, schedule, isIdle, untilIdle };
}
