// One pod's use of one volume.

import type { Caller, JobRecord } from "../../platform/schema/jobs.ts";
import type { PrepareRequest } from "../../platform/schema/request.ts";
import type { JobState } from "../../platform/schema/results.ts";
import { escapeName } from "../../platform/util/escape.ts";
import { duration } from "../../platform/util/format.ts";
import type { Job, JobResult } from "../jobs/job.ts";
import type { DesiredState } from "../prepare/desired.ts";
import type { Users } from "../prepare/mark-format.ts";
import type { Pod, PodStart, View, ViewChange } from "../prepare/model.ts";

export interface PodSpec {
  /** Names this pod's use of the volume. For a CSI volume it is the target path. */
  id: string;
  /** With no group and no label, the pod only needs the volume's view. */
  request: PrepareRequest;
  caller: Caller;
  trustedPrefix?: string;
  /** The pod starts even if some of the work fails. */
  bestEffort: boolean;
  identity?: JobRecord["pod"];
  /** Those who may change the volume on the pod's behalf. Default: every user. */
  users?: Users;
  /** Set for a pod that runs already: since when, or 0 if that is not known. */
  runningSince?: number;
  start?: PodStart;
  /** The view that the mount at `request.path` has now. */
  view?: View;
  /** The group that this view shows at the root, if the view is the target's own. */
  ownView?: number;
  /** The changes of view that have failed at the stage. */
  failed?: ViewChange[];

  /** These three put a step on record. Each rejects if it cannot. */
  beforeRemount?(intended: View): Promise<void>;
  afterRemount?(view: View, hasChanged: boolean): Promise<void>;
  beforeEarlyStart?(since: number): Promise<void>;
  /** Called when the sweep behind the pod has ended. */
  onSwept?(result: JobResult): void;
}

export interface Ticket {
  /** Never rejects. The state is `running` if a sweep goes on, and `cancelled` if the pod must be asked for again. */
  readonly ready: Promise<JobResult>;
  /** When the pod was allowed to start, in milliseconds since 1970. */
  readonly since: number | undefined;
  /** Whether a sweep is still owed behind it. */
  readonly isAhead: boolean;
  /** Whether it was cancelled because the volume's view would deny the pod. */
  isViewInTheWay?: boolean;
  /** Why the pod is still waiting, as a clause. */
  describeProgress(): string;
  /** From now on, adding the pod again plans again. */
  forget(): void;
}

/** The result for a pod that no job has served. */
export function emptyResult(path: string, state: JobState, details: Partial<JobResult> = {}): JobResult {
  const counts = { scanned: 0, changed: 0, vanished: 0, failed: 0, seconds: 0 };
  const lists = { failures: [], warnings: [], mountsSkipped: [] };
  return { id: "", path: escapeName(path), state, ...counts, ...lists, ...details };
}

export class PodUse {
  /** What the planner knows of it. */
  readonly facts: Pod;
  /** Aborted when the pod is removed. */
  readonly leaving = new AbortController();
  view: View | undefined;
  failed: ViewChange[];
  /** Its request with all names looked up. */
  desired: DesiredState | undefined;
  ticket: Ticket | undefined;
  /** The job that it waits for, or else why it has none. */
  waitingFor: Job | string | undefined;

  /** `waitingSince` is by `Clock.elapsed`. */
  constructor(
    public spec: PodSpec,
    public waitingSince: number,
  ) {
    this.facts = { users: spec.users, kubeletNeverWalks: spec.caller.door === "nri" };
    this.failed = [];
    this.update(spec);
  }

  update(spec: PodSpec): void {
    const { identity, request, users, runningSince, ownView } = spec;
    this.spec = spec;
    this.view = spec.view;
    this.failed = [...(spec.failed ?? [])];
    this.facts.name = identity && `${escapeName(identity.namespace)}/${escapeName(identity.name)}`;
    this.facts.group = request.group === undefined ? undefined : Number(request.group);
    this.facts.users = users;
    this.facts.since = runningSince ?? this.facts.since;
    this.facts.ownView = ownView;
  }

  get asksNothing(): boolean {
    const { group, owner, label } = this.spec.request;
    return group === undefined && owner === undefined && label === undefined;
  }

  describeProgress(): string {
    const job = this.waitingFor;
    if (typeof job !== "object") return job ?? "its job is starting";
    if (job.step === "queued")
      return `job ${job.id} is waiting for its turn${job.waitingFor ? `: ${job.waitingFor}` : ""}`;
    const { scanned, changed, seconds, shareDone, secondsLeft } = job.progress();
    const share = shareDone === undefined ? "" : `, about ${Math.floor(shareDone * 100)}% done`;
    const left = secondsLeft === undefined ? "" : ` with ${duration(secondsLeft)} left`;
    return `${scanned} entries scanned and ${changed} changed in ${Math.round(seconds)} s${share}${left} (job ${job.id})`;
  }
}
