// Words every event about a pod's volume, for CSI and NRI alike, and tells the log the same.
import { reasonWords } from "../../platform/schema/reasons.ts";
import type { PrepareResult } from "../../platform/schema/results.ts";
import { escapeName } from "../../platform/util/escape.ts";
import { counted, duration } from "../../platform/util/format.ts";
import type { PodPlan, VolumePod, Worked } from "../records/record.ts";
import type { WorkerContext } from "./context.ts";

type Audience = Pick<WorkerContext, "services" | "cluster">;
type Subject = { plan: PodPlan };

export const nameOf = ({ plan: { pod, request } }: Subject): string =>
  pod?.claim ? `volume of claim ${escapeName(pod.claim)}` : `volume at ${escapeName(request.path)}`;

/** `predicate` continues a sentence that begins with the volume's name. */
function post(
  { cluster }: Audience,
  subject: Subject,
  type: "Normal" | "Warning",
  reason: string,
  predicate: string,
): void {
  const { pod } = subject.plan;
  if (pod) cluster.podEvents.post(pod, type, reason, `The ${nameOf(subject)} ${predicate}.`);
}

export function warn(audience: Audience, subject: Subject, reason: string, predicate: string): void {
  audience.services.log.warn(
    { path: escapeName(subject.plan.request.path), reason },
    `the volume ${predicate}`,
  );
  post(audience, subject, "Warning", reason, predicate);
}

/** The context that volready has mounted the volume with. The record of a stage may be older than its mount. */
export const contextSetFor = ({ view, hasOwnView }: VolumePod, { found }: Worked): string | undefined =>
  found.mount.context || hasOwnView ? view?.context : undefined;

/** Says what was done to the volume, and why nothing faster applied. */
export function reportReady(
  audience: Audience,
  pod: VolumePod,
  outcome: Worked,
  waitedSeconds: number,
): void {
  const { state, strategy, whyNotFaster, mapping, changed, scanned } = outcome.result;
  const context = contextSetFor(pod, outcome);
  const swaps = (["group", "owner"] as const).flatMap((kind) => {
    const swap = mapping?.[kind];
    return swap ? `${kind} ${swap.onDisk} shows as ${swap.shown}` : [];
  });
  const sentences = [
    mapping && `Its mount was mapped, so that ${swaps.join(" and ")}`,
    context && `It is mounted with the SELinux context ${escapeName(context)}, so no file is relabelled`,
    strategy === "skipped" && "Its root was right, so nothing was walked",
    state === "done" && strategy && `${changed} of ${counted(scanned, "entry", "entries")} changed`,
    state === "running" && "A sweep goes on behind the pod",
    whyNotFaster &&
      `It was ${state === "running" ? "not skipped" : "walked"} because ${reasonWords[whyNotFaster]}`,
  ];
  const done = sentences.filter(Boolean).join(". ") || "It is tracked";
  post(audience, pod, "Normal", "VolumePrepared", `was ready after ${duration(waitedSeconds)}. ${done}`);
}

export function reportUnprepared(
  audience: Audience,
  subject: Subject,
  cause: string | undefined,
  next: "waits" | "starts anyway",
): void {
  const predicate = `was not fully prepared; the pod ${next}`;
  audience.services.log.error(
    { path: escapeName(subject.plan.request.path), cause },
    `the volume ${predicate}`,
  );
  post(audience, subject, "Warning", "VolumeNotPrepared", `${predicate}: ${cause}`);
}

export function reportUntracked(audience: Audience, subject: Subject, cause: string): void {
  if (subject.plan.size) warn(audience, subject, "VolumeNotLimited", `is not held to its size: ${cause}`);
  else warn(audience, subject, "VolumeNotTracked", `is not tracked: ${cause}`);
}

export function reportSweep(audience: Audience, subject: Subject, result: PrepareResult): void {
  const { state, cause, sweep: { mended = 0, leftAlone = 0 } = {}, scanned, seconds } = result;
  if (state === "failed")
    post(audience, subject, "Warning", "VolumeNotPrepared", `was swept, but not fully prepared: ${cause}`);
  if (state !== "done") return;
  const all = `was swept: ${counted(scanned, "entry", "entries")} in ${duration(seconds)}`;
  const spared = `${leftAlone} of them were left alone, since they are the pod's and are private or have changed`;
  post(audience, subject, "Normal", "VolumeSwept", `${all}. ${spared}`);
  if (mended === 0) return;
  const late = `had ${counted(mended, "entry", "entries")} with a wrong group, owner or label, which were mended after the pod had started`;
  post(audience, subject, "Warning", "PodStartedEarly", late);
}

/** `by` is the pod whose group the volume has just been given. */
export function reportLockout(audience: Audience, subject: Subject, by: Subject): void {
  const [{ group, path }, { group: newGroup, path: newPath }] = [subject.plan.request, by.plan.request];
  audience.services.log.warn(
    { path: escapeName(path), group, newGroup, by: escapeName(newPath) },
    "a pod that is still published is locked out: its volume was given to another group",
  );
  const lost = `was given to group ${newGroup} for another pod, so this pod's group ${group} has lost its access`;
  post(audience, subject, "Warning", "LockedOut", `${lost}. Give both one fsGroup, or turn on idmap`);
}
