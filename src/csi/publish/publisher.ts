// Publish and unpublish. After any status but a few, kubelet believes that nothing is mounted and never
// unpublishes. So wherever a mount may exist, the proxy itself fails only with ABORTED or UNAVAILABLE.
import { Metadata, status } from "@grpc/grpc-js";
import type { Job, JobResult } from "../../jobs/job.ts";
import { PodUnreadable } from "../../kubernetes/pods.ts";
import { mapsMounts, whyMountsCannotBeMapped } from "../../prepare/mapping.ts";
import { Refusal } from "../../util/errors.ts";
import { escapeName } from "../../util/escape.ts";
import { addCapabilities, driverSetsGroup, noCapabilities, withoutGroup } from "../capabilities.ts";
import type { ProxyContext } from "../context.ts";
import {
  nodeMethods,
  type PublishRequest,
  readPublish,
  readVolumePath,
  unpublishRequest,
} from "../messages.ts";
import { type PublishPlan, planPublish } from "../plan.ts";
import { type Answer, askDriver, budgetMs, type Call, ownAnswer, tryAgain, withinCall } from "../upstream.ts";
import { PublishJob, type PublishWork, publishKey } from "./job.ts";
import { isHeld, type TargetRecord, TargetRecords } from "./records.ts";
import { describeProgress, PublishReporter } from "./report.ts";
import { Sweeps } from "./sweeps.ts";
import { inspectTarget } from "./target.ts";

const podLookUpMs = 20_000;
const releaseMs = 60_000;
const firstHoldMs = 30_000;

const mountsOutOfSight =
  "the driver's mounts are in another mount namespace than volready's, so kubelet is left to set the group; " +
  "start volready in kubelet's mount namespace (on OpenShift, through kubensenter)";

export class Publisher {
  /** Why this proxy has handed its duty back to kubelet, if it has. */
  problem: string | undefined;
  readonly #context: ProxyContext;
  readonly #records: TargetRecords;
  readonly #reporter: PublishReporter;
  /** By target: when its pod's first call came, until one is answered OK. */
  readonly #waitingSince = new Map<string, number>();
  /** By target: published volumes that needed nothing, so that publishing one again asks the API server nothing. */
  readonly #needNothing = new Map<string, string>();
  readonly #sweeps: Sweeps;
  readonly #loaded: Promise<void>;
  #idmapProblem: Promise<string | undefined> | undefined;
  #lastCapabilities: string | undefined;

  constructor(context: ProxyContext) {
    const { config, services } = context;
    this.#context = context;
    this.#records = new TargetRecords(services.config.stateDir, config.driver ?? config.listen, services.log);
    this.#loaded = this.#records.load();
    this.#reporter = new PublishReporter(context);
    this.#sweeps = new Sweeps(context, this.#records, this.#reporter);
  }

