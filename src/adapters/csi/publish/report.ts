// Tells the log, the metrics and the pod's events what became of each publish.
import { existsSync } from "node:fs";
import { dirname } from "node:path";
import { Counter, Histogram, type Registry } from "prom-client";
import type { JobResult } from "../../../core/jobs/job.ts";
import type { View } from "../../../core/prepare/model.ts";
import { proxyName } from "../../../platform/config/csi.ts";
import { reasonWords } from "../../../platform/schema/reasons.ts";
import { strategySchema } from "../../../platform/schema/results.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import { counted, duration } from "../../../platform/util/format.ts";
import type { ProxyContext } from "../context.ts";
import type { PublishPlan } from "../plan.ts";
import type { TargetRecord } from "./records.ts";
import type { Target } from "./target.ts";

const metricsByRegistry = new WeakMap<Registry, { waits: Histogram; lockouts: Counter }>();

function metricsOf(registry: Registry): { waits: Histogram; lockouts: Counter } {
  const metrics = metricsByRegistry.get(registry) ?? {
    waits: new Histogram({
      name: "volready_csi_pod_wait_seconds",
      help: "Time from a pod's first publish call for a volume to the answer that let it start, over all retries.",
      labelNames: ["proxy", "strategy"],
      buckets: [0.05, 0.25, 1, 2.5, 10, 30, 120, 600, 3600],
      registers: [registry],
    }),
    lockouts: new Counter({
      name: "volready_csi_lockouts_total",
      help: "Running pods whose volume was given to another group.",
      labelNames: ["proxy"],
      registers: [registry],
    }),
  };
  metricsByRegistry.set(registry, metrics);
  return metrics;
}

/** Whole sentences that say what was done to a volume, and why nothing faster applied. */
function describeStart(result: JobResult, view: View | undefined): string {
  const { state, strategy, whyNotFaster, mapping, changed, scanned } = result;
  const swaps = (["group", "owner"] as const).flatMap((kind) => {
    const swap = mapping?.[kind];
    return swap ? `${kind} ${swap.onDisk} shows as ${swap.shown}` : [];
  });
  const sentences = [
    mapping && `Its mount was mapped, so that ${swaps.join(" and ")}`,
    view?.context &&
      `It is mounted with the SELinux context ${escapeName(view.context)}, so no file is relabelled`,
    strategy === "skipped" && "Its root was right, so nothing was walked",
    state === "done" && strategy && `${changed} of ${counted(scanned, "entry", "entries")} changed`,
    state === "running" && "A sweep goes on behind the pod",
    whyNotFaster &&
      `It was ${state === "running" ? "not skipped" : "walked"} because ${reasonWords[whyNotFaster]}`,
  ];
  return sentences.filter(Boolean).join(". ") || "It is tracked";
}

const volumeOf = ({ pod, request }: PublishPlan): string =>
  pod?.claim ? `The volume of claim ${escapeName(pod.claim)}` : `The volume at ${escapeName(request.path)}`;

export class PublishReporter {
  readonly #context: ProxyContext;

  constructor(context: ProxyContext) {
    this.#context = context;
    // increase() misses the first event of a series that did not start at zero.
    const proxy = proxyName(context.config);
    const { waits, lockouts } = metricsOf(context.services.registry);
    lockouts.inc({ proxy }, 0);
    for (const strategy of strategySchema.options) waits.zero({ proxy, strategy });
  }

