// A volume's worker: the only writer of its record. The CSI proxy and the NRI plugin translate their calls into these
// methods, which take a pod through its states:
//
//   arrive ─► waiting ─► hold ─► held ─► prepare ─► letStart ─► running
//                ▲                │         └─► ahead ─► the sweep ends ─► running
//                └─ turned away ──┘
import { mountAt, removeTraces } from "../../platform/tree/mount-points.ts";
import { systemClock } from "../../platform/util/clock.ts";
import { Refusal } from "../../platform/util/errors.ts";
import { escapeName, quote } from "../../platform/util/escape.ts";
import { kubeletNames } from "../../platform/util/paths.ts";
import { Displaced } from "../jobs/job.ts";
import { resolveDesiredState } from "../prepare/desired.ts";
import { plan } from "../prepare/plan.ts";
import { ViewInTheWay } from "../prepare/prepare.ts";
import {
  hasStarted,
  type PodPlan,
  type Preparation,
  type Stage,
  type ViewedMount,
  type VolumePod,
  type VolumeRecord,
} from "../records/record.ts";
import { addPod } from "../records/records.ts";
import type { WorkerContext } from "./context.ts";
import { desiredFor, PodPreparation } from "./preparation.ts";
import { type Errand, podsFor, restartWalksFor, resumeSweep, startTask, tasksOf } from "./tasks.ts";

export class VolumeWorker {
  readonly #context: WorkerContext;

  /** A worker keeps nothing but its record, so one can be made for each call. */
  constructor(
    context: WorkerContext,
    readonly volume: VolumeRecord,
  ) {
    this.#context = context;
  }

  /** The pod with this ID, which waits for an answer from now on. `path` is where it has the volume. */
  arrive(id: string, path: string): VolumePod {
    const { volume } = this;
    const pod =
      volume.pods.get(id) ?? addPod(volume, { id, state: { is: "waiting" }, plan: { request: { path } } });
    pod.live.askedAt ??= systemClock.elapsed();
    return pod;
  }

  /** For a target that kubelet has had mounted unseen. Its pod counts as held until it is seen running. */
  adopt(target: string): Promise<void> {
    addPod(this.volume, { id: target, state: { is: "held" }, plan: { request: { path: target } } });
    return this.#save();
  }

  has(pod: VolumePod): boolean {
    return this.volume.pods.get(pod.id) === pod;
  }

  /** `mountGroup` is the group that kubelet sent, if this is a CSI pod. */
  replan(pod: VolumePod, plan: PodPlan, mountGroup?: string): void {
    Object.assign(pod, { plan, mountGroup });
  }

  /** From now on the pod counts as having the volume. `capabilities` are those of its driver. */
  hold(pod: VolumePod, capabilities?: Buffer): Promise<void> {
    Object.assign(pod, {
      state: { is: "held" },
      capabilities: capabilities?.toString("base64") ?? pod.capabilities,
    });
    return this.#save();
  }

