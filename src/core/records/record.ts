// All that the daemon knows of one volume. Its worker is the only writer; everyone else derives what they need.
import type { PodIdentity } from "../../platform/kubernetes/cluster.ts";
import type { PrepareRequest } from "../../platform/schema/request.ts";
import type { PrepareResult } from "../../platform/schema/results.ts";
import type { Serial } from "../../platform/util/async.ts";
import { escapeName } from "../../platform/util/escape.ts";
import type { DesiredState } from "../prepare/desired.ts";
import type { Observed, Pod, PodStart, View, ViewChange } from "../prepare/model.ts";

export interface VolumeRecord {
  /** The CSI proxy that serves it, or `nri`. */
  readonly source: string;
  /** Unique within its source: the volume's handle under CSI, and its directory under NRI. */
  readonly name: string;
  /** Present once volready has changed the stage's view. */
  stage?: Stage;
  readonly pods: Map<string, VolumePod>;
  /** Whatever mounts, unmounts or replaces the stage takes its turn here. */
  readonly stageTurns: Serial;
}

/** A mount whose view volready may change. */
export interface ViewedMount {
  view?: View;
  /** Set while the mount is being replaced, so that the next daemon knows if a crash has lost it. */
  isRemounting?: boolean;
}

export interface Stage extends ViewedMount {
  /** As kubelet names it. */
  path: string;
  /** Where the driver has put the mount: at `path`, or in a directory below it. */
  mountPoint: string;
}

/** `since` is when the pod was allowed to start, in milliseconds since 1970, or 0 if that is not known. */
export type PodState =
  /** It has asked for the volume and does not have it, so it is in nobody's way. */
  | { is: "waiting" }
  /** It has the volume, or is being given it, and may not start yet. */
  | { is: "held" }
  /** It may run, and a sweep is owed behind it. */
  | { is: "ahead"; since: number }
  | { is: "running"; since: number };

/** What a pod's settings ask of one volume. It is plain data, so that it can be stored. */
export interface PodPlan {
  /** With no group and no label, the pod needs only the volume's view. */
  request: PrepareRequest;
  pod?: PodIdentity;
  /** Those who may change the volume on the pod's behalf. Absent for every user. */
  users?: number[];
  access?: Pod["access"];
  start?: PodStart;
  /** What `limit: size` holds the volume to. */
  size?: { bytes?: number; persistentVolume?: string };
}

/** One pod's use of the volume. */
export interface VolumePod extends ViewedMount {
  /** Unique on the node. Under CSI it is the target path. */
  readonly id: string;
  readonly volume: VolumeRecord;
  state: PodState;
  plan: PodPlan;
  /** The target's view is not the one that it inherited from the stage. */
  hasOwnView?: boolean;
  /** The group that kubelet sent with the publish for which `plan` was made. */
  mountGroup?: string;
  /** Until kubelet has heard OK: the driver's last answer to NodeGetCapabilities, in base64. */
  capabilities?: string;
  /** What only this daemon's life needs, and so is not stored. */
  readonly live: {
    /** The key of the tree at the pod's path, once that has been opened. */
    root?: string;
    /** When the pod began to wait for the answer that it still lacks, by `systemClock.elapsed`. */
    askedAt?: number;
    /** How many of kubelet's calls for it are being served. */
    calls: number;
    /** The changes of view that were tried for this start and failed, each with its cause. */
    failedViews: Map<ViewChange, string>;
    /** Its request with all names looked up. Absent while no work may be done for the pod. */
    desired?: DesiredState;
    preparation?: Preparation;
  };
}

/** The work that a pod waits for. It outlives the call that began it, so that the next call finds it. */
export interface Preparation {
  /** By `systemClock.elapsed`. */
  readonly startedAt: number;
  readonly stopper: AbortController;
  /** Never rejects. */
  readonly ended: Promise<Outcome>;
  outcome?: Outcome;
  /** Says why the pod is still waiting, as a clause. */
  describeProgress(): string;
}

/** The work has gone as far as the pod must wait for, whether or not all of it succeeded. */
export interface Worked {
  is: "worked";
  result: PrepareResult;
  /** The tree before any change. */
  found: Observed;
  /** The pod ran before this work began. */
  wasRunning: boolean;
  tracking?: "done" | "failed";
}

export type Outcome =
  | Worked
  /** The pod's path does not exist. */
  | { is: "missing"; cause: string }
  /** Another try would end in the same way. */
  | { is: "failed"; cause: string }
  /** The volume's view would deny the pod, and other pods rely on that view. */
  | { is: "view-in-the-way"; cause: string }
  /** The pod must wait, as it would under kubelet. */
  | { is: "postponed"; cause: string }
  /** The pod must wait, for a reason of volready's own. */
  | { is: "hindered"; cause: string };

export const startOf = ({ state }: VolumePod): number | undefined =>
  "since" in state ? state.since : undefined;

export const hasStarted = (pod: VolumePod): boolean => startOf(pod) !== undefined;

/** Whether kubelet may still lack the OK for a mount that the pod has. */
export const isUnanswered = ({ state, capabilities }: VolumePod): boolean =>
  state.is === "held" || capabilities !== undefined;

export const asksNothing = ({ group, owner, label }: PrepareRequest): boolean =>
  group === undefined && owner === undefined && label === undefined;

/** A pod that is known only by its mount. It may be running, as any user and with any group. */
export const stranger: Pod = { group: "unknown", users: undefined, since: 0 };

/** What the planner is told of a pod. */
export function factsOf(pod: VolumePod): Pod {
  const { state, plan, view, hasOwnView, live } = pod;
  const isNri = pod.volume.source === "nri";
  const wasPlanned = isNri || pod.mountGroup !== undefined;
  if (!wasPlanned) return stranger;
  // kubelet may have started a pod that was held when volready went away, or has got its mount unseen.
  const isUnattended =
    state.is === "held" ? live.askedAt === undefined : state.is === "waiting" && live.calls === 0;
  if (isUnattended) return { ...stranger, users: plan.users };
  const group = plan.request.group === undefined ? undefined : Number(plan.request.group);
  return {
    name: plan.pod && `${escapeName(plan.pod.namespace)}/${escapeName(plan.pod.name)}`,
    group,
    users: plan.users,
    label:
      plan.start?.getsNewLevel && plan.users?.length !== 0
        ? "new"
        : (live.desired?.label ?? plan.request.label),
    access: plan.access,
    since: startOf(pod),
    isAhead: state.is === "ahead",
    ownView: view?.mapping?.group.shown ?? (hasOwnView ? group : undefined),
    kubeletNeverWalks: isNri,
  };
}
