// All that volready reads from the API server, and writes to it.
import type { Logger } from "pino";
import { type CsiSettings, type FsGroupPolicy, kubernetesOf } from "../config/csi.ts";
import { createPodReader, noPodReader, type PodReader } from "./pods.ts";

export interface PodIdentity {
  namespace: string;
  name: string;
  uid: string;
  /** The claim by which the pod uses the volume, where that is known. */
  claim?: string;
}

export interface PodEvents {
  /** Never throws or waits. */
  post(pod: PodIdentity, type: "Normal" | "Warning", reason: string, message: string): void;
}

export interface Cluster {
  /** False without a `kubernetes` section: then every read fails, and events go nowhere. */
  readonly configured: boolean;
  readonly pods: PodReader;
  readonly podEvents: PodEvents;
  /** What kubelet assumes, also for a driver with no CSIDriver object. Throws `PodUnreadable`. */
  fsGroupPolicyOf(driver: string, signal: AbortSignal): Promise<FsGroupPolicy>;
  /** Whether this node's pods can be listed. Throws `PodUnreadable`. */
  probe(signal: AbortSignal): Promise<void>;
  close(): void;
}

/** Reads nothing yet: a node that has still to join has no credentials. */
export function connectCluster(config: CsiSettings & { kubeletDir?: string }, _log: Logger): Cluster {
  const kubernetes = kubernetesOf(config);
  const pods = kubernetes ? createPodReader(kubernetes) : noPodReader;
  return {
    configured: kubernetes !== undefined,
    pods,
    podEvents: { post() {} },
    fsGroupPolicyOf: (driver, signal) => pods.fsGroupPolicyOf(driver, signal),
    probe: (signal) => pods.probe(signal),
    close() {},
  };
}
