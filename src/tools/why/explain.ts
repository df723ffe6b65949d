// Explains each volume of a pod from the evidence. It says that something is unknown rather than guess.
import type { CoreV1Event, V1Pod } from "@kubernetes/client-node";
import type { EventFacts } from "../../platform/kubernetes/events.ts";
import { shellWord } from "../../platform/util/escape.ts";
import { roughly } from "../../platform/util/format.ts";
import type { Evidence, VolumeEvidence } from "./evidence.ts";

export interface VolumeExplanation {
  /** Its name in the pod. */
  name: string;
  claim?: string;
  preparedBy: "volready" | "kubelet" | "nobody" | "unknown";
  strategy?: string;
  waitedSeconds?: number;
  cause?: string;
  inTheWay?: string;
  next?: string;
  warnings: string[];
}

export interface PodExplanation {
  pod: { namespace?: string; name?: string; node?: string };
  state: "unscheduled" | "waiting" | "started";
  /** Whether the pod has an event from volready, or waits for it. */
  seenByVolready: boolean;
  summary: string;
  volumes: VolumeExplanation[];
  notes: string[];
}

type Account = Omit<VolumeExplanation, "name" | "claim" | "warnings">;

/** The API server's default `--event-ttl`. */
const eventLifeSeconds = 3600;
/** volready holds no pod for longer than this without saying so. */
const silenceSeconds = 30;
/** kubelet posts this once its own walk has taken 30 s. */
const kubeletWalks = "VolumePermissionChangeInProgress";
const ofMounting: unknown[] = ["FailedAttachVolume", "SuccessfulAttachVolume", "FailedMount", kubeletWalks];
/** kubelet and the runtime pass on the answer with which volready holds a pod. */
const heldByVolready = /\bvolready(:| is) .*/s;

const isOurs = (event: CoreV1Event): boolean => event.source?.component === "volready";
const factOf = ({ metadata }: CoreV1Event, key: keyof EventFacts) =>
  metadata.annotations?.[`volready/${key}`];
const statusesOf = ({ status }: V1Pod) => [
  ...(status?.initContainerStatuses ?? []),
  ...(status?.containerStatuses ?? []),
];
const conditionOf = ({ status }: V1Pod, name: string) =>
  status?.conditions?.find(({ type }) => type === name);
/** kubelet makes the sandbox only once every volume is mounted. */
const hasMounts = (pod: V1Pod): boolean => conditionOf(pod, "PodReadyToStartContainers")?.status === "True";
const ageOf = ({ status }: V1Pod): number =>
  (Date.now() - new Date(status?.startTime ?? Date.now()).getTime()) / 1000;

function stateOf(pod: V1Pod): PodExplanation["state"] {
  if (!pod.spec?.nodeName) return "unscheduled";
  const hasRun = statusesOf(pod).some(
    ({ state, lastState }) => state?.running ?? state?.terminated ?? lastState?.terminated,
  );
  return hasRun ? "started" : "waiting";
}

/** volready names the claim, and kubelet the PersistentVolume. Text that names neither may be about an only claim. */
function isAbout(volume: VolumeEvidence, { volumes }: Evidence, text = "", claimName?: string): boolean {
  if (claimName) return claimName === volume.claimName;
  const names = (each: VolumeEvidence): string[] =>
    each.claimName
      ? [`claim ${each.claimName}`, each.claim?.spec?.volumeName ?? []].flat()
      : ["volume", "csi", "empty-dir"].map((kind) => `${kind} ${each.entry.name}`);
  const words = ` ${text.replace(/[^\w.-]+|\.(?= |$)/g, " ")} `;
  const named = volumes.filter((each) => names(each).some((name) => words.includes(` ${name} `)));
  const candidates = volumes.filter((each) => each.claimName || each.entry.csi);
  return named.length > 0 ? named.includes(volume) : candidates.length === 1 && candidates[0] === volume;
}

/** A command of volready's on the pod's own node. */
function onNode({ pod, agents }: Evidence, command: string): string {
  const { namespace, name } = agents?.[0]?.metadata ?? {};
  if (!namespace || !name)
    return `have an administrator run \`volready ${command}\` on node ${pod.spec?.nodeName}`;
  return `run \`kubectl exec -n ${shellWord(namespace)} ${shellWord(name)} -- volready ${command}\``;
}