  /** `waitedSeconds` is absent for a pod that runs already. */
  podStarts(
    plan: PublishPlan,
    target: Target | undefined,
    result: JobResult,
    waitedSeconds: number | undefined,
    view: View | undefined,
  ): void {
    const { services, metrics } = this.#context;
    const path = escapeName(plan.request.path);
    // The record of a stage may be older than its mount.
    const ours =
      view?.context !== undefined && (target?.is !== "open" || target.context || plan.start.isOnlyTarget)
        ? view
        : undefined;
    if (target?.is === "symlink") {
      metrics.published("not-applicable");
      const problem = "is a symlink. As under kubelet, the link gets the group and nothing behind it does";
      services.log.warn({ path }, `the target ${problem}`);
      this.#post(plan, "Warning", "VolumeNotPrepared", problem);
    } else if (target?.is === "open" && target.readOnly && !result.mapping && !ours) {
      metrics.published("not-applicable");
      services.log.info({ path }, "the driver mounted the volume read-only, so there is nothing to do");
    } else if (result.state === "failed") {
      this.failed(plan, result, false);
    } else if (result.state === "skipped" && !result.ownership && !result.label && !result.mapping && !ours) {
      metrics.published(plan.request.group === undefined ? "not-applicable" : "skipped");
    } else {
      metrics.published(result.state === "skipped" && !result.mapping ? "skipped" : "prepared");
      if (waitedSeconds !== undefined)
        this.#post(
          plan,
          "Normal",
          "VolumePrepared",
          `was ready after ${duration(waitedSeconds)}. ${describeStart(result, ours)}`,
        );
    }
    const { strategy, whyNotFaster, mapping } = result;
    if (waitedSeconds === undefined || !strategy) return;
    metricsOf(services.registry).waits.observe(
      { proxy: proxyName(this.#context.config), strategy },
      waitedSeconds,
    );
    services.log.info({ path, strategy, whyNotFaster, mapping, waitedSeconds }, "the pod may start");
  }

  failed(plan: PublishPlan, { cause }: Pick<JobResult, "cause">, blocks: boolean): void {
    this.#context.metrics.published(blocks ? "failed-blocked" : "failed-continued");
    const outcome = `was not fully prepared; ${blocks ? "the pod waits" : "the pod starts anyway"}`;
    this.#context.services.log.error({ path: escapeName(plan.request.path), cause }, `the volume ${outcome}`);
    this.#post(plan, "Warning", "VolumeNotPrepared", `${outcome}: ${cause}`);
  }

  sweepEnded(plan: PublishPlan, { state, cause, sweep, scanned, seconds }: JobResult): void {
    const { mended = 0, leftAlone = 0 } = sweep ?? {};
    if (state === "failed") {
      this.#post(plan, "Warning", "VolumeNotPrepared", `was swept, but not fully prepared: ${cause}`);
    } else if (state === "done") {
      const all = `was swept: ${counted(scanned, "entry", "entries")} in ${duration(seconds)}`;
      const spared = `${leftAlone} of them were left alone, since they are the pod's and are private or have changed`;
      this.#post(plan, "Normal", "VolumeSwept", `${all}. ${spared}`);
    }
    if (state === "done" && mended > 0) {
      const entries = counted(mended, "entry", "entries");
      this.#post(
        plan,
        "Warning",
        "PodStartedEarly",
        `had ${entries} with a wrong group, owner or label, which were mended after the pod had started`,
      );
    }
  }

  /** `others` are all targets of a volume that has just been given to `plan`'s group. */
  regrouped({ request }: PublishPlan, others: TargetRecord[]): void {
    const { services } = this.#context;
    for (const { target, plan, hasOwnView, state } of others) {
      const { group } = plan.request;
      const losesAccess =
        target !== request.path && group !== undefined && (hasOwnView || group !== request.group);
      // An unpublish may have gone straight to the driver. kubelet then removed the directory above the target.
      if (!losesAccess || (state !== "published" && state !== "sweeping") || !existsSync(dirname(target)))
        continue;
      metricsOf(services.registry).lockouts.inc({ proxy: proxyName(this.#context.config) });
      services.log.warn(
        { path: escapeName(target), group, newGroup: request.group, by: escapeName(request.path) },
        "a pod that is still published is locked out: its volume was given to another group",
      );
      this.#post(
        plan,
        "Warning",
        "LockedOut",
        `was given to group ${request.group} for another pod, so this pod's group ${group} has lost its access. Give both one fsGroup, or turn on idmap`,
      );
    }
  }

  #post(plan: PublishPlan, type: "Normal" | "Warning", reason: string, predicate: string): void {
    if (plan.pod) this.#context.podEvents.post(plan.pod, type, reason, `${volumeOf(plan)} ${predicate}.`);
  }
}
