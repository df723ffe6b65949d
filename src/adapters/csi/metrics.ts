import type { MetricRegistry } from "../../platform/host/metrics.ts";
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

// Callers choose the method's name, and a label must be bounded.
const knownMethod =
  /^\/csi\.v1\.(?:Node|Identity)\/(Node(?:(?:Stage|Unstage|Publish|Unpublish|Expand)Volume|Get(?:VolumeStats|Capabilities|Info))|GetPlugin(?:Info|Capabilities)|Probe)$/;

export const methodName = (path: string): string => knownMethod.exec(path)?.[1] ?? "other";

export type ProxyMetrics = ReturnType<ReturnType<typeof registerCsiMetrics>>;

/** Registers the metrics once. The function that it returns gives each proxy its share. */
export function registerCsiMetrics(registry: MetricRegistry) {
  const calls = registry.counter("volready_csi_calls_total", "Calls through a CSI proxy, by gRPC status.", {
    proxy: [],
    method: [],
    code: [],
  });
  const durations = registry.histogram(
    "volready_csi_call_duration_seconds",
    "Time to answer a call through a CSI proxy, the driver's share included.",
    { proxy: [], method: [] },
    [0.005, 0.025, 0.1, 0.5, 2.5, 10, 30, 120],
  );
  const publishes = registry.counter(
    "volready_csi_publishes_total",
    "Publish calls, by what became of the volume's preparation.",
    { proxy: [], outcome: [] },
  );
  const warnings = registry.counter(
    "volready_csi_warnings_total",
    "Publishes that went on without something that was asked for.",
    { proxy: [], reason: [] },
  );
  const cuts = registry.counter(
    "volready_csi_connections_cut_total",
    "Connections to a CSI proxy that were closed without an answer.",
    { proxy: [], reason: [] },
  );
  const waits = registry.histogram(
    "volready_csi_pod_wait_seconds",
    "Time from a pod's first publish call for a volume to the answer that let it start, over all retries.",
    { proxy: [], strategy: [] },
    [0.05, 0.25, 1, 2.5, 10, 30, 120, 600, 3600],
  );
  const lockouts = registry.counter(
    "volready_csi_lockouts_total",
    "Running pods whose volume was given to another group.",
    { proxy: [] },
  );
  const missedMounts = registry.counter(
    "volready_csi_missed_mounts_total",
    "Volumes that kubelet mounted for a pod while volready was away.",
    { driver: [] },
  );
  return (proxy: string) => {
    // increase() misses the first event of a series that did not start at zero.
    for (const outcome of publishOutcomes) publishes.inc({ proxy, outcome }, 0);
    for (const reason of planWarnings) warnings.inc({ proxy, reason }, 0);
    for (const reason of cutReasons) cuts.inc({ proxy, reason }, 0);
    for (const strategy of strategySchema.options) waits.zero({ proxy, strategy });
    lockouts.inc({ proxy }, 0);
    missedMounts.inc({ driver: proxy }, 0);
    return {
      missedMount: () => missedMounts.inc({ driver: proxy }),
      waited: (strategy: string, seconds: number) => waits.observe({ proxy, strategy }, seconds),
      lockedOut: () => lockouts.inc({ proxy }),
      cut: (reason: CutReason) => cuts.inc({ proxy, reason }),
      warned: (reason: PlanWarning) => warnings.inc({ proxy, reason }),
      called(path: string, code: status, seconds: number) {
        const method = methodName(path);
        calls.inc({ proxy, method, code: status[code] ?? "UNKNOWN" });
        durations.observe({ proxy, method }, seconds);
      },
      published: (outcome: PublishOutcome) => publishes.inc({ proxy, outcome }),
    };
  };
}
