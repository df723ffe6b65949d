// Words every event about a pod's volume, for CSI and NRI alike, and tells the log the same.
import type { EventFacts } from "../../platform/kubernetes/events.ts";
import { causeOf, obstacleOf } from "../../platform/schema/reasons.ts";
import type { PrepareResult } from "../../platform/schema/results.ts";
import { escapeName } from "../../platform/util/escape.ts";
import { counted, duration, grouped } from "../../platform/util/format.ts";
import { addedModeBits } from "../prepare/desired.ts";
import type { PodPlan, VolumePod, Worked } from "../records/record.ts";
import type { WorkerContext } from "./context.ts";

type Audience = Pick<WorkerContext, "services">;
type Subject = { plan: PodPlan };

export const nameOf = ({ plan: { pod, request } }: Subject): string =>
  pod?.claim ? `volume of claim ${escapeName(pod.claim)}` : `volume at ${escapeName(request.path)}`;

/** `predicate` continues a sentence that begins with the volume's name. */
function post(
  { services }: Audience,
  subject: Subject,
  type: "Normal" | "Warning",
  reason: string,
  predicate: string,
  facts?: EventFacts,
): void {
  const { pod } = subject.plan;
  if (pod) services.cluster.podEvents.post(pod, type, reason, `The ${nameOf(subject)} ${predicate}.`, facts);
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

/** The head start that the chart's `fastStarts` gives. */
const usualHeadStartSeconds = 0.5;
/** A setting is worth a mention only if it would have saved more than this. */
const noticeableSeconds = 1;

/** As a clause. An event knows the pod and the root, so it can say more than a job. */
function causeFor({ plan: { request } }: Subject, { result, found }: Worked): string | undefined {
  const { strategy, whyNotSkipped, mapping } = result;
  const had = mapping?.group.onDisk ?? found.root.gid;
  const isNewGroup = request.group !== undefined && had !== Number(request.group);
  if (isNewGroup && (mapping || whyNotSkipped === "root-differs")) {
    return `it had group ${had}, and the pod's fsGroup is ${request.group}`;
  }
  if (mapping && !whyNotSkipped) return "an earlier pod left it so";
  if (whyNotSkipped === "policy-always") return "the pod's policy is Always";
  if (strategy !== "skipped") return causeOf(result);
  return result.ownership || result.label?.reason === "root-matches"
    ? "its root was right"
    : "no file needed a change";
}

/** A sentence that names the settings which would have shortened this wait. */
function adviceFor({ plan: { request, start } }: Subject, { result, found }: Worked): string | undefined {
  const { whyNotSkipped, whyNotFaster, state, seconds } = result;
  if (state !== "done" || seconds <= noticeableSeconds) return undefined;
  const { root, mount } = found;
  const { directoryBits } = addedModeBits.kubelet;
  const wasPrepared = root.gid !== 0 && (root.mode & directoryBits) === directoryBits;
  const mayMap =
    wasPrepared && Number(request.group) !== 0 && mount.storage === "block" && !start?.inUserNamespace;
  const maySweep = start !== undefined && seconds - usualHeadStartSeconds > noticeableSeconds;
  const cures = [
    whyNotSkipped === "policy-always" && "the policy OnRootMismatch",
    whyNotFaster === "no-head-start" && maySweep && "the chart's fastStarts (backgroundAfterSeconds)",
    whyNotFaster === "idmap-off" && mayMap && "the chart's fastStarts (idmap)",
  ].filter(Boolean);
  if (cures.length === 0) return undefined;
  return `To spare this wait, use ${cures.join(" or ")}, if \`volready survey\` finds that safe for this claim`;
}

/** Says what was done to the volume, in the word that its job has, and why. */
export function reportReady(
  audience: Audience,
  pod: VolumePod,
  outcome: Worked,
  waitedSeconds: number,
): void {
  const { result } = outcome;
  const { state, mapping, changed, scanned, strategy = mapping ? "mapped" : "skipped" } = result;
  const [cause, obstacle] = [
    causeFor(pod, { ...outcome, result: { ...result, strategy } }),
    obstacleOf(result),
  ];
  const [advice, context] = [adviceFor(pod, outcome), contextSetFor(pod, outcome)];
  const swaps = (["group", "owner"] as const).flatMap((kind) => {
    const swap = mapping?.[kind];
    return swap ? `${kind} ${swap.onDisk} shows as ${swap.shown}` : [];
  });
  const why = [
    cause ? `It was ${strategy} because ${cause}` : `It was ${strategy}`,
    obstacle && `It was ${obstacle}`,
  ];
  const sentences = [
    `was ready after ${duration(waitedSeconds)}`,
    ...why,
    mapping && `On its mount, ${swaps.join(" and ")}`,
    context && `It is mounted with the SELinux context ${escapeName(context)}, so no file is relabelled`,
    state === "done" && `${grouped(changed)} of ${counted(scanned, "entry", "entries")} changed`,
    state === "running" && "The sweep goes on behind the pod",
    outcome.tracking === "done" && "Its usage is tracked",
    outcome.result.note,
    advice,
  ];
  post(audience, pod, "Normal", "VolumePrepared", sentences.filter(Boolean).join(". "), {
    strategy,
    "waited-seconds": waitedSeconds.toFixed(3),
    cause: `${why.filter(Boolean).join(". ")}.`,
    advice: advice && `${advice}.`,
  });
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
  const spared = `${grouped(leftAlone)} of them were left alone, since they are the pod's and are private or have changed`;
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
  post(
    audience,
    subject,
    "Warning",
    "LockedOut",
    `${lost}. Give both one fsGroup, or use the chart's fastStarts (idmap)`,
  );
}
