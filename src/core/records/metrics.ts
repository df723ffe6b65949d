import { Gauge, type Registry } from "prom-client";
import { systemClock } from "../../platform/util/clock.ts";
import { escapeName } from "../../platform/util/escape.ts";
import type { Records } from "./records.ts";

/** A series lasts only while its pod waits, so there are never more of them than a node has pods. */
export function watchWaitingPods(registry: Registry, records: Pick<Records, "pods">): void {
  new Gauge({
    name: "volready_pod_waiting_seconds",
    help: "How long a pod has been waiting for a volume, while it waits.",
    labelNames: ["namespace", "pod", "persistentvolumeclaim"],
    registers: [registry],
    collect() {
      this.reset();
      for (const { state, plan, live } of records.pods()) {
        const isWaiting = state.is === "held" || (state.is === "waiting" && plan.pod !== undefined);
        if (!isWaiting || live.askedAt === undefined) continue;
        const names = [plan.pod?.namespace, plan.pod?.name, plan.pod?.claim];
        const [namespace, pod, persistentvolumeclaim] = names.map((name = "") => escapeName(name));
        const seconds = Math.round(systemClock.elapsed() - live.askedAt) / 1000;
        this.set({ namespace, pod, persistentvolumeclaim }, seconds);
      }
    },
  });
}
