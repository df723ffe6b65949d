// The work on one published target. It outlives the call that began it, so that kubelet's retry finds it.
import { setTimeout as sleep } from "node:timers/promises";
import type { Services } from "../daemon/services.ts";
import { messageOf, Refusal } from "../errors.ts";
import { escapeName } from "../escape.ts";
import type { Job, Submission } from "../jobs/types.ts";
import type { PrepareResult } from "../request/results.ts";
import type { PrepareRequest } from "../request/schema.ts";
import type { Asker, Volumes } from "../volumes/types.ts";

const retryMs = 250;

export type Outcome = { state: "done" | "skipped" } | { state: "failed" | "interrupted"; cause: string };

const cancelled: Outcome = { state: "interrupted", cause: "its job was cancelled" };

const isRefusal = (error: unknown, ...codes: Refusal["code"][]): boolean =>
  error instanceof Refusal && codes.includes(error.code);

const onlyTracks = ({ group, label }: PrepareRequest): boolean => group === undefined && label === undefined;

function outcomeOf({ state, cause, failed }: PrepareResult): Outcome {
  if (state === "done" || state === "skipped") return { state };
  if (state === "cancelled") return cancelled;
  return { state: "failed", cause: cause ?? `${failed} entries failed` };
}

export class Preparation {
  readonly startedAt: number = performance.now();
  /** Never rejects. */
  readonly outcome: Promise<Outcome>;
  #job: Job | undefined;
  #submitting: Promise<unknown> | undefined;
  /** Why the last submission was turned away. */
  #obstacle: string | undefined;
  #abandoned = false;

  constructor(
    private readonly services: Services,
    private readonly volumes: Volumes,
    request: PrepareRequest,
    private readonly bestEffort: boolean,
  ) {
    this.outcome = this.#runWhatCanBeDone(request);
  }

  describeProgress(): string {
    if (!this.#job) return this.#obstacle ?? "its job is starting";
    if (this.#job.snapshot().state === "queued") return `job ${this.#job.id} is waiting for its turn`;
    const { scanned, changed, seconds } = this.#job.progress();
    return `${scanned} entries scanned and ${changed} changed in ${Math.round(seconds)} s (job ${this.#job.id})`;
  }

  /** Once this resolves, no further job is submitted. Stopping the present one is the caller's part. */
  async abandon(): Promise<void> {
    this.#abandoned = true;
    await this.#submitting?.catch(() => {});
  }

  /** A wish that is refused must not cost the pod its group, so the rest is asked for again without it. */
  async #runWhatCanBeDone(request: PrepareRequest): Promise<Outcome> {
    try {
      return await this.#runInTurn(request);
    } catch (error) {
      const cause = error instanceof Refusal ? error.message : escapeName(messageOf(error));
      // The daemon is stopping, or the mount cannot even be opened.
      if (isRefusal(error, "unavailable") && !request.track) return { state: "interrupted", cause };
      const { path, group, label, track } = request;
      if (track) {
        this.services.log.warn({ path: escapeName(path), cause }, "the volume is not tracked");
        if (onlyTracks(request)) return { state: "skipped" };
        return this.#runWhatCanBeDone({ ...request, track: undefined });
      }
      if (this.bestEffort && group !== undefined && label !== undefined) {
        const rest = await this.#runWhatCanBeDone({ ...request, label: undefined });
        if (rest.state === "interrupted") return rest;
      }
      return { state: "failed", cause };
    }
  }

  /** The daemon queues behind its own jobs. A full queue, or a writer in another process, is waited for here. */
  async #runInTurn(request: PrepareRequest): Promise<Outcome> {
    while (!this.#abandoned) {
      try {
        return await this.#run(request);
      } catch (error) {
        if (!isRefusal(error, "busy", "conflict")) throw error;
        this.#job = undefined;
        this.#obstacle = messageOf(error);
        await sleep(retryMs, undefined, { ref: false });
      }
    }
    return cancelled;
  }

  async #run(request: PrepareRequest): Promise<Outcome> {
    const { trustedPrefix } = this.services.allowedPaths.admit(request.path);
    const asker: Asker = { caller: { door: "csi" }, trustedPrefix };
    if (onlyTracks(request)) {
      await this.volumes.track({ path: request.path }, asker);
      return { state: "done" };
    }
    const { bestEffort } = this;
    const submission: Submission = {
      kind: "prepare",
      request,
      ...asker,
      bestEffort,
      waitForRivals: true,
      patient: true,
    };
    const submitting = request.track
      ? this.volumes.prepareAndTrack(submission)
      : this.services.jobs.submit(submission);
    this.#submitting = submitting;
    this.#job = await submitting;
    return outcomeOf(await this.#job.finished);
  }
}