  /** The pod does not have the volume after all, or no longer. Its next try begins anew. */
  async turnAway(pod: VolumePod): Promise<void> {
    const stopped = this.stopWork(pod);
    pod.state = { is: "waiting" };
    pod.view = pod.hasOwnView = pod.isRemounting = pod.capabilities = undefined;
    await Promise.all([stopped, this.#save()]);
  }

  /** Begins the work that the pod waits for, unless that was done. */
  prepare(pod: VolumePod, { mayBeRunning = false } = {}): Preparation {
    pod.live.preparation ??= new PodPreparation(this.#context, pod, mayBeRunning);
    return pod.live.preparation;
  }

  /** The pod's next try prepares the volume anew. */
  forgetPreparation({ live }: VolumePod): void {
    live.preparation = undefined;
    live.failedViews = new Map();
  }

  /** The pod starts now, or was found to have started at a time that is not known. */
  noteStarted(pod: VolumePod, when: "now" | "earlier"): Promise<void> {
    if (!hasStarted(pod)) pod.state = { is: "running", since: when === "now" ? systemClock.now() : 0 };
    pod.capabilities = pod.isRemounting = undefined;
    restartWalksFor(this.#context, pod);
    return this.#save();
  }

  /** For a pod that is found running, though it was never let start. Its walk must not go on behind it. */
  async noteMissed(pod: VolumePod): Promise<void> {
    pod.live.askedAt = undefined;
    // A change of view that was cut short may not have happened.
    if (pod.isRemounting && !(await mountAt(pod.id))?.isMapped) pod.view = pod.hasOwnView = undefined;
    await Promise.all([this.stopWork(pod), this.noteStarted(pod, "earlier")]);
    this.noteOnRoot(pod);
  }

  /**
   * For a pod that kubelet has served. An owed sweep must spare its work, and if it has the group on disk, the root's
   * last mapping is no longer the last pod's. Nothing is walked, and a failure costs only that knowledge.
   */
  noteOnRoot(pod: VolumePod): void {
    const { cluster } = this.#context.services;
    const note = async (): Promise<void> => {
      const { spec } = await cluster.pods.read(
        { uid: kubeletNames(pod.id).podUid },
        AbortSignal.timeout(10_000),
      );
      const desired = await resolveDesiredState(
        { group: spec.securityContext?.fsGroup },
        { allowNone: true },
      );
      if (this.has(pod)) startTask(this.#context, { occasion: "missed", pods: [pod], desired });
    };
    if (cluster.configured) note().catch(() => {});
  }

  /** Lets a sweep that an earlier daemon or attachment left unfinished go on behind the pod. */
  async takeUp(pod: VolumePod): Promise<void> {
    pod.live.desired ??= (await desiredFor(this.#context, pod)).desired;
    resumeSweep(this.#context, this.volume);
  }

  /** Resolves once no task has the pod's mount open. Other pods that shared such a task get a new one. */
  async stopWork(pod: VolumePod): Promise<void> {
    const { path } = pod.plan.request;
    const reason = new Displaced(
      "unavailable",
      `${quote(path)} is being unmounted, or handed back to kubelet`,
    );
    const { preparation } = pod.live;
    preparation?.stopper.abort(reason);
    this.forgetPreparation(pod);
    pod.live.desired = undefined;
    const stopped: Promise<unknown>[] = [];
    for (const task of tasksOf(this.#context, this.volume)) {
      if (task.pods[0] === pod) {
        task.job.cancel(reason);
        stopped.push(task.job.finished);
      } else {
        task.pods = task.pods.filter((other) => other !== pod);
      }
    }
    // The tagger's jobs are not the worker's tasks. Under NRI the path may be another pod's too.
    if (preparation && !preparation.outcome && pod.id === path)
      stopped.push(this.#context.services.jobs.releasePath(path));
    await Promise.allSettled(stopped);
  }

  /** kubelet's calls no longer pass the daemon, so it may start the pod by itself. */
  handBack(pod: VolumePod): Promise<void> {
    // A call that is being served is still answered. The proxy hands its pod back again after that.
    if (pod.live.calls > 0) return this.stopWork(pod);
    pod.live.askedAt = undefined;
    return pod.state.is === "waiting" ? this.remove(pod, { unmounts: false }) : this.stopWork(pod);
  }

  /** Takes the pod off the record. With `unmounts`, it resolves only when nothing has the pod's mount open. */
  async remove(pod: VolumePod, { unmounts = true } = {}): Promise<void> {
    if (this.has(pod)) this.volume.pods.delete(pod.id);
    const { path } = pod.plan.request;
    const released = unmounts && releaseMount(this.#context, path);
    await Promise.all([this.stopWork(pod), this.#save(), released]);
  }

  /**
   * Removes a pod once `unmount` has taken its mount away. `unmount` must first wait for `released`. Until then the pod
   * stays on record, for the next daemon too. Its mount would otherwise pass for a stranger's, whose user may be anybody.
   */
  async unpublish<T>(pod: VolumePod, unmount: (released: Promise<unknown>) => Promise<T>): Promise<T> {
    if (!hasStarted(pod) || pod.live.calls > 0) return this.#abandon(pod, unmount);
    pod.live.calls++;
    try {
      return await unmount(Promise.all([this.stopWork(pod), releaseMount(this.#context, pod.id)]));
    } finally {
      await this.remove(pod, { unmounts: false });
    }
  }

  /** A publish that is under way must find its pod gone, so another entry stands for the mount. */
  async #abandon<T>(pod: VolumePod, unmount: (released: Promise<unknown>) => Promise<T>): Promise<T> {
    const { id } = pod;
    const plan = { request: { path: id }, users: pod.plan.users };
    const leaving = addPod(this.volume, { id, state: { is: "waiting" }, plan, mountGroup: "" });
    leaving.live.calls++;
    try {
      return await unmount(this.remove(pod));
    } finally {
      if (--leaving.live.calls === 0 && this.has(leaving) && leaving.state.is === "waiting")
        this.volume.pods.delete(id);
      this.#context.services.records.dropIfUnused(this.volume);
    }
  }

  /** Runs `work` while nothing else mounts, unmounts or replaces the stage at `path`. */
  async inStageTurn<T>(path: string, work: (stage: Stage) => Promise<T>): Promise<T> {
    const { volume } = this;
    // A release before 0.4.0 stored a stage without naming its volume.
    const { records } = this.#context.services;
    const holder = records.from(volume.source).find((other) => other.stage?.path === path) ?? volume;
    if (holder !== volume) {
      [volume.stage, holder.stage] = [holder.stage, undefined];
      void Promise.all([records.save(volume), records.save(holder)]);
    }
    try {
      return await volume.stageTurns.run(() =>
        work(volume.stage?.path === path ? volume.stage : { path, mountPoint: path }),
      );
    } finally {
      if (volume.pods.size === 0 && !volume.stage) await this.#save();
    }
  }

  /** For a stage that is mounted again or is about to be, or with nothing for one that has gone. */
  noteStage(stage: Stage | undefined, { isRemounting }: ViewedMount = {}): Promise<void> {
    this.volume.stage = stage && { ...stage, isRemounting };
    return this.#save();
  }

  /**
   * Gives the stage the view that a held pod needs, unless other pods have the volume. Resolves with the reason if
   * the pod must wait for them. The caller has the stage's turn.
   */
  async fitStage(pod: VolumePod, stage: Stage): Promise<string | undefined> {
    const context = this.#context;
    const errand = {
      occasion: "stage",
      pods: [pod],
      stage,
    } satisfies Partial<Errand>;
    try {
      const { desired } = await desiredFor({ bestEffort: true }, pod);
      const tree = await context.services.turns.open(stage.mountPoint, { patient: true });
      const observed = await tree.observe(desired, pod.plan.start).finally(() => tree.close());
      if (!this.has(pod)) return "the volume is being unmounted";
      // Most pods need no change, and must not wait behind another pod's walk to learn that.
      const preview = plan(observed, desired, podsFor(context, errand, tree.key, observed));
      if (preview.action === "wait") return preview.problem;
      if (preview.action !== "skip") await startTask(context, { ...errand, desired }).job.finished;
    } catch (error) {
      if (error instanceof ViewInTheWay) return error.message;
      // After any other failure the stage is as it was, and the pod's own target is judged again.
      if (!(error instanceof Refusal))
        context.services.log.warn({ err: error }, "a stage's view was left as it is");
    }
    pod.view = stage.view;
    return undefined;
  }

  #save(): Promise<void> {
    return this.#context.services.records.save(this.volume);
  }
}

/** For a mount that is about to go. Resolves once no job and no measurement has it open, and never rejects. */
export async function releaseMount({ services, volumes }: WorkerContext, path: string): Promise<void> {
  try {
    const released = Promise.all([services.jobs.releasePath(path), volumes.detach(path)]);
    services.log.debug({ path: escapeName(path) }, "letting go of the volume");
    await released;
    // A job may have put the volume on record before it ended.
    await volumes.detach(path);
    await removeTraces(path);
  } catch (error) {
    services.log.error({ path: escapeName(path), err: error }, "cannot let go of a volume");
  }
}