  /** Takes up each unfinished sweep, also those of an earlier daemon. Never rejects. */
  async resumeSweeps(): Promise<void> {
    await this.#loaded;
    await this.#sweeps.resumeAll();
    if (mapsMounts(this.#context.config)) await this.#whyNoIdmap();
  }

  /** For when unpublishes no longer pass here: a sweep would keep the driver from unmounting. */
  pauseSweeps(): void {
    this.#sweeps.pauseAll();
  }

  /**
   * kubelet asks before each retry of a publish, and after a failure here it forgets that the volume may be
   * mounted (csiMountMgr.SetUpAt). So while a publish is held, a silent driver's last answer stands.
   */
  async capabilities(call: Call): Promise<Answer> {
    await this.#loaded;
    const { config } = this.#context;
    const answer = await (this.problem ? askDriver(config.upstream, call) : addCapabilities(config, call));
    if (answer.response) this.#lastCapabilities = answer.response.toString("base64");
    const held = answer.response ? undefined : this.#records.all().find(isHeld);
    const lastHeard = held && (this.#lastCapabilities ?? held.capabilities);
    if (!lastHeard) return answer;
    return {
      status: { code: status.OK, details: "", metadata: new Metadata() },
      response: Buffer.from(lastHeard, "base64"),
    };
  }

  async publish(call: Call): Promise<Answer> {
    const publish = readPublish(call.request);
    if (!publish) return ownAnswer(status.INVALID_ARGUMENT, "the publish request is no valid protobuf");
    await this.#loaded;
    const target = publish.targetPath;
    if (!this.#waitingSince.has(target)) this.#waitingSince.set(target, performance.now());
    const earlier = this.#context.services.jobs.withKey(publishKey(target));
    const answer = await (earlier ? this.#retry(call, earlier) : this.#begin(call, publish));
    const { code, details } = answer.status;
    const mayBeMounted = code === status.ABORTED || code === status.UNAVAILABLE;
    if (code !== status.OK && !mayBeMounted && isHeld(this.#records.get(target))) {
      return tryAgain(`the volume is mounted, but the driver now answers ${status[code]}: ${details}`);
    }
    // After these kubelet sends no unpublish, or the wait is over.
    if (!mayBeMounted) this.#waitingSince.delete(target);
    return answer;
  }

  async unpublish(call: Call): Promise<Answer> {
    await this.#loaded;
    const target = readVolumePath(call.request);
    const released = target && this.#release(target).then(() => true);
    if (released && !(await withinCall(call, releaseMs, released))) {
      // Only the driver's forced unmount can end a call that hangs on a dead server.
      this.#context.services.log.warn({ path: escapeName(target) }, "unpublishing a volume whose calls hang");
    }
    return askDriver(this.#context.config.upstream, call);
  }

  async #begin(call: Call, publish: PublishRequest): Promise<Answer> {
    const { config, metrics } = this.#context;
    const { targetPath: target, volumeId } = publish;
    const standsAside = await driverSetsGroup(config, call);
    if (typeof standsAside === "string") return noCapabilities(config, standsAside);

    const mountGroup = publish.mount?.group ?? "";
    const known = this.#records.get(target);
    const running =
      !isHeld(known) && known?.volumeId === volumeId && known.mountGroup === mountGroup ? known : undefined;
    const asked = JSON.stringify([volumeId, mountGroup, publish.readOnly, standsAside]);
    let plan: PublishPlan | undefined;
    try {
      const timeUp = AbortSignal.timeout(budgetMs(call, podLookUpMs));
      if (!standsAside && this.#needNothing.get(target) !== asked)
        plan = running ? planForRunningPod(running) : await planPublish(publish, this.#context, timeUp);
    } catch (error) {
      return this.#refuse(target, error);
    }

    const forwarded = standsAside ? call : withoutGroup(call);
    const answer = await (known?.state === "remounting"
      ? this.#publishAfterRemount(forwarded, known)
      : askDriver(config.upstream, forwarded));
    if (answer.status.code !== status.OK) return answer;
    if (!plan) {
      this.#needNothing.set(target, asked);
      if (known) await this.#records.remove(target);
      metrics.published("not-applicable");
      return answer;
    }

    const idmapUnavailable = plan.idmap !== "off" && (await this.#whyNoIdmap()) !== undefined;
    const { backgroundAfterSeconds, idmap, runAsUser, inUserNamespace } = plan;
    const held: TargetRecord = {
      target,
      volumeId,
      mountGroup,
      plan,
      state: "held",
      capabilities: this.#lastCapabilities,
    };
    const stored = running ? undefined : this.#records.put(held);
    const work: PublishWork = {
      plan,
      start: {
        backgroundAfterSeconds,
        idmap,
        idmapUnavailable,
        runAsUser,
        inUserNamespace,
        running: running && "republished",
      },
      leaveIfRight: running?.mapped || running?.state === "sweeping",
      beforeRemount: () => this.#records.noteRemount(target),
    };
    const job = this.#context.services.jobs.submit(new PublishJob(this.#context, work));
    await stored;
    return this.#report(call, job, answer);
  }

  async #retry(call: Call, job: Job): Promise<Answer> {
    const answer = await askDriver(this.#context.config.upstream, withoutGroup(call));
    return answer.status.code === status.OK ? this.#report(call, job, answer) : answer;
  }

  /**
   * An earlier attempt ended while it was replacing the target's mount, and may have left none. A driver that
   * answers from its own memory would then report a bare directory as published, so it is made to start afresh.
   */
  async #publishAfterRemount(call: Call, { target, volumeId }: TargetRecord): Promise<Answer> {
    const { config, services } = this.#context;
    const isMounted = (): Promise<boolean> =>
      inspectTarget(services, target, config.upstream).then(
        (found) => found.is === "open" && found.isMount,
        () => false,
      );
    if (!(await isMounted())) {
      await askDriver(config.upstream, {
        ...call,
        method: nodeMethods.unpublish,
        request: unpublishRequest(volumeId, target),
      });
    }
    const answer = await askDriver(config.upstream, call);
    if (answer.status.code !== status.OK || (await isMounted())) return answer;
    return tryAgain("the target lost its mount, and the driver has not mounted it again");
  }

  async #report(call: Call, job: Job, published: Answer): Promise<Answer> {
    const { config, services, metrics } = this.#context;
    // kubelet shows progress, and notices a deleted pod, only between calls. It doubles its pause after each,
    // so the hold doubles too.
    const result = await withinCall(call, Math.max(firstHoldMs, Date.now() - job.createdAt), job.ready);
    if (!result) {
      metrics.published("in-progress");
      return tryAgain(`still preparing the volume: ${describeProgress(job)}`);
    }

    services.jobs.forget(job);
    const { work, target } = job.spec as PublishJob;
    if (result.state === "cancelled") return tryAgain(`the volume is not prepared yet: ${result.cause}`);
    if (target?.is === "out-of-sight" && work.plan.request.group !== undefined) {
      this.problem = mountsOutOfSight;
      this.#reporter.failed(work.plan, { cause: mountsOutOfSight }, true);
      return tryAgain(mountsOutOfSight);
    }
    const outcome: JobResult =
      target?.is === "out-of-sight" ? { ...result, state: "failed", cause: mountsOutOfSight } : result;
    if (outcome.state === "failed" && config.onFailure === "fail") {
      this.#reporter.failed(work.plan, outcome, true);
      return tryAgain(`cannot prepare the volume: ${outcome.cause}`);
    }
    await this.#letPodStart(job, outcome);
    return published;
  }

  async #letPodStart(job: Job, result: JobResult): Promise<void> {
    const { work, target } = job.spec as PublishJob;
    const { plan, start } = work;
    const { path, group } = plan.request;
    const record = this.#records.get(path);
    const sweeps = result.state === "running";
    const state = sweeps || record?.state === "sweeping" ? "sweeping" : "published";
    const mapped =
      result.mapping !== undefined || (record?.mapped && result.whyNotFaster !== "mapping-failed");
    await this.#records.update(path, { state, mapped, capabilities: undefined });
    if (sweeps) this.#sweeps.follow(plan, job);

    const since = start.running ? undefined : this.#waitingSince.get(path);
    this.#reporter.podStarts(plan, target, result, since && Math.round(performance.now() - since) / 1000);
    const regrouped =
      result.strategy === "walked" && group !== undefined && target?.is === "open" && target.gid !== group;
    if (regrouped && record) this.#reporter.regrouped(plan, this.#records.ofVolume(record.volumeId));
  }

  /** Said once, so that it stands out in the log. */
  #whyNoIdmap(): Promise<string | undefined> {
    const { config, log } = this.#context.services;
    this.#idmapProblem ??= whyMountsCannotBeMapped(config.allowedPaths).then((refusal) => {
      if (refusal)
        log.warn({ cause: refusal.message }, "idmap is set but cannot work here, so publishes walk");
      return refusal?.message;
    });
    return this.#idmapProblem;
  }

  /** Nothing was forwarded, but a restarted kubelet also publishes what is mounted already. */
  #refuse(target: string, error: unknown): Answer {
    if (!(error instanceof PodUnreadable || error instanceof Refusal)) throw error;
    const { services, metrics } = this.#context;
    services.log.warn({ path: escapeName(target), cause: error.message }, "a publish was not forwarded");
    if (error instanceof Refusal) {
      metrics.published("failed-blocked");
      return tryAgain(error.message);
    }
    metrics.published("pod-unreadable");
    return ownAnswer(status.UNAVAILABLE, `cannot read the pod: ${error.message}`);
  }

  async #release(target: string): Promise<void> {
    const { services, volumes } = this.#context;
    this.#waitingSince.delete(target);
    this.#needNothing.delete(target);
    const removed = this.#records.remove(target);
    try {
      const released = Promise.all([services.jobs.releasePath(target), volumes.detach(target), removed]);
      services.log.debug({ path: escapeName(target) }, "letting go of the volume");
      await released;
      // The job may have put the volume on record before it ended.
      await volumes.detach(target);
    } catch (error) {
      services.log.error({ path: escapeName(target), err: error }, "cannot let go of a volume");
    }
  }
}

/** It needs no API server. The runtime relabels only when a container starts, so neither does this. */
function planForRunningPod({ plan }: TargetRecord): PublishPlan {
  return { ...plan, request: { ...plan.request, label: undefined } };
}
