// One turn at a volume, and what a worker needs from the daemon to take it.

import type { PrepareOptions } from "../../platform/schema/options.ts";
import type { Pacing, PrepareRequest } from "../../platform/schema/request.ts";
import type { Opening } from "../../platform/tree/opener.ts";
import type { Clock } from "../../platform/util/clock.ts";
import { Refusal } from "../../platform/util/errors.ts";
import type { Job } from "../jobs/job.ts";
import type { JobManager } from "../jobs/manager.ts";
import type { JobReporter } from "../jobs/reporter.ts";
import type { DesiredState } from "../prepare/desired.ts";
import type { Pods } from "../prepare/model.ts";
import type { Tree } from "../prepare/tree.ts";
import type { PodUse } from "./pod.ts";

export interface Task {
  job: Job;
  occasion: Pods["occasion"];
  path: string;
  opening: Opening;
  desired: DesiredState;
  options: Pick<PrepareOptions, "bestEffort" | "project" | "ioPriority">;
  /** The pods that it serves. The tree is reached through the mount of the first. */
  pods: PodUse[];
  /** A pod with the same key may join. Absent where none may. */
  joinKey?: string;
  /** It queues behind another writer, where a plain request is refused. */
  waits: boolean;
}

/** All that workers use of the world. The simulation gives them its own. */
export interface Host {
  clock: Clock;
  jobs: Pick<JobManager, "submit" | "join">;
  reporter: Pick<JobReporter, "started" | "progressed">;
  limits: { walks: number; queue: number };
  pacing: Pacing;
  open(path: string, opening: Opening): Promise<Tree>;
  /** Looks up the names in a request. */
  resolve(request: PrepareRequest, options: { allowNone: boolean }): Promise<DesiredState>;
}

/** Why a sweep was stopped. Nobody waits for a sweep, and what it still owes is in the mark. */
export class GaveWay extends Refusal {
  constructor(readonly to?: Job) {
    super(
      "conflict",
      to ? `the sweep gave way to job ${to.id}` : "the sweep begins again, since another pod has started",
    );
  }
}

/** Whether a job was stopped only because it was in the way, or because the mount that it used is going. */
export const wasDisplaced = ({ signal: { reason } }: Job): boolean =>
  reason instanceof GaveWay || (reason instanceof Refusal && reason.fields.path !== undefined);
