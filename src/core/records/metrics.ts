import type { MetricRegistry, Sample } from "../../platform/host/metrics.ts";
import { systemClock } from "../../platform/util/clock.ts";
import { escapeName } from "../../platform/util/escape.ts";
import type { Records } from "./records.ts";

/** A series lasts only while its pod waits, so there are never more of them than a node has pods. */
export function watchWaitingPods(registry: MetricRegistry, records: Pick<Records, "pods">): void {
  const help = "How long a pod has been waiting for a volume, while it waits.";
  registry.gauges("volready_pod_waiting_seconds", help, ["namespace", "pod", "persistentvolumeclaim"], () =>
    records.pods().flatMap(({ state, plan, live }): Sample[] => {
      const isWaiting = state.is === "held" || (state.is === "waiting" && plan.pod !== undefined);
      if (!isWaiting || live.askedAt === undefined) return [];
      const names = [plan.pod?.namespace, plan.pod?.name, plan.pod?.claim];
      const [namespace = "", pod = "", persistentvolumeclaim = ""] = names.map((name = "") =>
        escapeName(name),
      );
      const seconds = Math.round(systemClock.elapsed() - live.askedAt) / 1000;
      return [[{ namespace, pod, persistentvolumeclaim }, seconds]];
    }),
  );
}
