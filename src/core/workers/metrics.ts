import { Gauge, type Registry } from "prom-client";
import { escapeName } from "../../platform/util/escape.ts";
import type { Workers } from "./workers.ts";

/** A series lasts only while its pod waits, so there are never more of them than a node has pods. */
export function watchWaitingPods(registry: Registry, workers: Pick<Workers, "waitingPods">): void {
  new Gauge({
    name: "volready_pod_waiting_seconds",
    help: "How long a pod has been waiting for a volume, while it waits.",
    labelNames: ["namespace", "pod", "persistentvolumeclaim"],
    registers: [registry],
    collect() {
      this.reset();
      for (const { identity, seconds } of workers.waitingPods()) {
        const [namespace, pod, persistentvolumeclaim] = [
          identity?.namespace,
          identity?.name,
          identity?.claim,
        ].map((name = "") => escapeName(name));
        this.set({ namespace, pod, persistentvolumeclaim }, seconds);
      }
    },
  });
}
