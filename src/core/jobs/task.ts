// One job's turn at a tree. docs/architecture.md draws its phases, and a test compares the two.
import type { PrepareOptions } from "../../platform/schema/options.ts";
import type { Opening } from "../../platform/tree/opener.ts";
import { Refusal } from "../../platform/util/errors.ts";
import type { DesiredState } from "../prepare/desired.ts";
import type { Users } from "../prepare/mark-format.ts";
import type { Pods } from "../prepare/model.ts";
import type { Tree } from "../prepare/tree.ts";
import { hasStarted, type VolumePod } from "../records/record.ts";
import type { Job } from "./job.ts";

export type Phase =
  /** It does not have the turn. */
  | { is: "idle" }
  /** The root is being opened, read and locked. A skip ends here. */
  | { is: "planning" }
  | { is: "remounting" }
  /** The task's pods wait, unless they ran before. */
  | { is: "walking" }
  /** The task's pods run, and the walk leaves alone what these users do. */
  | { is: "sweeping"; users: Users };

export interface Task {
  readonly job: Job;
  readonly occasion: Pods["occasion"];
  readonly opening: Opening;
  readonly desired: DesiredState;
  readonly options: Pick<PrepareOptions, "bestEffort" | "project" | "ioPriority">;
  /** It queues behind another writer, where a plain request is refused. */
  readonly waits: boolean;
  /** The pods that it serves. The tree is reached through the mount of the first. */
  pods: VolumePod[];
  /** A pod with the same key may join. Absent where none may. */
  joinKey?: string;
  phase: Phase;
  /** As it was last opened. It is closed while the task is idle. */
  tree?: Tree;
}

export const isWalking = ({ phase }: Task): boolean => phase.is === "walking" || phase.is === "sweeping";

export const transitions: Record<Phase["is"], Phase["is"][]> = {
  idle: ["planning"],
  planning: ["remounting", "walking", "idle"],
  remounting: ["planning", "idle"],
  walking: ["sweeping", "idle"],
  sweeping: ["idle"],
};

function brokenBy({ phase, occasion, pods }: Task, next: Phase): string | undefined {
  if (!transitions[phase.is].includes(next.is)) return `a task cannot go from ${phase.is} to ${next.is}`;
  if (next.is === "remounting" && pods.some(hasStarted)) return "a running pod's mount is never replaced";
  if (next.is === "sweeping" && occasion === "request")
    return "a request is answered only when its walk has ended";
  return undefined;
}

/** A broken invariant ends the task as unprepared, so that kubelet tries again. The daemon goes on. */
export function assertTransition(task: Task, next: Phase): void {
  const invariant = brokenBy(task, next);
  if (!invariant) return;
  throw new Refusal("unavailable", `volready stopped this job because of a fault of its own: ${invariant}`, {
    remedy: "it is safe to try again, and please report this",
  });
}
