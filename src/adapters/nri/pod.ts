// One pod, from its sandbox's start to its stop: its volumes are looked up once, and each is served once.

import type { VolumePod } from "../../core/records/record.ts";
import { nameOf } from "../../core/workers/report.ts";
import { waitAtMost } from "../../platform/util/async.ts";
import { messageOf } from "../../platform/util/errors.ts";
import type { PluginContext } from "./context.ts";
import type { Container, Sandbox } from "./messages.ts";
import { mayMount, mayUseServedVolume, planPod, podPlanOf, type VolumePlan } from "./plan.ts";
import { warn } from "./report.ts";
import { end, enrol, hasFailed, noteRunning, serve } from "./volume.ts";

/** Less than kubelet's pause between two tries, so that a silent API server holds a container at most once. */
const lookUpMs = 10_000;
/** While the API server is silent no container is held for it, and none delays the runtime by more than this. */
const waitWhileSilentMs = 100;

export const outcomes = ["not-served", "ready", "held", "failed"] as const;
export type Verdict =
  { outcome: Exclude<(typeof outcomes)[number], "held"> } | { outcome: "held"; reason: string };

/** What all pods know of the API server. */
export interface ApiHealth {
  /** The latest look-up got no answer in time. */
  isSilent: boolean;
}

/** Any other pod is on a volume's record only so that walks for other pods keep its access. */
const needsWork = ({ plan: { request } }: VolumePod): boolean =>
  request.group !== undefined || request.track === true;

export class ServedPod {
  readonly sandbox: Sandbox;
  readonly #context: PluginContext;
  readonly #api: ApiHealth;
  readonly #after: Promise<void> | undefined;
  readonly #meetRunningPods: (plan: VolumePlan) => Promise<void>;
  /** By name, as the runtime last described them. */
  readonly #containers = new Map<string, Container>();
  /** The containers that have been let through, or were found running. */
  readonly #started = new Set<string>();
  #volumes?: VolumePlan[];
  /** The pod as each volume's record has it. */
  readonly #enrolled = new Map<VolumePlan, VolumePod>();
  #lookUp?: Promise<void>;
  #lookUpProblem = "the API server does not answer";
  /** A container that may have needed us has started before its volumes were known. */
  #isOwed = false;
  #isHeld = false;
  #hasEnded = false;

  /** `after` is the end of the pod's previous sandbox, which must let go of the volumes first. */
  constructor(
    context: PluginContext,
    api: ApiHealth,
    sandbox: Sandbox,
    meetRunningPods: (plan: VolumePlan) => Promise<void>,
    after?: Promise<void>,
  ) {
    this.sandbox = sandbox;
    this.#context = context;
    this.#api = api;
    this.#after = after;
    this.#meetRunningPods = meetRunningPods;
  }

