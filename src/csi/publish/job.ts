// The work for one published target, as a job. It outlives the call that began it, so that kubelet's retry finds it.
import { setTimeout as sleep } from "node:timers/promises";
import type { Job, JobResult, JobSpec } from "../../jobs/job.ts";
import type { Submission } from "../../jobs/walks.ts";
import type { Caller } from "../../schema/jobs.ts";
import type { PrepareRequest } from "../../schema/request.ts";
import type { Services } from "../../services/services.ts";
import { explanationOf, isRefusal } from "../../util/errors.ts";
import { escapeName } from "../../util/escape.ts";
import type { Volumes } from "../../volumes/types.ts";

const retryMs = 250;
const caller: Caller = { door: "csi" };

export const publishKey = (target: string): string => `publish ${target}`;

const onlyTracks = ({ group, label }: PrepareRequest): boolean => group === undefined && label === undefined;

export class PublishJob implements JobSpec {
  readonly key: string;
  readonly kind = "prepare";
  readonly caller: Caller = caller;
  readonly unlisted = true;
  /** It may end between two retries, and under the policy `always` a new one would never fit into a call either. */
  readonly keep = true;
  readonly #services: Pick<Services, "log" | "walks" | "allowedPaths">;
  readonly #volumes: Pick<Volumes, "track" | "prepareAndTrack">;
  readonly #bestEffort: boolean;

  constructor(
    services: Pick<Services, "log" | "walks" | "allowedPaths">,
    volumes: Pick<Volumes, "track" | "prepareAndTrack">,
    readonly request: PrepareRequest,
    bestEffort: boolean,
  ) {
    this.key = publishKey(request.path);
    this.#services = services;
    this.#volumes = volumes;
    this.#bestEffort = bestEffort;
  }

  /** Never rejects. A part that is refused must not cost the pod its group, so the rest is asked for again. */
  async run(job: Job, request: PrepareRequest = this.request): Promise<JobResult> {
    try {
      return await this.#runInTurn(job, request);
    } catch (error) {
      const cause = explanationOf(error);
      const { path, group, label, track } = request;
      // The daemon is stopping, or the mount cannot even be opened.
      if (isRefusal(error, "unavailable") && !track) return { ...job.partialResult("cancelled"), cause };
      if (track) {
        this.#services.log.warn({ path: escapeName(path), cause }, "the volume is not tracked");
        return onlyTracks(request)
          ? job.partialResult("skipped")
          : this.run(job, { ...request, track: undefined });
      }
      if (this.#bestEffort && group !== undefined && label !== undefined) {
        const rest = await this.run(job, { ...request, label: undefined });
        if (rest.state === "cancelled") return rest;
      }
      return { ...job.partialResult("failed"), cause };
    }
  }

  /** The daemon queues behind its own jobs. A full queue, or a writer in another process, is waited for here. */
  async #runInTurn(job: Job, request: PrepareRequest): Promise<JobResult> {
    while (!job.signal.aborted) {
      try {
        return await this.#attempt(job, request);
      } catch (error) {
        if (!isRefusal(error, "busy", "conflict")) throw error;
        job.waitingFor = error.message;
        await sleep(retryMs, undefined, { ref: false });
      }
    }
    return job.partialResult("cancelled");
  }

  async #attempt(job: Job, request: PrepareRequest): Promise<JobResult> {
    const { trustedPrefix } = this.#services.allowedPaths.admit(request.path);
    if (onlyTracks(request)) {
      await this.#volumes.track({ path: request.path }, { caller, trustedPrefix });
      return job.partialResult("done");
    }
    const submission: Submission = {
      kind: "prepare",
      request,
      caller,
      trustedPrefix,
      bestEffort: this.#bestEffort,
      waitForConflicts: true,
      patient: true,
    };
    return job.follow(
      await (request.track
        ? this.#volumes.prepareAndTrack(submission)
        : this.#services.walks.submit(submission)),
    );
  }
}

export function describeProgress({ following, waitingFor }: Job): string {
  if (!following) return waitingFor ?? "its job is starting";
  if (following.step === "queued") return `job ${following.id} is waiting for its turn`;
  const { scanned, changed, seconds } = following.progress();
  return `${scanned} entries scanned and ${changed} changed in ${Math.round(seconds)} s (job ${following.id})`;
}
