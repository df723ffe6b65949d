// Translates NodePublish and NodeUnpublish into the steps of a volume's worker. It keeps nothing of any volume.
//
// After any status but a few, kubelet believes that nothing is mounted and never unpublishes. So wherever a mount may
// exist, the proxy itself fails only with ABORTED or UNAVAILABLE.

import { lchown } from "node:fs/promises";
import {
  hasStarted,
  isUnanswered,
  type Outcome,
  type PodPlan,
  type VolumePod,
} from "../../../core/records/record.ts";
import { hasContainers, isSeenRunning, reconcileMounts } from "../../../core/workers/reconcile.ts";
import { nameOf, warn } from "../../../core/workers/report.ts";
import { releaseMount, type VolumeWorker } from "../../../core/workers/worker.ts";
import { BadOverride } from "../../../platform/kubernetes/settings.ts";
import { PodUnreadable } from "../../../platform/kubernetes/unreadable.ts";
import {
  isMountPoint,
  mendMount,
  mountAtOrBelow,
  removePlaceholder,
} from "../../../platform/tree/mount-points.ts";
import { systemClock } from "../../../platform/util/clock.ts";
import { Refusal } from "../../../platform/util/errors.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import { podMountOf } from "../../../platform/util/paths.ts";
import { addCapabilities, driverSetsGroup, noCapabilities, withoutGroup } from "../capabilities.ts";
import { type ProxyContext, podsOf, workerContextOf, workerOf } from "../context.ts";
import { status } from "../grpc.ts";
import { nodeMethods, type PublishRequest, readPublish, readVolume, unpublishRequest } from "../messages.ts";
import { labelsByMount, mapsMounts, planPublish } from "../plan.ts";
import { type Answer, askDriver, budgetMs, type Call, ownAnswer, tryAgain, withinCall } from "../upstream.ts";
import { reportFailure, reportStart } from "./report.ts";
import { lostStage, Stages } from "./stages.ts";
import { kindOfTarget, whileStillInUse } from "./target.ts";

const podLookUpMs = 20_000;
const firstHoldMs = 30_000;
/** How long a pod waits for a bad attribute or annotation to be mended. */
const badValueMs = 30_000;
/** Only a walk whose storage hangs takes longer to stop, and it writes nothing meanwhile. */
export const stopWalksMs = 5000;

const mountsOutOfSight =
  "the driver's mounts are in another mount namespace than volready's; " +
  "start volready in kubelet's mount namespace (on OpenShift, through kubensenter)";

/** After any other status, kubelet believes that nothing is mounted. */
const mayBeMounted = ({ status: { code } }: Answer): boolean =>
  [
    status.ABORTED,
    status.UNAVAILABLE,
    status.CANCELLED,
    status.DEADLINE_EXCEEDED,
    status.RESOURCE_EXHAUSTED,
  ].includes(code);

const isOk = (answer: Answer): boolean => answer.status.code === status.OK;

/** One NodePublish, with the pod that it is for. */
interface Publish {
  call: Call;
  request: PublishRequest;
  worker: VolumeWorker;
  pod: VolumePod;
}

export class Publisher {
  readonly stages: Stages;
  readonly #context: ProxyContext;
  #lastCapabilities: Answer["response"];

  constructor(context: ProxyContext) {
    this.#context = context;
    this.stages = new Stages(context);
  }

