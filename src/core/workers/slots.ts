// The walks of all volumes together, and their limits. The addon shares its threads among them, so a small volume
// is not held up by a large one.

import { Refusal } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import type { Job } from "../jobs/job.ts";
import type { Tree } from "../prepare/tree.ts";
import type { Host } from "./task.ts";

const atLimit = (problem: string, limit: string): Refusal =>
  new Refusal("busy", `${problem}, which is ${limit}`, { limit, remedy: "try again later" });

export const conflict = ({ spec: { request } }: Job, other: Job): Refusal =>
  new Refusal(
    "conflict",
    `${quote(request.path)} is taken: job ${other.id} is preparing ${quote(other.spec.request.path)}`,
    { path: request.path, job: other.id, remedy: "try again when it ends, or cancel it" },
  );

export class Slots {
  readonly #host: Pick<Host, "limits" | "reporter">;
  readonly #walking = new Map<Job, Tree>();
  readonly #queued = new Set<Job>();

  constructor(host: Pick<Host, "limits" | "reporter">) {
    this.#host = host;
  }

  /** Throws `busy`. Sweeps count only against other sweeps, so that they never keep a pod waiting. */
  admit(job: Job, tree: Tree, isSweep = false): void {
    const { walks } = this.#host.limits;
    // A cancelled walk may hang on a dead server for good, so it counts only against its own filesystem.
    const counted = [...this.#walking].filter(
      ([other, held]) =>
        (isSweep || other.step !== "sweeping") && (!other.signal.aborted || held.device === tree.device),
    );
    if (counted.length >= walks) throw atLimit(`${walks} walks are running`, "limits.walks");
    this.#queued.delete(job);
    this.#walking.set(job, tree);
    job.enter("walking");
    this.#host.reporter.started(job);
  }

  /** Throws `busy` if the queue is full. A pod has nowhere else to wait, so it does not count. */
  enqueue(job: Job, isForPod: boolean): void {
    const { queue } = this.#host.limits;
    if (!isForPod && !this.#queued.has(job)) {
      if (this.#queued.size >= queue) throw atLimit(`${queue} jobs wait for their trees`, "limits.queue");
      this.#queued.add(job);
    }
    if (job.step !== "queued") job.enter("queued");
  }

  release(job: Job): void {
    this.#walking.delete(job);
    this.#queued.delete(job);
  }

  /** The job that writes above or below `tree`. Their locks keep them apart, and this tells which job it is. */
  writerAround(tree: Tree): Job | undefined {
    for (const [job, held] of this.#walking) {
      if (job.spec.kind === "prepare" && tree.overlaps(held)) return job;
    }
    return undefined;
  }
}
