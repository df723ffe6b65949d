// One pod's use of one volume: it is tracked, then prepared, and let go when the pod ends.
import type { JobResult } from "../../core/jobs/job.ts";
import type { Ticket } from "../../core/workers/pod.ts";
import type { Caller } from "../../platform/schema/jobs.ts";
import type { PrepareRequest } from "../../platform/schema/request.ts";
import { errnoOf, explanationOf, isRefusal } from "../../platform/util/errors.ts";
import { counted, duration } from "../../platform/util/format.ts";
import type { PluginContext } from "./context.ts";
import type { VolumePlan } from "./plan.ts";
import { subjectOf, warn } from "./report.ts";

const caller: Caller = { door: "nri" };

export class ServedVolume {
  /** `missing`: its directory does not exist yet. The runtime makes that of a hostPath just before the container. */
  state: "new" | "working" | "missing" | "ready" | "failed" = "new";
  readonly plan: VolumePlan;
  readonly #context: PluginContext;
  /** Names this use of the volume to its worker. */
  readonly #id: string;
  #work: Promise<void> = Promise.resolve();
  #progress = (): string => "";
  /** Present while the volume's worker has not answered. */
  #ticket?: Ticket;
  #isRunning = false;
  #hasEnded = false;

  constructor(context: PluginContext, plan: VolumePlan, sandboxId: string) {
    this.#id = `nri ${sandboxId} ${plan.name}`;
    this.#context = context;
    this.plan = plan;
  }

  /** Starts the work unless that was done, and resolves when containers may start. Never rejects. */
  serve({ mayBeMissing = false } = {}): Promise<void> {
    if (this.#hasEnded || (this.state !== "new" && this.state !== "missing")) return this.#work;
    this.state = "working";
    this.#work = this.#serve(mayBeMissing).then(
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

  /**
   * A container that mounts the volume has started. The runtime starts a held one if it loses the plugin, so a walk
   * that was planned for a waiting pod is stopped, and planned again to spare the pod's files.
   */
  noteRunning(): void {
    if (this.#isRunning) return;
    this.#isRunning = true;
    if (this.#ticket) void this.#context.services.workers.removePod(this.#id);
  }

  describeProgress(): string {
    return `${subjectOf(this.plan).replace("The", "the")}: ${this.#progress()}`;
  }

  /** Stops the pod's part in any walk. Resolves when nothing more will be put on record for the pod. */
  async end(): Promise<void> {
    const { path, isPodMount } = this.plan;
    const { services, volumes } = this.#context;
    this.#hasEnded = true;
    await Promise.all([services.workers.removePod(this.#id), isPodMount && volumes.detach(path)]);
    await this.#work;
    if (isPodMount) await volumes.detach(path);
  }

  async #serve(mayBeMissing: boolean): Promise<ServedVolume["state"]> {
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
      const requester = { caller, trustedPrefix, pod, size, isRunning: this.#isRunning };
      await volumes.track({ path }, requester).catch((error) => {
        state = "failed";
        const [reason, outcome] = size
          ? ["VolumeNotLimited", "held to its size"]
          : ["VolumeNotTracked", "tracked"];
        this.#warn(reason, `is not ${outcome}: ${explanationOf(error)}`);
      });
    }
    if (!request || this.#hasEnded) return state;

    const result = await this.#prepare(request);
    if (result.state === "failed" || result.state === "cancelled") {
      this.#warn("VolumeNotPrepared", `was not fully prepared; the pod starts anyway: ${result.cause}`);
      return "failed";
    }
    if (result.changed > 0 && !this.#isRunning) {
      const work = `${result.changed} of ${counted(result.scanned, "entry", "entries")} changed`;
      const message = `${subjectOf(this.plan)} was ready after ${waited()}: ${work}`;
      this.#context.cluster().podEvents.post(pod, "Normal", "VolumePrepared", message);
    }
    return state;
  }

  async #prepare(request: PrepareRequest): Promise<JobResult> {
    const { workers } = this.#context.services;
    const { trustedPrefix, pod: identity, users } = this.plan;
    const wasRunning = this.#isRunning;
    const ticket = workers.addPod({
      id: this.#id,
      request,
      caller,
      trustedPrefix,
      bestEffort: true,
      identity,
      users,
      runningSince: wasRunning ? 0 : undefined,
    });
    this.#ticket = ticket;
    this.#progress = () => ticket.describeProgress();
    const result = await ticket.ready;
    this.#ticket = undefined;
    if (this.#hasEnded) return result;
    if (this.#isRunning !== wasRunning) return this.#prepare(request);
    // The worker would go on counting the pod as waiting, but it starts all the same.
    if (result.state === "cancelled") void workers.removePod(this.#id);
    return result;
  }

  #warn(reason: string, message: string): void {
    if (!this.#hasEnded) warn(this.#context, this.plan.pod, reason, `${subjectOf(this.plan)} ${message}`);
  }
}
