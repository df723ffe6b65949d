import type { CoreV1Api } from "@kubernetes/client-node";

/** A Node that no kubelet stands behind. Its taint keeps DaemonSets' pods away. */
export async function addSilentNode(
  core: CoreV1Api,
  name: string,
  { labels = {}, ready = "True" } = {},
): Promise<void> {
  await core.createNode({
    body: {
      metadata: { name, labels },
      spec: { taints: [{ key: "silent", effect: "NoSchedule" }] },
      status: {
        conditions: [{ type: "Ready", status: ready }],
        addresses: [{ type: "InternalIP", address: "127.0.0.1" }],
      },
    },
  });
}