function unreportedAccount(evidence: Evidence): Account {
  const cause = "Nothing has been reported of it yet.";
  if (ageOf(evidence.pod) <= silenceSeconds)
    return { preparedBy: "unknown", cause, next: `Ask again in ${silenceSeconds} s.` };
  const guess = "It may still be attaching, or be walked by an older kubelet, which does not say so.";
  return { preparedBy: "unknown", cause: `${cause} ${guess}`, next: whyAbsent(evidence) };
}

/** For a volume of which no event tells. */
function presumedAccount({ entry, persistent, driver }: VolumeEvidence, evidence: Evidence): Account {
  const { pod } = evidence;
  const source = persistent?.spec ?? entry;
  const nobody = (cause: string, next?: string): Account => ({ preparedBy: "nobody", cause, next });
  if (pod.spec?.securityContext?.fsGroup === undefined)
    return nobody("The pod has no fsGroup, so no walk is needed.");
  if (entry.persistentVolumeClaim?.readOnly) return nobody("The pod mounts it read-only.");
  if (driver?.spec?.fsGroupPolicy === "None") return nobody("Its driver has fsGroupPolicy: None.");
  if (entry.hostPath || entry.nfs) return nobody("Only a claim of this kind can get the pod's fsGroup.");
  if (entry.emptyDir) return { preparedBy: "kubelet", cause: "It is an emptyDir, which starts empty." };
  const policy = "If that is slow, set fsGroupChangePolicy: OnRootMismatch in the pod.";
  if (persistent?.spec?.local)
    return { preparedBy: "kubelet", cause: "kubelet walks a local volume itself.", next: policy };
  if (stateOf(pod) !== "started" && !hasMounts(pod)) return unreportedAccount(evidence);
  if (ageOf(pod) > eventLifeSeconds) {
    const next = `Ask again within an hour of the pod's next start, or ${onNode(evidence, "jobs")}.`;
    return { preparedBy: "unknown", cause: "The events of its start may have expired.", next };
  }
  if (source.hostPath || source.nfs) {
    const next = "If the pod cannot write to it, list its storage class in the chart's nri.storageClasses.";
    return nobody("kubelet gives this kind of volume no fsGroup, and volready has reported no change.", next);
  }
  const cause = "volready has reported nothing, so any walk was kubelet's.";
  return { preparedBy: source.csi ? "kubelet" : "unknown", cause, next: whyAbsent(evidence) };
}

const whyAbsent = (evidence: Evidence): string =>
  evidence.agents?.length === 0
    ? "The chart runs no pod on this node. `volready survey --cluster` says whether it would help."
    : `Check that the chart's drivers name this claim's driver, and ${onNode(evidence, "doctor")}.`;

function accountOf(volume: VolumeEvidence, events: CoreV1Event[], evidence: Evidence): Account {
  const ours = events.filter(isOurs);
  const prepared = ours.findLast((event) => factOf(event, "strategy"));
  if (prepared) {
    const seconds = factOf(prepared, "waited-seconds");
    return {
      preparedBy: "volready",
      strategy: factOf(prepared, "strategy"),
      waitedSeconds: seconds === undefined ? undefined : Number(seconds),
      cause: factOf(prepared, "cause"),
      next: factOf(prepared, "advice"),
    };
  }
  const walk = events.findLast(({ reason }) => reason === kubeletWalks);
  const missed = ours.findLast(({ reason }) => reason === "StartedWithoutVolready");
  if (walk || missed) {
    const next = volume.persistent?.spec?.local
      ? presumedAccount(volume, evidence).next
      : whyAbsent(evidence);
    const cause = walk
      ? "kubelet walks it on one thread, and that has taken over 30 s."
      : "volready was away.";
    return { preparedBy: "kubelet", strategy: "walked", cause, next };
  }
  const told = ours.findLast(({ reason }) => reason === "VolumePrepared" || reason === "VolumeNotPrepared");
  return told ? { preparedBy: "volready", cause: told.message } : presumedAccount(volume, evidence);
}

