import { Counter, Histogram, type Registry } from "prom-client";
import { strategySchema } from "../../platform/schema/results.ts";
import { status } from "./grpc.ts";
import type { CutReason } from "./server.ts";

const publishOutcomes = [
  "prepared",
  "skipped",
  "not-applicable",
  "in-progress",
  "failed-continued",
  "failed-blocked",
  "pod-unreadable",
] as const;
type PublishOutcome = (typeof publishOutcomes)[number];

/** Also the reasons of the events on the pod. */
const planWarnings = ["IgnoredSetting", "OwnerUnclear", "VolumeUnreadable", "ClaimUnreadable"] as const;
export type PlanWarning = (typeof planWarnings)[number];

const cutReasons: CutReason[] = ["too-many-connections", "handed-back"];

export interface ProxyMetrics {
  warned(reason: PlanWarning): void;
  called(method: string, code: status, seconds: number): void;
  published(outcome: PublishOutcome): void;
  cut(reason: CutReason): void;
  waited(strategy: string, seconds: number): void;
  lockedOut(): void;
  missedMount(): void;
}

// Callers choose the method's name, and a label must be bounded.
const knownMethod =
  /^\/csi\.v1\.(?:Node|Identity)\/(Node(?:(?:Stage|Unstage|Publish|Unpublish|Expand)Volume|Get(?:VolumeStats|Capabilities|Info))|GetPlugin(?:Info|Capabilities)|Probe)$/;

export const methodName = (path: string): string => knownMethod.exec(path)?.[1] ?? "other";

/** Registers the metrics once. The function that it returns gives each proxy its share. */
export function registerCsiMetrics(registry: Registry): (proxy: string) => ProxyMetrics {
  const calls = new Counter({
    name: "volready_csi_calls_total",
    help: "Calls through a CSI proxy, by gRPC status.",
    labelNames: ["proxy", "method", "code"],
    registers: [registry],
  });
  const durations = new Histogram({
    name: "volready_csi_call_duration_seconds",
    help: "Time to answer a call through a CSI proxy, the driver's share included.",
    labelNames: ["proxy", "method"],
    buckets: [0.005, 0.025, 0.1, 0.5, 2.5, 10, 30, 120],
    registers: [registry],
  });
  const publishes = new Counter({
    name: "volready_csi_publishes_total",
    help: "Publish calls, by what became of the volume's preparation.",
    labelNames: ["proxy", "outcome"],
    registers: [registry],
  });
  const warnings = new Counter({
    name: "volready_csi_warnings_total",
    help: "Publishes that went on without something that was asked for.",
    labelNames: ["proxy", "reason"],
    registers: [registry],
  });
  const cuts = new Counter({
    name: "volready_csi_connections_cut_total",
    help: "Connections to a CSI proxy that were closed without an answer.",
    labelNames: ["proxy", "reason"],
    registers: [registry],
  });
  const waits = new Histogram({
    name: "volready_csi_pod_wait_seconds",
    help: "Time from a pod's first publish call for a volume to the answer that let it start, over all retries.",
    labelNames: ["proxy", "strategy"],
    buckets: [0.05, 0.25, 1, 2.5, 10, 30, 120, 600, 3600],
    registers: [registry],
  });
  const lockouts = new Counter({
    name: "volready_csi_lockouts_total",
    help: "Running pods whose volume was given to another group.",
    labelNames: ["proxy"],
    registers: [registry],
  });
  const missedMounts = new Counter({
    name: "volready_csi_missed_mounts_total",
    help: "Volumes that kubelet mounted for a pod while volready was away.",
    labelNames: ["driver"],
    registers: [registry],
  });
  return (proxy) => {
    // increase() misses the first event of a series that did not start at zero.
    for (const outcome of publishOutcomes) publishes.inc({ proxy, outcome }, 0);
    for (const reason of planWarnings) warnings.inc({ proxy, reason }, 0);
    for (const reason of cutReasons) cuts.inc({ proxy, reason }, 0);
    for (const strategy of strategySchema.options) waits.zero({ proxy, strategy });
    lockouts.inc({ proxy }, 0);
    missedMounts.inc({ driver: proxy }, 0);
    return {
      missedMount: () => missedMounts.inc({ driver: proxy }),
      waited: (strategy, seconds) => waits.observe({ proxy, strategy }, seconds),
      lockedOut: () => lockouts.inc({ proxy }),
      cut: (reason) => cuts.inc({ proxy, reason }),
      warned: (reason) => warnings.inc({ proxy, reason }),
      called(path, code, seconds) {
        const method = methodName(path);
        calls.inc({ proxy, method, code: status[code] ?? "UNKNOWN" });
        durations.observe({ proxy, method }, seconds);
      },
      published: (outcome) => publishes.inc({ proxy, outcome }),
    };
  };
}
