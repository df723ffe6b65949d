// `prepare` and `check` as the API, the hook and the tagger ask for them: for a path, and for no pod.
import type { PrepareOptions } from "../../platform/schema/options.ts";
import type { Opening } from "../../platform/tree/opener.ts";
import { type DesiredState, resolveDesiredState } from "../prepare/desired.ts";
import type { Tree } from "../prepare/tree.ts";
import type { Job, JobResult, JobSpec } from "./job.ts";
import type { JobManager } from "./manager.ts";
import type { Task } from "./task.ts";
import type { Turns } from "./turns.ts";

export interface Submission
  extends Opening,
    Pick<JobSpec, "kind" | "request" | "caller" | "pod">,
    Pick<PrepareOptions, "bestEffort" | "project" | "ioPriority"> {
  /** Queue behind another writer of the same tree, where the default is a `conflict`. */
  waitForConflicts?: boolean;
}

export class Walks {
  readonly #jobs: JobManager;
  readonly #turns: Turns;

  constructor(jobs: JobManager, turns: Turns) {
    this.#jobs = jobs;
    this.#turns = turns;
  }

  /** Starts a job, or joins the one that wants the same for the same inode. Throws a `Refusal`. */
  async submit(submission: Submission): Promise<Job> {
    const { kind, request, caller, pod, bestEffort = false, project } = submission;
    const { desired, tree } = await this.#open(submission);
    const key = JSON.stringify([kind, tree.key, desired, bestEffort, project]);
    let isStarted = false;
    const run = (job: Job): Promise<JobResult> => {
      isStarted = true;
      return this.#run(job, submission, desired, tree);
    };
    let job: Job;
    try {
      job = this.#jobs.submit({ key, kind, request, caller, pod, run });
    } finally {
      if (!isStarted) await tree.close();
    }
    return job.accepted();
  }

  /** The same work, as a step of `job`. */
  async runIn(job: Job, submission: Submission): Promise<JobResult> {
    const { desired, tree } = await this.#open(submission);
    return this.#run(job, submission, desired, tree);
  }

  async #open(submission: Submission): Promise<{ desired: DesiredState; tree: Tree }> {
    const { request, project } = submission;
    const desired = await resolveDesiredState(request, { allowNone: project !== undefined });
    return { desired, tree: await this.#turns.open(request.path, submission) };
  }

  #run(job: Job, submission: Submission, desired: DesiredState, tree: Tree): Promise<JobResult> {
    const { trustedPrefix, patient, bestEffort, project, ioPriority, waitForConflicts = false } = submission;
    const task: Task = {
      job,
      occasion: "request",
      opening: { trustedPrefix, patient },
      desired,
      options: { bestEffort, project, ioPriority },
      waits: waitForConflicts,
      pods: [],
      phase: { is: "idle" },
    };
    return this.#turns.run(task, undefined, tree);
  }
}