/** What holds up a pod that has not started. `events` are the volume's own. */
function obstacleOf(volume: VolumeEvidence, events: CoreV1Event[], evidence: Evidence): Partial<Account> {
  const { claim, claimName } = volume;
  const { pod } = evidence;
  if (claim === null) return { inTheWay: "The claim does not exist.", next: "Create the claim." };
  if (claim && !claim.spec?.volumeName) {
    const where = `-n ${pod.metadata?.namespace} ${shellWord(claimName ?? "")}`;
    return { inTheWay: "The claim is not bound.", next: `Run \`kubectl describe pvc ${where}\`.` };
  }
  const ofContainer = statusesOf(pod)
    .map(({ state }) => state?.waiting?.message)
    .find((message) => message && heldByVolready.test(message) && isAbout(volume, evidence, message));
  const last = events.findLast(({ reason }) => ofMounting.includes(reason) || reason === "VolumePrepared");
  const message = ofContainer ?? (hasMounts(pod) || last?.type !== "Warning" ? undefined : last.message);
  if (!message) return {};
  const waitedSeconds = Math.round(ageOf(pod));
  if (last?.reason === kubeletWalks && !ofContainer) return { inTheWay: message, waitedSeconds };
  const held = heldByVolready.exec(message)?.[0];
  if (!held)
    return { inTheWay: message, waitedSeconds, next: "This is the driver's error, so look at its log." };
  const next = held.includes(" still ")
    ? `Wait: the work goes on, and kubelet asks again. To follow it, ${onNode(evidence, "jobs")}.`
    : `The pod starts by itself once that has ended. If it does not, ${onNode(evidence, "doctor")}.`;
  return { preparedBy: "volready", cause: undefined, inTheWay: held, waitedSeconds, next };
}

function summaryOf({ pod }: Evidence, state: PodExplanation["state"], seenByVolready: boolean): string {
  const subject = `Pod ${pod.metadata?.namespace}/${pod.metadata?.name}`;
  if (state === "unscheduled") {
    return `${subject} has no node yet, so volready never saw it. ${conditionOf(pod, "PodScheduled")?.message ?? ""}`.trim();
  }
  const reason = statusesOf(pod).find((status) => status.state?.waiting)?.state?.waiting?.reason;
  const waiting = `has waited ${roughly(ageOf(pod))}${reason ? ` (${reason})` : ""}`;
  const status = `${subject} ${state === "started" ? "has started" : waiting} on node ${pod.spec?.nodeName}.`;
  if (seenByVolready) return status;
  if (state === "waiting")
    return `${status} volready has not reported on it yet. If it holds a pod, it says so within ${silenceSeconds} s.`;
  return ageOf(pod) > eventLifeSeconds
    ? `${status} It has no event from volready, but events expire after an hour.`
    : `${status} volready never saw it, or had nothing to do for it.`;
}

export function explainPod(evidence: Evidence): PodExplanation {
  const { pod, events, agents } = evidence;
  const state = stateOf(pod);
  const eventsOf = (volume: VolumeEvidence): CoreV1Event[] =>
    events.filter((event) => isAbout(volume, evidence, event.message, factOf(event, "claim")));
  const volumes = evidence.volumes.map((volume): VolumeExplanation => {
    const own = eventsOf(volume);
    const account = accountOf(volume, own, evidence);
    const warnings = own.flatMap(
      (event) => (isOurs(event) && event.type === "Warning" && event.message) || [],
    );
    const next =
      warnings.length > 0
        ? `Mend what the warning names. For more, ${onNode(evidence, "jobs")}.`
        : account.next;
    // A later container may wait for its volume while an earlier one runs.
    const obstacle =
      pod.status?.phase === "Pending" || state !== "started" ? obstacleOf(volume, own, evidence) : {};
    return { name: volume.entry.name, claim: volume.claimName, ...account, next, ...obstacle, warnings };
  });

  const isShown = (event: CoreV1Event): boolean => isOurs(event) || ofMounting.includes(event.reason);
  const placed = new Set(evidence.volumes.flatMap(eventsOf).filter(isShown));
  const isNews = (event: CoreV1Event): boolean =>
    isOurs(event) || (state !== "started" && event.type === "Warning");
  const notes = events.flatMap((event) =>
    !placed.has(event) && isNews(event) ? `${event.reason}: ${event.message}` : [],
  );
  if (volumes.length === 0) notes.push("It has no volume that could be walked.");
  if (agents?.some((agent) => conditionOf(agent, "Ready")?.status !== "True")) {
    notes.push(`volready is not ready on this node. For the cause, ${onNode(evidence, "doctor")}.`);
  }
  const seenByVolready = events.some(isOurs) || volumes.some(({ preparedBy }) => preparedBy === "volready");
  return {
    pod: { namespace: pod.metadata?.namespace, name: pod.metadata?.name, node: pod.spec?.nodeName },
    state,
    seenByVolready,
    summary: summaryOf(evidence, state, seenByVolready),
    volumes,
    notes: [...new Set(notes)],
  };
}
