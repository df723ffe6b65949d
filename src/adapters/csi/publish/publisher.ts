// Publish and unpublish. After any status but a few, kubelet believes that nothing is mounted and never
// unpublishes. So wherever a mount may exist, the proxy itself fails only with ABORTED or UNAVAILABLE.
import { existsSync } from "node:fs";
import { dirname } from "node:path";
import type { JobResult } from "../../../core/jobs/job.ts";
import type { PodSpec } from "../../../core/workers/pod.ts";
import { PodUnreadable } from "../../../platform/kubernetes/pods.ts";
import { BadOverride } from "../../../platform/kubernetes/settings.ts";
import { Refusal } from "../../../platform/util/errors.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import { addCapabilities, driverSetsGroup, noCapabilities, withoutGroup } from "../capabilities.ts";
import type { ProxyContext } from "../context.ts";
import { status } from "../grpc.ts";
import {
  nodeMethods,
  type PublishRequest,
  readPublish,
  readVolumePath,
  unpublishRequest,
} from "../messages.ts";
import { labelsByMount, mapsMounts, type PublishPlan, planPublish } from "../plan.ts";
import {
  type Answer,
  askDriver,
  budgetMs,
  type Call,
  ownAnswer,
  ownCall,
  tryAgain,
  withinCall,
} from "../upstream.ts";
import { Attempt, caller } from "./attempt.ts";
import { endedUnstarted, hasStarted } from "./pod-state.ts";
import { isHeld, Records, type TargetRecord, targetFormat } from "./records.ts";
import { PublishReporter } from "./report.ts";
import { Stages } from "./stages.ts";
import { isMountPoint, whileStillInUse } from "./target.ts";

const podLookUpMs = 20_000;
const firstHoldMs = 30_000;
/** How long a pod waits for a bad attribute or annotation to be mended. */
const badValueMs = 30_000;
/** kubelet gives an unpublish as long. */
const unpublishMs = 120_000;
const forgottenEveryMs = 5000;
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

export class Publisher {
  readonly stages: Stages;
  readonly #context: ProxyContext;
  readonly #records: Records<TargetRecord>;
  readonly #reporter: PublishReporter;
  /** By target, until kubelet has heard the outcome. */
  readonly #attempts = new Map<string, Attempt>();
  /** By target: when its pod's first call came, until one is answered OK. */
  readonly #waitingSince = new Map<string, number>();
  /** By target: published volumes that needed nothing, so that publishing one again asks the API server nothing. */
  readonly #needNothing = new Map<string, string>();
  readonly #loaded: Promise<void>;
  #lastCapabilities: string | undefined;
  #lookForForgottenAt = 0;

  constructor(context: ProxyContext) {
    this.#context = context;
    this.#records = new Records(targetFormat, context);
    this.#loaded = this.#records.load();
    this.#reporter = new PublishReporter(context);
    this.stages = new Stages(context);
  }

