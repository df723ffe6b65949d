import type { V1Node } from "@kubernetes/client-node";
import { quote } from "../util/escape.ts";
import { type ApiClient, apiPath } from "./client.ts";

/** Removes every taint with this key. The patch fails if another writer has changed the taints meanwhile. */
export async function removeTaint(
  client: ApiClient,
  node: string,
  key: string,
  signal: AbortSignal,
): Promise<{ wasTainted: boolean; nodeAgeMs: number }> {
  const request = { path: apiPath`/api/v1/nodes/${node}`, what: `node ${quote(node)}` };
  const { metadata, spec } = await client.request<V1Node>(request, signal);
  const taints = spec?.taints ?? [];
  const others = taints.filter((taint) => taint.key !== key);
  const wasTainted = others.length < taints.length;
  const body = [
    { op: "test", path: "/spec/taints", value: taints },
    { op: "replace", path: "/spec/taints", value: others },
  ];
  if (wasTainted) await client.request({ ...request, method: "PATCH", body }, signal);
  return { wasTainted, nodeAgeMs: Date.now() - new Date(metadata?.creationTimestamp ?? 0).getTime() };
}
