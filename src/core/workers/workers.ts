// The way in to the volumes' workers. The CSI proxy and the NRI plugin add and remove pods, the API and the hook
// submit requests, and each waits for the answer. A volume is known by its root's inode, whichever mount shows it.

import { Serial } from "../../platform/util/async.ts";
import { explanationOf, isRefusal, Refusal } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import { podMountOf } from "../../platform/util/paths.ts";
import type { Job, JobResult } from "../jobs/job.ts";
import type { Submission, Walks } from "../jobs/walks.ts";
import { checkTree } from "../prepare/check.ts";
import type { DesiredState } from "../prepare/desired.ts";
import type { Plan, View, ViewChange } from "../prepare/model.ts";
import { ViewInTheWay } from "../prepare/prepare.ts";
import type { Tree } from "../prepare/tree.ts";
import { emptyResult, type PodSpec, PodUse, type Ticket } from "./pod.ts";
import { Slots } from "./slots.ts";
import { type Host, wasDisplaced } from "./task.ts";
import { type Neighbourhood, recordEarlyStart, VolumeWorker } from "./worker.ts";

const retryMs = 250;

export interface StageOutcome {
  view: View | undefined;
  failed: ViewChange[];
  /** Set if the view would deny the pod, which must then wait. */
  problem?: string;
}

const keyOf = (id: string): string => podMountOf(id) ?? id;

export class Workers implements Walks {
  readonly #host: Host;
  readonly #around: Neighbourhood;
  readonly #workers = new Map<string, VolumeWorker>();
  readonly #pods = new Map<string, PodUse>();
  /** A pod belongs to two workers if its driver publishes only a part of what it stages. */
  readonly #workersOf = new WeakMap<PodUse, Set<VolumeWorker>>();
  /** The pods that a stage's view would deny. They do not have the volume, and so are in nobody's way. */
  readonly #turnedAway = new Map<string, PodUse>();
  /** By path, since a stage that is being mounted anew cannot be opened. */
  readonly #stages = new Map<string, Serial>();
  /** The pods that wait for a turn at their stage. One that is removed meanwhile must not be added after all. */
  readonly #queuedAtStage = new Set<string>();