  /** Tells the workers of the running pods, also those of an earlier daemon, and so takes up their sweeps. */
  async resumeSweeps(): Promise<void> {
    const { config, services } = this.#context;
    await this.#loaded;
    for (const record of this.#records.all()) {
      // An unpublish may have gone straight to the driver. kubelet then removed the directory above the target,
      // which is safe to look at even if the target hangs.
      if (!existsSync(dirname(record.target))) void this.#records.remove(record.target);
      else if (record.since !== undefined && this.#isAllowed(record.target)) {
        void services.workers.notePod(this.#specOf(record), record.state !== "published");
      }
    }
    if (mapsMounts(config) || labelsByMount(config)) await this.stages.findLimits();
  }

  /** Stops all work on this driver's targets, for when kubelet's calls no longer pass here. The records stay. */
  async stopWalks(): Promise<void> {
    const targets = [
      ...this.#records.all().map(({ target }) => target),
      ...this.#waitingSince.keys(),
      ...this.#needNothing.keys(),
    ];
    this.#needNothing.clear();
    await Promise.all([...new Set(targets)].map((target) => this.#stopWork(target)));
  }

  /**
   * Call it every second. If an earlier daemon died while it held a publish, kubelet may have forgotten the mount.
   * Once that pod is deleted, nobody else would unpublish it, and its disk could never move.
   */
  unpublishForgotten(): void {
    if (performance.now() < this.#lookForForgottenAt) return;
    this.#lookForForgottenAt = Number.POSITIVE_INFINITY;
    void this.#loaded
      .then(() => Promise.allSettled(this.#records.all().map((record) => this.#unpublishIfForgotten(record))))
      .then(() => {
        this.#lookForForgottenAt = performance.now() + forgottenEveryMs;
      });
  }

  /**
   * kubelet asks before each retry of a publish, and after a failure here it forgets that the volume may be
   * mounted (csiMountMgr.SetUpAt). So while a publish is held, a silent driver's last answer stands.
   */
  async capabilities(call: Call): Promise<Answer> {
    await this.#loaded;
    const { config } = this.#context;
    const answer = await addCapabilities(config, call);
    if (answer.response) this.#lastCapabilities = answer.response.toString("base64");
    const held = answer.response ? undefined : this.#records.all().find(isHeld);
    const lastHeard = held && (this.#lastCapabilities ?? held.capabilities);
    if (!lastHeard) return answer;
    return {
      status: { code: status.OK, details: "" },
      response: Buffer.from(lastHeard, "base64"),
    };
  }

  /** With `onlyPasses`, the volume is left to kubelet. */
  async publish(call: Call, onlyPasses: boolean): Promise<Answer> {
    const publish = readPublish(call.request);
    if (!publish) return ownAnswer(status.INVALID_ARGUMENT, "the publish request is no valid protobuf");
    await this.#loaded;
    const target = publish.targetPath;
    if (!this.#waitingSince.has(target)) this.#waitingSince.set(target, performance.now());
    // kubelet may delegate the group in one try and not in the next. Its own walk must not have ours behind it.
    const isOtherwise = onlyPasses || this.#records.get(target)?.mountGroup !== (publish.mount?.group ?? "");
    if (isOtherwise && this.#attempts.has(target))
      await withinCall(call, stopWalksMs, this.#stopWork(target));
    const earlier = this.#attempts.get(target);
    let answer: Answer;
    if (onlyPasses) answer = await this.#pass(call, target);
    else answer = await (earlier ? this.#retry(call, earlier) : this.#begin(call, publish));
    if (mayBeMounted(answer)) return answer;
    const { code, details } = answer.status;
    const record = this.#records.get(target);
    if (code !== status.OK && isHeld(record)) {
      return tryAgain(`the volume is mounted, but the driver now answers ${status[code]}: ${details}`);
    }
    this.#waitingSince.delete(target);
    // kubelet will send no unpublish.
    if (code !== status.OK && record?.state === "publishing") await this.#release(target);
    return answer;
  }

  async unpublish(call: Call): Promise<Answer> {
    await this.#loaded;
    const { config, services } = this.#context;
    const target = readVolumePath(call.request);
    const inUse = target && (await whileStillInUse(call, target, this.#release(target), services.log));
    return inUse || askDriver(config.upstream, call);
  }

  async #unpublishIfForgotten(record: TargetRecord): Promise<void> {
    const { target, volumeId, plan, state } = record;
    const { cluster, services } = this.#context;
    // Whatever this daemon has answered, kubelet remembers. A pod that was never read may be another node's.
    const mayBeForgotten = (): boolean =>
      this.#records.get(target) === record && !this.#waitingSince.has(target);
    if (!(state === "publishing" || isHeld(record)) || !plan.pod || !mayBeForgotten()) return;
    if (!(await endedUnstarted(cluster, target)) || !mayBeForgotten()) return;
    const call = ownCall(nodeMethods.unpublish, unpublishRequest(volumeId, target), unpublishMs);
    const { code } = (await this.unpublish(call)).status;
    if (code !== status.OK) await this.#records.put(record);
    services.log.warn(
      { path: escapeName(target), code: status[code] },
      "asked the driver to unpublish a volume whose pod was deleted while the daemon was away",
    );
  }

  async #pass(call: Call, target: string): Promise<Answer> {
    const stored = this.#records.get(target);
    const answer = await this.#forward(call, stored);
    if (answer.status.code !== status.OK || !stored) return answer;
    if (stored.state === "publishing" || isHeld(stored))
      await this.#records.update(target, { state: "published", since: Date.now(), capabilities: undefined });
    return answer;
  }

  async #begin(call: Call, publish: PublishRequest): Promise<Answer> {
    const { config, cluster } = this.#context;
    const startedAt = performance.now();
    const { targetPath: target, volumeId } = publish;
    const isLeftToDriver = await driverSetsGroup(config, call);
    if (typeof isLeftToDriver === "string") return noCapabilities(config, isLeftToDriver);
    const forwarded = isLeftToDriver ? call : withoutGroup(call);

    const mountGroup = publish.mount?.group ?? "";
    const asked = JSON.stringify([volumeId, mountGroup, publish.readOnly, isLeftToDriver]);
    const stored = this.#records.get(target);
    const wasMounted = await isMountPoint(target);
    // A view of the target's own goes with its mount, and the pod then starts anew.
    const known = stored?.volumeId === volumeId && (wasMounted || !stored.hasOwnView) ? stored : undefined;
    let view = known?.view ?? (await this.stages.viewAt(publish.stagingPath));
    let plan: PublishPlan | undefined;
    try {
      const timeUp = AbortSignal.timeout(budgetMs(call, podLookUpMs));
      const waitedMs = startedAt - (this.#waitingSince.get(target) ?? startedAt);
      const ignoresBadValues = waitedMs >= badValueMs && config.onFailure !== "fail";
      if (isLeftToDriver || this.#needNothing.get(target) === asked) plan = undefined;
      // This needs no API server.
      else if (known?.since !== undefined && known.mountGroup === mountGroup) plan = known.plan;
      else plan = await planPublish(publish, this.#context, timeUp, { view, ignoresBadValues });
    } catch (error) {
      return this.#refuse(target, error, startedAt);
    }
    if (!plan) return this.#onlyForward(forwarded, publish, asked);

    let failed: PodSpec["failed"];
    if (!wasMounted && known?.since === undefined) {
      const stage = await this.stages.beforePublish(call, publish, plan);
      if (stage.problem) return this.#turnAway(plan, stage.problem);
      ({ view, failed } = stage);
    }
    const record: TargetRecord = { state: "publishing", ...known, target, volumeId, mountGroup, plan, view };
    // kubelet may have started the pod while the daemon was away, even if the record says that it is held.
    const isRunning = wasMounted && record.since === undefined && (await hasStarted(cluster, target));
    if (isRunning) Object.assign(record, { state: "published", since: 0 });
    // It is written first, so that a daemon that dies during the driver's call does not take the pod for running.
    if (!stored) await this.#records.put(record);
    const answer = await this.#forward(forwarded, stored);
    if (answer.status.code !== status.OK) return answer;

    const state = record.since === undefined ? "held" : record.state;
    const written = this.#records.put({ ...record, state, capabilities: this.#lastCapabilities });
    const start = await this.stages.withinLimits(plan.start);
    const attempt = new Attempt(
      this.#context,
      plan,
      { ...this.#specOf(record), start, failed },
      isRunning === undefined && !stored,
    );
    this.#attempts.set(target, attempt);
    await written;
    return this.#report(call, attempt, answer);
  }

  async #onlyForward(
    call: Call,
    { targetPath: target, readOnly, mount }: PublishRequest,
    asked: string,
  ): Promise<Answer> {
    const { services, metrics } = this.#context;
    const answer = await this.#forward(call, this.#records.get(target));
    if (answer.status.code !== status.OK) return answer;
    this.#needNothing.set(target, asked);
    if (this.#records.get(target))
      await Promise.all([this.#records.remove(target), services.workers.removePod(target)]);
    const pod = { id: target, request: { path: target }, caller, bestEffort: true, runningSince: 0 };
    if (mount) void services.workers.notePod({ ...pod, users: readOnly ? [] : undefined });
    metrics.published("not-applicable");
    return answer;
  }

  #turnAway(plan: PublishPlan, problem: string): Answer {
    this.#reporter.failed(plan, { cause: problem }, true);
    return tryAgain(problem);
  }

  #isAllowed(target: string): boolean {
    try {
      return this.#context.services.allowedPaths.admit(target) !== undefined;
    } catch {
      return false;
    }
  }

  #specOf({ target, plan, since, view, hasOwnView }: TargetRecord): PodSpec {
    const { config, services } = this.#context;
    const { track: _, ...request } = plan.request;
    const records = this.#records;
    return {
      id: target,
      request,
      caller,
      ...(this.#isAllowed(target) && services.allowedPaths.admit(target)),
      bestEffort: config.onFailure === "continue",
      identity: plan.pod,
      users: plan.users,
      runningSince: since,
      start: plan.start,
      view,
      ownView: hasOwnView ? (view?.mapping?.group.shown ?? Number(request.group)) : undefined,
      beforeRemount: (intended) =>
        records.updateOrFail(target, { state: "remounting", view: intended, hasOwnView: true }),
      afterRemount: (shown, hasChanged) =>
        records.update(target, { state: "held", view: shown, hasOwnView: hasOwnView || hasChanged }),
      beforeEarlyStart: (startedAt) => {
        const state = isHeld(records.get(target)) ? "held" : "sweeping";
        return records.updateOrFail(target, { state, since: startedAt });
      },
      onSwept: (result) => {
        // A sweep that was cancelled is taken up by the next daemon.
        if (result.state === "cancelled") return;
        this.#reporter.sweepEnded(plan, result);
        if (records.get(target)?.state === "sweeping") void records.update(target, { state: "published" });
      },
    };
  }

  async #retry(call: Call, attempt: Attempt): Promise<Answer> {
    const answer = await askDriver(this.#context.config.upstream, withoutGroup(call));
    return answer.status.code === status.OK ? this.#report(call, attempt, answer) : answer;
  }

  /**
   * An earlier attempt that ended while it was replacing the target's mount may have left none. A driver that
   * answers from its own memory would then report a bare directory as published, so it is made to start afresh.
   */
  async #forward(call: Call, stored: TargetRecord | undefined): Promise<Answer> {
    const { upstream } = this.#context.config;
    if (stored?.state !== "remounting") return askDriver(upstream, call);
    const { target, volumeId } = stored;
    if (!(await isMountPoint(target))) {
      await askDriver(upstream, {
        ...call,
        method: nodeMethods.unpublish,
        request: unpublishRequest(volumeId, target),
      });
    }
    const answer = await askDriver(upstream, call);
    if (answer.status.code !== status.OK || (await isMountPoint(target))) return answer;
    return tryAgain("the target lost its mount, and the driver has not mounted it again");
  }

  async #report(call: Call, attempt: Attempt, published: Answer): Promise<Answer> {
    const { config, metrics } = this.#context;
    const { plan } = attempt;
    const { path } = plan.request;
    // kubelet shows progress, and notices a deleted pod, only between calls. It doubles its pause after each,
    // so the hold doubles too.
    const result = await withinCall(
      call,
      Math.max(firstHoldMs, Date.now() - attempt.createdAt),
      attempt.ready,
    );
    if (!result) {
      metrics.published("in-progress");
      return tryAgain(`still preparing the volume: ${attempt.describeProgress()}`);
    }

    if (this.#attempts.get(path) === attempt) this.#attempts.delete(path);
    attempt.ticket?.forget();
    const isOutOfSight = attempt.target?.is === "out-of-sight";
    if (isOutOfSight && plan.request.group !== undefined) {
      const hindrance = { cause: "mounts-out-of-sight", message: mountsOutOfSight } as const;
      return { ...this.#turnAway(plan, mountsOutOfSight), hindrance };
    }
    const asksWork = plan.request.label !== undefined || plan.request.track;
    const outcome: JobResult =
      isOutOfSight && asksWork ? { ...result, state: "failed", cause: mountsOutOfSight } : result;
    const blocks = outcome.state === "failed" && config.onFailure === "fail";
    if (outcome.state !== "cancelled" && !blocks) {
      await this.#letPodStart(attempt, outcome);
      return published;
    }
    if (attempt.ticket?.isViewInTheWay) await this.#takeBack(call, path);
    // An early start may be on record that never came about.
    if (!attempt.isRunning) await this.#records.update(path, { since: undefined });
    if (blocks) this.#reporter.failed(plan, outcome, true);
    const message = `${blocks ? "cannot prepare the volume" : "the volume is not prepared yet"}: ${outcome.cause}`;
    if (blocks || attempt.hasGivenWay) return tryAgain(message);
    return { ...tryAgain(message), hindrance: { cause: "refused-publish", message } };
  }

  /** A target keeps the view that it was mounted with, so the pod's next try must begin at the stage. */
  async #takeBack(call: Call, target: string): Promise<void> {
    const { config, services } = this.#context;
    const request = unpublishRequest(this.#records.get(target)?.volumeId ?? "", target);
    await services.workers.removePod(target);
    const answer = await askDriver(config.upstream, { ...call, method: nodeMethods.unpublish, request });
    if (answer.status.code === status.OK) await this.#records.remove(target);
  }

  async #letPodStart(attempt: Attempt, result: JobResult): Promise<void> {
    const { plan, target, ticket, isRunning } = attempt;
    const { path, group } = plan.request;
    const state = ticket?.isAhead ? "sweeping" : "published";
    await this.#records.update(path, { state, since: ticket?.since ?? Date.now(), capabilities: undefined });

    const record = this.#records.get(path);
    const since = isRunning ? undefined : this.#waitingSince.get(path);
    const waited = since && Math.round(performance.now() - since) / 1000;
    this.#reporter.podStarts(plan, target, result, waited, record?.view);
    const wasWalked = result.strategy === "walked" || result.strategy === "scanned";
    if (wasWalked && group !== undefined && target?.is === "open" && target.gid !== group) {
      this.#reporter.regrouped(
        plan,
        this.#records.all().filter(({ volumeId }) => volumeId === record?.volumeId),
      );
    }
  }

  /** Nothing was forwarded, but a restarted kubelet also publishes what is mounted already. */
  #refuse(target: string, error: unknown, since: number): Answer {
    if (!(error instanceof PodUnreadable || error instanceof Refusal)) throw error;
    const { services, metrics } = this.#context;
    services.log.warn({ path: escapeName(target), cause: error.message }, "a publish was not forwarded");
    const hindrance = { cause: "refused-publish", message: error.message, since } as const;
    if (error instanceof Refusal) {
      metrics.published("failed-blocked");
      // The author of one pod must not be able to turn volready off for all.
      return { ...tryAgain(error.message), hindrance: error instanceof BadOverride ? undefined : hindrance };
    }
    metrics.published("pod-unreadable");
    return { ...ownAnswer(status.UNAVAILABLE, `cannot read the pod: ${error.message}`), hindrance };
  }

  /** Resolves once no job has the target open. */
  async #stopWork(target: string): Promise<void> {
    const { workers, jobs } = this.#context.services;
    const attempt = this.#attempts.get(target);
    this.#attempts.delete(target);
    attempt?.stop();
    await Promise.all([workers.removePod(target), attempt && jobs.releasePath(target)]);
  }

  async #release(target: string): Promise<void> {
    const { services, volumes } = this.#context;
    this.#waitingSince.delete(target);
    this.#needNothing.delete(target);
    const removed = this.#records.remove(target);
    try {
      const released = Promise.all([
        this.#stopWork(target),
        services.jobs.releasePath(target),
        volumes.detach(target),
        removed,
      ]);
      services.log.debug({ path: escapeName(target) }, "letting go of the volume");
      await released;
      // The job may have put the volume on record before it ended.
      await volumes.detach(target);
    } catch (error) {
      services.log.error({ path: escapeName(target), err: error }, "cannot let go of a volume");
    }
  }
}