  /**
   * kubelet asks before each retry of a publish, and after a failure here it forgets that the volume may be
   * mounted (csiMountMgr.SetUpAt). So while a publish is held, a silent driver's last answer stands.
   */
  async capabilities(call: Call): Promise<Answer> {
    const { config, services } = this.#context;
    const answer = await addCapabilities(config, call);
    this.#lastCapabilities = answer.response ?? this.#lastCapabilities;
    if (answer.response) return answer;
    await services.records.load();
    const held = podsOf(this.#context).find((pod) => pod.mountGroup !== undefined && isUnanswered(pod));
    const stored = held?.capabilities && Buffer.from(held.capabilities, "base64");
    const response = held && (this.#lastCapabilities ?? stored);
    return response ? { ...ownAnswer(status.OK, ""), response } : answer;
  }

  /** With `onlyPasses`, the volume is left to kubelet. */
  async publish(call: Call, onlyPasses: boolean): Promise<Answer> {
    const request = readPublish(call.request);
    if (!request) return ownAnswer(status.INVALID_ARGUMENT, "the publish request is no valid protobuf");
    const { targetPath: target, volumeId } = request;
    await this.#context.services.records.load();
    // The target may be on record for another volume, or under another spelling of kubelet's directory.
    const isSameTarget = ({ id }: VolumePod): boolean =>
      (podMountOf(id) ?? id) === (podMountOf(target) ?? target);
    const stale = podsOf(this.#context).find(
      (pod) => isSameTarget(pod) && (pod.id !== target || pod.volume.name !== volumeId),
    );
    if (stale) await workerOf(this.#context, stale.volume.name).remove(stale, { unmounts: false });

    const worker = workerOf(this.#context, volumeId);
    const pod = worker.arrive(target, target);
    const publish = { call, request, worker, pod };
    pod.live.calls++;
    try {
      return await this.#conclude(publish, await this.#serve(publish, onlyPasses));
    } finally {
      pod.live.calls--;
    }
  }

  async unpublish(call: Call): Promise<Answer> {
    const { config, services } = this.#context;
    const target = readVolume(call.request)?.path;
    if (!target) return askDriver(config.upstream, call);
    await services.records.load();
    const pod = podsOf(this.#context).find(({ id }) => id === target);
    const unmount = async (released: Promise<unknown>): Promise<Answer> =>
      (await whileStillInUse(call, target, released, services.log)) ?? askDriver(config.upstream, call);
    return pod
      ? workerOf(this.#context, pod.volume.name).unpublish(pod, unmount)
      : unmount(releaseMount(workerContextOf(this.#context), target));
  }

  async #serve(publish: Publish, onlyPasses: boolean): Promise<Answer> {
    const { call, request, worker, pod } = publish;
    // kubelet may delegate the group in one try and not in the next. Its own walk must not have ours behind it.
    const isOtherwise = onlyPasses || pod.mountGroup !== (request.mount?.group ?? "");
    if (isOtherwise && pod.live.preparation) await withinCall(call, stopWalksMs, worker.stopWork(pod));
    if (!(await this.stages.mend(call, request, worker))) return tryAgain(lostStage);
    if (onlyPasses) {
      if (!hasStarted(pod)) worker.replan(pod, { request: { path: pod.id } });
      const answer = await this.#pass(publish, call);
      if (isOk(answer)) worker.noteOnRoot(pod);
      return answer;
    }
    if (!pod.live.preparation) return this.#begin(publish);
    const published = await askDriver(this.#context.config.upstream, withoutGroup(call));
    return isOk(published) ? this.#hold(publish, published) : published;
  }

  /** Keeps what kubelet will believe after this answer in line with what is mounted. */
  async #conclude({ worker, pod }: Publish, answer: Answer): Promise<Answer> {
    if (mayBeMounted(answer)) return answer;
    const { code, details } = answer.status;
    const isOurs = pod.state.is === "held" && pod.mountGroup !== undefined;
    if (code !== status.OK && (pod.live.preparation || (isOurs && (await isMountPoint(pod.id)))))
      return tryAgain(`the volume is mounted, but the driver now answers ${status[code]}: ${details}`);
    pod.live.askedAt = undefined;
    // kubelet will send no unpublish.
    if (code !== status.OK && !hasStarted(pod)) await worker.remove(pod);
    return answer;
  }

  /** For a pod that needs nothing of volready. */
  async #pass({ worker, pod }: Publish, forwarded: Call): Promise<Answer> {
    const answer = await this.#forward(forwarded, pod);
    if (isOk(answer)) await worker.noteStarted(pod, "earlier");
    return answer;
  }

  async #begin(publish: Publish): Promise<Answer> {
    const { config, services, metrics } = this.#context;
    const { call, request, worker, pod } = publish;
    const startedAt = performance.now();
    const isLeftToDriver = await driverSetsGroup(config, call);
    if (typeof isLeftToDriver === "string") return noCapabilities(config, isLeftToDriver);
    const forwarded = isLeftToDriver ? call : withoutGroup(call);

    await reconcileMounts(worker);
    const wasMounted = await isMountPoint(pod.id);
    // A view of the target's own goes with its mount, and the pod then starts anew.
    if (pod.hasOwnView && !wasMounted && !pod.isRemounting) await worker.turnAway(pod);
    let plan: PodPlan | undefined;
    try {
      plan = isLeftToDriver ? undefined : await this.#plan(publish);
    } catch (error) {
      return this.#refuse(pod, error, startedAt);
    }
    const mountGroup = request.mount?.group ?? "";
    if (!plan) {
      const users = request.readOnly || !request.mount ? [] : undefined;
      await worker.stopWork(pod);
      worker.replan(pod, { request: { path: pod.id }, users }, mountGroup);
      const answer = await this.#pass(publish, forwarded);
      if (isOk(answer)) metrics.published("not-applicable");
      return answer;
    }

    // kubelet may have started the pod while the daemon was away, even if the record says that it is held. And after
    // a publish with no group, its own walk may have failed, so that the pod has never run.
    const isSure = hasStarted(pod) && pod.mountGroup === mountGroup;
    const isSeen = isSure || (wasMounted && (await isSeenRunning(services.cluster, pod.id)));
    const isRunning = isSeen ?? ((hasStarted(pod) && hasContainers(pod.id)) || undefined);
    const mayBeRunning = isRunning === undefined && (hasStarted(pod) || pod.mountGroup === undefined);
    worker.replan(pod, plan, mountGroup);
    // This is stored first, so that a daemon that dies during the driver's call does not take the pod for running.
    const enrol = (): Promise<void> => {
      pod.view ??= worker.volume.stage?.view;
      return isRunning ? worker.noteStarted(pod, "earlier") : worker.hold(pod, this.#lastCapabilities);
    };
    const problem = await (wasMounted || isRunning ? enrol() : this.stages.fit(call, request, pod, enrol));
    if (problem) {
      await worker.turnAway(pod);
      return this.#block(pod, problem);
    }

    const published = await this.#forward(forwarded, pod);
    if (!isOk(published)) return published;
    const kind = await kindOfTarget(pod.id, config.upstream);
    if (!worker.has(pod)) return tryAgain("the volume is being unmounted");
    if (kind !== "tree") return this.#withoutTree(publish, kind, published);
    worker.prepare(pod, { mayBeRunning });
    return this.#hold(publish, published);
  }

  /** Undefined where there is nothing to do. Throws as `planPublish` does. */
  async #plan({ call, request, worker, pod }: Publish): Promise<PodPlan | undefined> {
    const { config } = this.#context;
    // Reuse the stored settings, so that a second publish survives an outage of the API server.
    if (hasStarted(pod) && pod.mountGroup === (request.mount?.group ?? "")) return pod.plan.start && pod.plan;
    const timeUp = AbortSignal.timeout(budgetMs(call, podLookUpMs));
    const waitedMs = systemClock.elapsed() - (pod.live.askedAt ?? systemClock.elapsed());
    const ignoresBadValues = waitedMs >= badValueMs && config.onFailure !== "fail";
    // Some drivers declare that they stage, and mount only at the target.
    const mayGetView = request.stagingPath && (mapsMounts(config) || labelsByMount(config));
    const stagingPath = mayGetView && !(await mountAtOrBelow(request.stagingPath)) ? "" : request.stagingPath;
    const mapped = [...worker.volume.pods.values()].find((other) => other.view?.mapping);
    const view = pod.view ?? worker.volume.stage?.view ?? mapped?.view;
    const plan = await planPublish({ ...request, stagingPath }, this.#context, timeUp, {
      view,
      ignoresBadValues,
    });
    return plan && { ...plan, start: await this.stages.withinLimits(plan.start) };
  }

  /**
   * An earlier try that ended while it was replacing the target's mount may have left none. A driver that answers
   * from its own memory would then report the target as published, so it is made to start afresh.
   */
  async #forward(call: Call, { id: target, volume, isRemounting }: VolumePod): Promise<Answer> {
    const { upstream } = this.#context.config;
    if (!isRemounting) return askDriver(upstream, call);
    if ((await mendMount(target)) === "lost") {
      await this.#unpublishAtDriver(call, volume.name, target);
      await removePlaceholder(target);
    }
    const answer = await askDriver(upstream, call);
    if (!isOk(answer) || (await isMountPoint(target))) return answer;
    return tryAgain("the target lost its mount, and the driver has not mounted it again");
  }

  #unpublishAtDriver(call: Call, volumeId: string, target: string): Promise<Answer> {
    const request = unpublishRequest(volumeId, target);
    return askDriver(this.#context.config.upstream, { ...call, method: nodeMethods.unpublish, request });
  }

  async #withoutTree(publish: Publish, kind: "symlink" | "out-of-sight", published: Answer): Promise<Answer> {
    const { pod, worker } = publish;
    const { group, label, track } = pod.plan.request;
    if (kind === "symlink") {
      // kubelet's walkDeep starts with lstat.
      if (group !== undefined) await lchown(pod.id, -1, Number(group));
      warn(
        this.#context,
        pod,
        "VolumeNotPrepared",
        "is a symlink. As under kubelet, nothing behind it is changed",
      );
    } else if (group !== undefined) {
      const hindrance = { cause: "mounts-out-of-sight", message: mountsOutOfSight } as const;
      return { ...this.#block(pod, mountsOutOfSight), hindrance };
    } else if (label !== undefined || track) {
      return this.#afterFailure(publish, mountsOutOfSight, published);
    }
    this.#context.metrics.published("not-applicable");
    await worker.noteStarted(pod, "now");
    return published;
  }

  /** Holds the call while the pod's preparation goes on. */
  async #hold(publish: Publish, published: Answer): Promise<Answer> {
    const { call, worker, pod } = publish;
    const { preparation } = pod.live;
    if (!preparation) return tryAgain("the volume is being unmounted, or handed back to kubelet");
    // kubelet shows progress, and notices a deleted pod, only between calls. It doubles its pause after each,
    // so the hold doubles too.
    const holdMs = Math.max(firstHoldMs, systemClock.elapsed() - preparation.startedAt);
    const outcome = await withinCall(call, holdMs, preparation.ended);
    if (!outcome) {
      this.#context.metrics.published("in-progress");
      return tryAgain(`still preparing the ${nameOf(pod)}: ${preparation.describeProgress()}`);
    }
    if (pod.live.preparation === preparation) worker.forgetPreparation(pod);
    return this.#answer(publish, outcome, published);
  }

  async #answer(publish: Publish, outcome: Outcome, published: Answer): Promise<Answer> {
    const { call, worker, pod } = publish;
    if (outcome.is === "failed" || outcome.is === "missing")
      return this.#afterFailure(publish, outcome.cause, published);
    if (outcome.is === "worked") {
      const { state, cause } = outcome.result;
      if (state === "failed" && this.#context.config.onFailure === "fail")
        return this.#afterFailure(publish, cause, published);
      const { askedAt = systemClock.elapsed() } = pod.live;
      const waitedSeconds = outcome.wasRunning
        ? undefined
        : Math.round(systemClock.elapsed() - askedAt) / 1000;
      await worker.noteStarted(pod, "now");
      reportStart(this.#context, pod, outcome, waitedSeconds);
      return published;
    }
    // A target keeps the view that it was mounted with, so the pod's next try must begin at the stage.
    if (
      outcome.is === "view-in-the-way" &&
      isOk(await this.#unpublishAtDriver(call, pod.volume.name, pod.id))
    )
      await worker.turnAway(pod);
    const message = `the volume is not prepared yet: ${outcome.cause}`;
    const hindrance =
      outcome.is === "hindered" ? ({ cause: "refused-publish", message } as const) : undefined;
    return { ...tryAgain(message), hindrance };
  }

  async #afterFailure(
    { worker, pod }: Publish,
    cause: string | undefined,
    published: Answer,
  ): Promise<Answer> {
    const blocks = this.#context.config.onFailure === "fail";
    if (!blocks) await worker.noteStarted(pod, "now");
    reportFailure(this.#context, pod, cause, blocks);
    return blocks ? tryAgain(`cannot prepare the volume: ${cause}`) : published;
  }

  #block(pod: VolumePod, problem: string): Answer {
    reportFailure(this.#context, pod, problem, true);
    return tryAgain(problem);
  }

  /** Nothing was forwarded, but a restarted kubelet also publishes what is mounted already. */
  #refuse({ id }: VolumePod, error: unknown, since: number): Answer {
    if (!(error instanceof PodUnreadable || error instanceof Refusal)) throw error;
    const { services, metrics } = this.#context;
    services.log.warn({ path: escapeName(id), cause: error.message }, "a publish was not forwarded");
    const hindrance = { cause: "refused-publish", message: error.message, since } as const;
    if (error instanceof Refusal) {
      metrics.published("failed-blocked");
      // The author of one pod must not be able to turn volready off for all.
      return { ...tryAgain(error.message), hindrance: error instanceof BadOverride ? undefined : hindrance };
    }
    metrics.published("pod-unreadable");
    return { ...ownAnswer(status.UNAVAILABLE, `cannot read the pod: ${error.message}`), hindrance };
  }
}