  /** Begins the work ahead of the first container. */
  lookUp(): Promise<void> {
    if (this.#volumes) return Promise.resolve();
    this.#lookUp ??= this.#findVolumes().finally(() => {
      this.#lookUp = undefined;
    });
    return this.#lookUp;
  }

  /** For containers that started while the plugin was away. */
  takeUp(containers: Container[]): void {
    for (const container of containers) this.#containers.set(container.name, container);
    this.#enrol();
    for (const { name } of containers) this.#noteStarted(name);
    this.#serveAll();
    this.#isOwed ||= containers.some((container) =>
      mayUseServedVolume(this.#context, this.sandbox, container),
    );
  }

  /** Looks again for the volumes of a pod that started without them. */
  async catchUp(): Promise<void> {
    if (this.#isOwed && !this.#hasEnded) await this.lookUp();
  }

  /** Whether it runs, perhaps on this volume, and is on no record yet. */
  mayRunUnseenOn(plan: VolumePlan): boolean {
    const isUnseen = this.#isOwed && !this.#volumes;
    return isUnseen && [...this.#containers.values()].some((container) => mayMount(container, plan));
  }

  async admit(container: Container, waitMs: number): Promise<Verdict> {
    this.#containers.set(container.name, container);
    this.#enrol();
    const verdict = await this.#judge(container, waitMs);
    this.#isHeld = verdict.outcome === "held";
    if (!this.#isHeld) this.#noteStarted(container.name);
    return verdict;
  }

  async end(): Promise<void> {
    this.#hasEnded = true;
    const ended = Array.from(this.#enrolled, ([plan, pod]) => end(this.#context, pod, plan));
    await Promise.all([this.#after, ...ended]);
  }

  async #judge(container: Container, waitMs: number): Promise<Verdict> {
    if (!this.#volumes && !mayUseServedVolume(this.#context, this.sandbox, container))
      return { outcome: "not-served" };
    const mounted = (): VolumePod[] =>
      this.#volumesOf(container.name).flatMap(([, pod]) => (needsWork(pod) ? pod : []));
    const isDoubtful = !this.#volumes && this.#api.isSilent;
    const served = async (): Promise<void> => {
      await this.lookUp();
      for (const [plan, pod] of this.#volumesOf(container.name)) {
        // The first call may only join an earlier try, which then finds the directory missing.
        await this.#serve(plan, pod);
        await this.#serve(plan, pod);
      }
    };
    // The runtime starts no other container meanwhile, so one that was held already gets its answer at once.
    await waitAtMost(isDoubtful || this.#isHeld ? Math.min(waitMs, waitWhileSilentMs) : waitMs, served());

    if (!this.#volumes) {
      if (this.#lookUp && !this.#api.isSilent) {
        return { outcome: "held", reason: "volready is still reading the pod's volumes from the API server" };
      }
      this.#isOwed = true;
      const message = `The pod starts with its volumes as they are, since they cannot be read: ${this.#lookUpProblem}`;
      warn(this.#context, this.sandbox, "VolumeNotPrepared", message);
      return { outcome: "failed" };
    }
    const unfinished = mounted().find(({ live }) => !live.preparation?.outcome);
    if (unfinished) {
      const progress = unfinished.live.preparation?.describeProgress() ?? "its job is starting";
      return {
        outcome: "held",
        reason: `volready is still preparing the ${nameOf(unfinished)}: ${progress}`,
      };
    }
    const outcomes = mounted().flatMap(({ live }) => live.preparation?.outcome ?? []);
    return { outcome: outcomes.length === 0 ? "not-served" : outcomes.some(hasFailed) ? "failed" : "ready" };
  }

  #volumesOf(container: string): [VolumePlan, VolumePod][] {
    return [...this.#enrolled].filter(([{ access }]) =>
      access.containers.some(({ name }) => name === container),
    );
  }

  #enrol(): void {
    for (const volume of this.#hasEnded ? [] : (this.#volumes ?? [])) {
      const plan = podPlanOf(volume, this.#containers);
      if (plan) this.#enrolled.set(volume, enrol(this.#context, this.sandbox.id, volume, plan));
    }
  }

  async #serve(plan: VolumePlan, pod: VolumePod, options?: { mayBeMissing: boolean }): Promise<void> {
    if (!needsWork(pod)) return;
    if (!pod.live.preparation) await this.#meetRunningPods(plan);
    await serve(this.#context, pod, options);
  }

  #serveAll(): void {
    for (const [plan, pod] of this.#enrolled) void this.#serve(plan, pod, { mayBeMissing: true });
  }

  #noteStarted(container: string): void {
    this.#started.add(container);
    for (const [, pod] of this.#volumesOf(container)) noteRunning(this.#context, pod);
  }

  /** Never rejects. */
  async #findVolumes(): Promise<void> {
    const context = this.#context;
    const timeUp = new AbortController();
    const timer = setTimeout(() => timeUp.abort(), lookUpMs).unref();
    try {
      const pod = await context.services.cluster.pods.read(this.sandbox, timeUp.signal);
      const plans = await planPod(context, pod, timeUp.signal);
      if (this.#after) await waitAtMost(lookUpMs, this.#after);
      this.#volumes = plans;
      this.#enrol();
      for (const name of this.#started) this.#noteStarted(name);
      this.#serveAll();
    } catch (error) {
      this.#lookUpProblem = messageOf(error);
    } finally {
      clearTimeout(timer);
      this.#api.isSilent = !this.#volumes && timeUp.signal.aborted;
    }
  }
}