  constructor(host: Host) {
    this.#host = host;
    this.#around = {
      slots: new Slots(host),
      podAt: (podMount) => this.#pods.get(podMount),
      onUnused: (worker) => this.#workers.get(worker.key) === worker && this.#workers.delete(worker.key),
    };
  }

  async submit(submission: Submission): Promise<Job> {
    const { kind, request, caller, pod, bestEffort = false, project } = submission;
    const { desired, tree } = await this.#open(submission);
    const key = JSON.stringify([kind, tree.key, desired, bestEffort, project]);
    let isStarted = false;
    const run = (job: Job): Promise<JobResult> => {
      isStarted = true;
      return this.#runRequest(job, submission, desired, tree);
    };
    let job: Job;
    try {
      job = this.#host.jobs.submit({ key, kind, request, caller, pod, run });
    } finally {
      if (!isStarted) await tree.close();
    }
    return job.accepted();
  }

  async runIn(job: Job, submission: Submission): Promise<JobResult> {
    const { desired, tree } = await this.#open(submission);
    return this.#runRequest(job, submission, desired, tree);
  }

  /** Prepares the volume for a pod. Until its ticket is forgotten, adding the same pod again gives that ticket. */
  addPod(spec: PodSpec): Ticket {
    const known = this.#pods.get(keyOf(spec.id));
    if (known?.ticket) return known.ticket;
    const pod = this.#register(spec);
    if (pod.facts.since !== undefined) pod.waitingSince = this.#host.clock.elapsed();
    pod.ticket = {
      ready: this.#serve(pod),
      get since() {
        return pod.facts.since;
      },
      get isAhead() {
        return pod.facts.isAhead ?? false;
      },
      describeProgress: () => pod.describeProgress(),
      forget() {
        if (pod.ticket === this) pod.ticket = undefined;
      },
    };
    return pod.ticket;
  }

  /** Tells of a running pod that needs nothing now. With `isAhead`, its sweep is taken up. Never rejects. */
  async notePod(spec: PodSpec, isAhead = false): Promise<void> {
    if (this.#pods.has(keyOf(spec.id))) return;
    const pod = this.#register(spec);
    if (!isAhead) return;
    pod.facts.isAhead = true;
    try {
      pod.desired = (await this.#resolve(pod)).desired;
      const [worker, tree] = await this.#attach(pod);
      await tree.close();
      worker.resume();
    } catch {
      // The mark still owes the sweep to the volume's next pod.
      pod.facts.isAhead = false;
    }
  }

  /** Resolves once no job of the pod's has its mount open. */
  async removePod(id: string): Promise<void> {
    const pod = this.#pods.get(keyOf(id));
    this.#pods.delete(keyOf(id));
    this.#turnedAway.delete(keyOf(id));
    this.#queuedAtStage.delete(keyOf(id));
    if (!pod) return;
    const { path } = pod.spec.request;
    const reason = new Refusal(
      "unavailable",
      `${quote(path)} is being unmounted, or handed back to kubelet`,
      { path },
    );
    pod.leaving.abort(reason);
    const left = Array.from(this.#workersOf.get(pod) ?? [], (worker) => worker.removePod(pod, reason));
    await Promise.all(left);
  }

  /**
   * Gives the stage at `spec.request.path` the view that a pod needs, unless other pods have the volume. With
   * `isForPublish` the pod then counts as having it, until it is removed. `currentView` is read in the stage's turn.
   */
  setView(spec: PodSpec, currentView: () => View | undefined, isForPublish: boolean): Promise<StageOutcome> {
    const key = keyOf(spec.id);
    if (isForPublish) this.#queuedAtStage.add(key);
    return this.inStageTurn(spec.request.path, async () => {
      const view = currentView();
      const isGone = isForPublish && !this.#queuedAtStage.delete(key);
      if (isGone) return { view, failed: [], problem: "the volume is being unmounted" };
      return this.#setView({ ...spec, view }, isForPublish);
    });
  }

  /** Runs `work` while no other change to the stage at `path` is under way. */
  inStageTurn<T>(path: string, work: () => Promise<T>): Promise<T> {
    const turns = this.#stages.get(path) ?? new Serial();
    this.#stages.set(path, turns);
    return turns.run(work).finally(() => turns.busy || this.#stages.delete(path));
  }

  waitingPods(): { identity: PodSpec["identity"]; seconds: number }[] {
    const now = this.#host.clock.elapsed();
    return [...this.#pods.values(), ...this.#turnedAway.values()]
      .filter(({ facts }) => facts.since === undefined)
      .map(({ spec, waitingSince }) => ({
        identity: spec.identity,
        seconds: Math.round(now - waitingSince) / 1000,
      }));
  }

  async #open(submission: Submission): Promise<{ desired: DesiredState; tree: Tree }> {
    const { request, project } = submission;
    const desired = await this.#host.resolve(request, { allowNone: project !== undefined });
    return { desired, tree: await this.#host.open(request.path, submission) };
  }

  async #runRequest(job: Job, submission: Submission, desired: DesiredState, tree: Tree): Promise<JobResult> {
    const { kind, request, trustedPrefix, patient, bestEffort, project, ioPriority, waitForConflicts } =
      submission;
    const options = { bestEffort, project, ioPriority };
    if (kind === "prepare") {
      const opening = { trustedPrefix, patient };
      const waits = waitForConflicts ?? false;
      const task = {
        job,
        occasion: "request" as const,
        path: request.path,
        opening,
        desired,
        options,
        pods: [],
        waits,
      };
      return this.#workerOf(tree).run(task, tree);
    }
    // A check writes nothing, so it needs no turn.
    const { pacing, reporter } = this.#host;
    const { slots } = this.#around;
    return checkTree(tree, desired, {
      ...pacing,
      project,
      ioPriority: ioPriority ?? pacing.ioPriority,
      id: job.id,
      signal: job.signal,
      onProgress: (progress) => reporter.progressed(job, progress),
      beforeWalk: async () => slots.admit(job, tree),
    }).finally(() => tree.close().finally(() => slots.release(job)));
  }

  #workerOf({ key }: Tree): VolumeWorker {
    const worker = this.#workers.get(key) ?? new VolumeWorker(key, this.#host, this.#around);
    this.#workers.set(key, worker);
    return worker;
  }

  #register(spec: PodSpec): PodUse {
    const pod = this.#pods.get(keyOf(spec.id)) ?? new PodUse(spec, this.#host.clock.elapsed());
    pod.update(spec);
    this.#pods.set(keyOf(spec.id), pod);
    this.#turnedAway.delete(keyOf(spec.id));
    return pod;
  }

  /** Opens the pod's mount, and gives the pod to that volume's worker. The caller must close the tree. */
  async #attach(pod: PodUse): Promise<[VolumeWorker, Tree]> {
    const { request, trustedPrefix } = pod.spec;
    pod.leaving.signal.throwIfAborted();
    const tree = await this.#host.open(request.path, { trustedPrefix, patient: true });
    if (pod.leaving.signal.aborted) {
      await tree.close();
      throw pod.leaving.signal.reason;
    }
    const worker = this.#workerOf(tree);
    this.#workersOf.set(pod, (this.#workersOf.get(pod) ?? new Set<VolumeWorker>()).add(worker));
    worker.addPod(pod);
    return [worker, tree];
  }

  /** Under best effort, a label that is refused must not cost the pod its group. */
  async #resolve({
    spec: { request, bestEffort },
  }: PodUse): Promise<{ desired: DesiredState; cause?: string }> {
    try {
      return { desired: await this.#host.resolve(request, { allowNone: true }) };
    } catch (error) {
      if (!bestEffort || request.label === undefined) throw error;
      const desired = await this.#host.resolve({ ...request, label: undefined }, { allowNone: true });
      return { desired, cause: explanationOf(error) };
    }
  }

  async #serve(pod: PodUse): Promise<JobResult> {
    const { clock } = this.#host;
    let result: JobResult | undefined;
    try {
      const { desired, cause } = await this.#resolve(pod);
      pod.desired = desired;
      while (!result) {
        result = await this.#attempt(pod, desired).catch(async (error: unknown) => {
          if (!isRefusal(error, "busy")) throw error;
          pod.waitingFor = error.message;
          await clock.sleep(retryMs, pod.leaving.signal);
          return undefined;
        });
      }
      if (cause && result.state !== "cancelled") result = { ...result, state: "failed", cause };
    } catch (error) {
      // These may pass: the daemon is stopping, the mount cannot even be opened, or another pod is in the way.
      const mayPass = isRefusal(error, "unavailable") || error instanceof ViewInTheWay;
      if (pod.ticket) pod.ticket.isViewInTheWay = error instanceof ViewInTheWay;
      result = emptyResult(pod.spec.request.path, mayPass ? "cancelled" : "failed", {
        cause: explanationOf(error),
      });
    }
    if (result.state !== "cancelled" && (result.state !== "failed" || pod.spec.bestEffort))
      pod.facts.since ??= clock.now();
    return result;
  }

  /** Undefined if the task that the pod shared went another way, so that it needs a new one. */
  async #attempt(pod: PodUse, desired: DesiredState): Promise<JobResult | undefined> {
    const { facts, spec } = pod;
    const occasion = facts.since === undefined ? "start" : "republish";
    const [worker, tree] = await this.#attach(pod);
    const mayJoin = occasion === "start" && facts.ownView === undefined;
    const joinKey = mayJoin
      ? JSON.stringify([desired, spec.bestEffort, spec.users, spec.start, pod.view])
      : undefined;
    let task: ReturnType<VolumeWorker["submit"]> | undefined;
    try {
      // These pods must neither wait behind a walk nor stop a sweep, only to learn that they need nothing.
      if (pod.asksNothing || facts.isAhead) {
        const preview = await worker.preview(pod, desired, occasion, tree);
        if (needsNoTurn(preview, worker.isBusy))
          return emptyResult(pod.spec.request.path, "skipped", { mapping: preview.mapping });
        pod.leaving.signal.throwIfAborted();
      }
      task =
        (joinKey !== undefined && worker.join(pod, joinKey)) ||
        worker.submit(pod, desired, occasion, tree, joinKey);
    } finally {
      if (task?.pods[0] !== pod) await tree.close();
    }

    const { job } = task;
    pod.waitingFor = job;
    await Promise.race([job.ready.catch(() => {}), aborted(pod.leaving.signal)]);
    pod.leaving.signal.throwIfAborted();
    if (!task.pods.includes(pod)) return undefined;
    let result = await job.ready;
    if (result.state === "running" && facts.since === undefined) {
      // The pod has joined a sweep that was already under way.
      const since = this.#host.clock.now();
      if (await recordEarlyStart(pod, since)) {
        Object.assign(facts, { isAhead: true, since });
        worker.resume();
      } else {
        result = await job.finished;
      }
    }
    return result.state === "cancelled" && wasDisplaced(job) ? undefined : result;
  }

  async #setView(spec: PodSpec, isForPublish: boolean): Promise<StageOutcome> {
    const key = keyOf(spec.id);
    const waitingSince = this.#turnedAway.get(key)?.waitingSince;
    const pod = isForPublish ? this.#register(spec) : new PodUse(spec, 0);
    let problem: string | undefined;
    try {
      const { desired } = await this.#resolve(pod);
      const [worker, tree] = await this.#attach(pod);
      const preview = await worker.preview(pod, desired, "stage", tree).finally(() => tree.close());
      if (preview.action === "wait") problem = preview.problem;
      else if (preview.action !== "skip") await worker.submit(pod, desired, "stage").job.finished;
    } catch (error) {
      // After any other failure the stage is as it was, and the pod's own target is judged again.
      if (error instanceof ViewInTheWay) problem = error.message;
    }
    if (!isForPublish) {
      const reason = new Refusal("unavailable", "the volume has been staged");
      for (const worker of this.#workersOf.get(pod) ?? []) await worker.removePod(pod, reason);
    } else if (problem !== undefined && this.#pods.get(key) === pod) {
      pod.waitingSince = waitingSince ?? pod.waitingSince;
      const removed = this.removePod(spec.id);
      this.#turnedAway.set(key, pod);
      await removed;
    }
    return { view: pod.view, failed: pod.failed, problem };
  }
}

/** A job at work writes the mark's users itself, and a sweep needs no second one unless the root has lost bits. */
function needsNoTurn(preview: Plan, isBusy: boolean): preview is Extract<Plan, { action: "skip" | "walk" }> {
  if (preview.action === "skip") return preview.mark === undefined || isBusy;
  return preview.action === "walk" && preview.rootBits === 0;
}

const aborted = (signal: AbortSignal): Promise<unknown> =>
  signal.aborted
    ? Promise.resolve()
    : new Promise((resolve) => signal.addEventListener("abort", resolve, { once: true }));
