// Counts what became of each publish, and chooses the events that its pod gets.
import type { VolumePod, Worked } from "../../../core/records/record.ts";
import { hasStarted } from "../../../core/records/record.ts";
import { contextSetFor, reportLockout, reportReady, reportUnprepared } from "../../../core/workers/report.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import type { ProxyContext } from "../context.ts";

export function reportFailure(
  context: ProxyContext,
  pod: VolumePod,
  cause: string | undefined,
  blocks: boolean,
): void {
  context.metrics.published(blocks ? "failed-blocked" : "failed-continued");
  reportUnprepared(context, pod, cause, blocks ? "waits" : "starts anyway");
}

/** `waitedSeconds` is absent for a pod that runs already. */
export function reportStart(
  context: ProxyContext,
  pod: VolumePod,
  outcome: Worked,
  waitedSeconds: number | undefined,
): void {
  const { services, metrics } = context;
  const { result, found, tracking } = outcome;
  const { state, strategy, whyNotFaster, mapping } = result;
  const { group } = pod.plan.request;
  const path = escapeName(pod.plan.request.path);
  const hasView = mapping !== undefined || contextSetFor(pod, outcome) !== undefined;
  const askedNothing = state === "skipped" && !result.ownership && !result.label;
  if (found.mount.isReadOnly && !hasView) {
    metrics.published("not-applicable");
    services.log.info({ path }, "the driver mounted the volume read-only, so there is nothing to do");
  } else if (state === "failed") {
    reportFailure(context, pod, result.cause, false);
  } else if (askedNothing && !hasView && tracking !== "done") {
    metrics.published(group === undefined ? "not-applicable" : "skipped");
  } else {
    const isOnlyTracked = askedNothing && tracking === "done";
    metrics.published(state === "skipped" && !mapping && !isOnlyTracked ? "skipped" : "prepared");
    if (waitedSeconds !== undefined) reportReady(context, pod, outcome, waitedSeconds);
  }

  if (waitedSeconds !== undefined && strategy) {
    metrics.waited(strategy, waitedSeconds);
    services.log.info({ path, strategy, whyNotFaster, mapping, waitedSeconds }, "the pod may start");
  }
  const wasWalked = strategy === "walked" || strategy === "scanned";
  if (wasWalked && group !== undefined && found.root.gid !== group) reportLockouts(context, pod);
}

/** The volume has just been given to this pod's group. */
function reportLockouts(context: ProxyContext, pod: VolumePod): void {
  for (const other of pod.volume.pods.values()) {
    const { group } = other.plan.request;
    const losesAccess = group !== undefined && (other.hasOwnView || group !== pod.plan.request.group);
    if (other === pod || !hasStarted(other) || !losesAccess) continue;
    context.metrics.lockedOut();
    reportLockout(context, other, pod);
  }
}
