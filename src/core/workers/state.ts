// What a volume's worker is doing. docs/architecture.md draws these states, and a test compares the two.

import { Refusal } from "../../platform/util/errors.ts";
import type { Users } from "../prepare/mark-format.ts";
import type { View } from "../prepare/model.ts";
import type { Task } from "./task.ts";

export type VolumeState =
  | { is: "idle" }
  /** The root is being opened, read and locked. A skip ends here. */
  | { is: "planning"; task: Task }
  /** The mount is being replaced by one with this view. */
  | { is: "remounting"; task: Task; view: View }
  /** The task's pods wait, unless they ran before. */
  | { is: "walking"; task: Task }
  /** The task's pods run, and the walk leaves alone what these users do. */
  | { is: "sweeping"; task: Task; users: Users };

export const transitions: Record<VolumeState["is"], VolumeState["is"][]> = {
  idle: ["planning"],
  planning: ["remounting", "walking", "idle"],
  remounting: ["planning", "idle"],
  walking: ["sweeping", "idle"],
  sweeping: ["idle"],
};

/** Ends its task as unprepared, so that kubelet tries again. The daemon goes on. */
export class BrokenInvariant extends Refusal {
  constructor(invariant: string) {
    super("unavailable", `volready stopped this job because of a fault of its own: ${invariant}`, {
      remedy: "it is safe to try again, and please report this",
    });
  }
}

function brokenBy(from: VolumeState, to: VolumeState): string | undefined {
  if (!transitions[from.is].includes(to.is)) return `a volume cannot go from ${from.is} to ${to.is}`;
  if (to.is === "idle") return undefined;
  if (from.is !== "idle" && from.task !== to.task) return "a volume has one task at a time";
  const { occasion, pods } = to.task;
  if (to.is === "remounting" && pods.some(({ facts }) => facts.since !== undefined)) {
    return "a running pod's mount is never replaced";
  }
  if (to.is === "sweeping" && occasion === "request")
    return "a request is answered only when its walk has ended";
  return undefined;
}

/** Throws `BrokenInvariant` unless a volume may go from one state to the other. */
export function assertTransition(from: VolumeState, to: VolumeState): void {
  const invariant = brokenBy(from, to);
  if (invariant) throw new BrokenInvariant(invariant);
}
