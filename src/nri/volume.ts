// One pod's use of one volume: it is tracked, then prepared, and let go when the pod ends.
import type { JobResult } from "../jobs/job.ts";
import type { Caller } from "../schema/jobs.ts";
import type { PrepareRequest } from "../schema/request.ts";
import { errnoOf, explanationOf, isRefusal } from "../util/errors.ts";
import { counted, duration } from "../util/format.ts";
import type { PluginContext } from "./context.ts";
import type { VolumePlan } from "./plan.ts";
import { subjectOf, warn } from "./report.ts";

const caller: Caller = { door: "nri" };

export class ServedVolume {
  /** `missing`: its directory does not exist yet. The runtime makes that of a hostPath just before the container. */
  state: "new" | "working" | "missing" | "ready" | "failed" = "new";
  readonly plan: VolumePlan;
  readonly #context: PluginContext;
  #work: Promise<void> = Promise.resolve();
  #progress = (): string => "";
  #leave?: () => Promise<void>;
  #hasEnded = false;

  constructor(context: PluginContext, plan: VolumePlan) {
    this.#context = context;
    this.plan = plan;
  }

  /** Starts the work unless that was done, and resolves when containers may start. Never rejects. */
  serve(when: { isRunning: boolean; mayBeMissing: boolean }): Promise<void> {
    if (this.#hasEnded || (this.state !== "new" && this.state !== "missing")) return this.#work;
    this.state = "working";
    this.#work = this.#serve(when).then(
      (state) => {
        this.state = state;
      },
      (error) => {
        this.state = "failed";
        this.#warn("VolumeNotPrepared", `was not prepared; the pod starts anyway: ${explanationOf(error)}`);
      },
    );
    return this.#work;
  }

  describeProgress(): string {
    return `${subjectOf(this.plan).replace("The", "the")}: ${this.#progress()}`;
  }

  /** Stops the pod's part in any walk. Resolves when nothing more will be put on record for the pod. */
  async end(): Promise<void> {
    const { path, isPodMount } = this.plan;
    const { volumes } = this.#context;
    this.#hasEnded = true;
    await Promise.all([this.#leave?.(), isPodMount && volumes.detach(path)]);
    await this.#work;
    if (isPodMount) await volumes.detach(path);
  }

  async #serve({
    isRunning,
    mayBeMissing,
  }: Parameters<ServedVolume["serve"]>[0]): Promise<ServedVolume["state"]> {
    const { services, volumes } = this.#context;
    const { path, trustedPrefix, pod, track, size, request } = this.plan;
    const startedAt = performance.now();
    const waited = (): string => duration((performance.now() - startedAt) / 1000);
    this.#progress = () => `it has been opening for ${waited()}`;
    const unopened = await services.opener.inspect(path, { trustedPrefix, detached: true }).then(
      () => undefined,
      (error: unknown) => error,
    );
    if (mayBeMissing && errnoOf(unopened) === "ENOENT") return "missing";
    // The mount hangs. Without volready the container would start, and so it does with it.
    if (isRefusal(unopened, "busy")) throw unopened;

    let state: ServedVolume["state"] = "ready";
    if (track && !this.#hasEnded) {
      this.#progress = () => `its files have been getting a project ID for ${waited()}`;
      await volumes.track({ path }, { caller, trustedPrefix, pod, size, isRunning }).catch((error) => {
        state = "failed";
        const [reason, outcome] = size
          ? ["VolumeNotLimited", "held to its size"]
          : ["VolumeNotTracked", "tracked"];
        this.#warn(reason, `is not ${outcome}: ${explanationOf(error)}`);
      });
    }
    if (!request || this.#hasEnded) return state;

    const result = await this.#prepare(request, isRunning);
    if (result.state === "failed" || result.state === "cancelled") {
      this.#warn("VolumeNotPrepared", `was not fully prepared; the pod starts anyway: ${result.cause}`);
      return "failed";
    }
    if (result.changed > 0 && !isRunning) {
      const work = `${result.changed} of ${counted(result.scanned, "entry", "entries")} changed`;
      const message = `${subjectOf(this.plan)} was ready after ${waited()}: ${work}`;
      this.#context.cluster().podEvents.post(pod, "Normal", "VolumePrepared", message);
    }
    return state;
  }

  async #prepare(request: PrepareRequest, isRunning: boolean): Promise<JobResult> {
    const { trustedPrefix, pod } = this.plan;
    if (isRunning) return { state: "skipped", changed: 0 } as JobResult;
    const job = await this.#context.services.walks.submit({
      kind: "prepare",
      request,
      caller,
      pod,
      trustedPrefix,
      bestEffort: true,
      waitForConflicts: true,
    });
    this.#progress = () => `${job.progress().scanned} entries scanned`;
    this.#leave = () => this.#context.services.jobs.releasePath(request.path);
    return job.finished;
  }

  #warn(reason: string, message: string): void {
    if (!this.#hasEnded) warn(this.#context, this.plan.pod, reason, `${subjectOf(this.plan)} ${message}`);
  }
}
