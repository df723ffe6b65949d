// NodeStage and NodeUnstage. A volume's view is set on its stage, so that every target inherits it.
import { mkdir } from "node:fs/promises";
import protobuf from "protobufjs";
import type { PodStart, View } from "../../../core/prepare/model.ts";
import type { PodSpec } from "../../../core/workers/pod.ts";
import type { StageOutcome } from "../../../core/workers/workers.ts";
import { whyMountsCannotBeMapped, whyMountsStayPrivate } from "../../../platform/tree/remount.ts";
import { explanationOf } from "../../../platform/util/errors.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import { stage, withoutGroup } from "../capabilities.ts";
import type { ProxyContext } from "../context.ts";
import { status } from "../grpc.ts";
import {
  nodeMethods,
  type PublishRequest,
  readStage,
  readVolumePath,
  unpublishRequest,
} from "../messages.ts";
import { labelsByMount, mapsMounts, type PublishPlan, planStage } from "../plan.ts";
import { type Answer, askDriver, budgetMs, type Call, tryAgain } from "../upstream.ts";
import { caller } from "./attempt.ts";
import { Records, type StageRecord, stageFormat } from "./records.ts";
import { isMountPoint, whileStillInUse } from "./target.ts";

/** The publish looks for the pod again, so a stage does not wait long for it. */
const podLookUpMs = 3000;

/** NodePublishVolumeRequest's numbers for the fields of NodeStageVolumeRequest. A stage has secrets of its own. */
const stageFieldOf: Record<number, number> = { 1: 1, 2: 2, 3: 3, 5: 4, 8: 6 };

function stageRequestFor(publish: Buffer): Buffer {
  const reader = new protobuf.Reader(publish);
  const writer = protobuf.Writer.create();
  while (reader.pos < reader.len) {
    const tag = reader.uint32();
    const field = stageFieldOf[tag >>> 3];
    if (field === undefined) reader.skipType(tag & 7);
    else writer.uint32((field << 3) | (tag & 7)).bytes(reader.bytes());
  }
  return Buffer.from(writer.finish());
}

export class Stages {
  readonly #context: ProxyContext;
  readonly #records: Records<StageRecord>;
  readonly #loaded: Promise<void>;
  #limits: Promise<{ cannotMap: boolean; cannotLabel: boolean }> | undefined;

  constructor(context: ProxyContext) {
    this.#context = context;
    this.#records = new Records(stageFormat, context);
    this.#loaded = this.#records.load();
  }

  async viewAt(stagingPath: string): Promise<View | undefined> {
    await this.#loaded;
    return this.#records.get(stagingPath)?.view;
  }

  /** Leaves out of `start` what this process cannot do to a mount. That is logged once, so that it stands out. */
  async withinLimits(start: PodStart): Promise<PodStart> {
    const setsContext = start.context !== undefined && start.context !== "any";
    if (start.idmap === "off" && !setsContext) return start;
    const { cannotMap, cannotLabel } = await this.findLimits();
    return {
      ...start,
      idmapUnavailable: cannotMap,
      context: setsContext && cannotLabel ? undefined : start.context,
    };
  }

  findLimits(): Promise<{ cannotMap: boolean; cannotLabel: boolean }> {
    const { config, services } = this.#context;
    const { allowedPaths } = services.config;
    const find = async () => {
      const [ofMapping, ofLabel] = await Promise.all([
        whyMountsCannotBeMapped(allowedPaths),
        whyMountsStayPrivate(allowedPaths),
      ]);
      if (ofMapping && mapsMounts(config))
        services.log.warn(
          { cause: ofMapping.message },
          "idmap is set but cannot work here, so publishes walk",
        );
      if (ofLabel && labelsByMount(config))
        services.log.warn(
          { cause: ofLabel.message },
          "labelBy: mount cannot work here, so files are labelled one by one",
        );
      return { cannotMap: ofMapping !== undefined, cannotLabel: ofLabel !== undefined };
    };
    this.#limits ??= find();
    return this.#limits;
  }

  /** Whatever fails here, the volume ends as the driver staged it. */
  async stage(call: Call): Promise<Answer> {
    const { config, services } = this.#context;
    const request = readStage(call.request);
    const stageAgain = (): Promise<Answer> => stage(config, call);
    const answer = await stageAgain();
    if (!request?.mount || answer.status.code !== status.OK) return answer;

    const timeUp = AbortSignal.timeout(budgetMs(call, podLookUpMs));
    const plan = await planStage(request, this.#context, timeUp).catch((error: unknown) => {
      services.log.debug(
        { path: escapeName(request.stagingPath), cause: explanationOf(error) },
        "the stage's view is left to the publish",
      );
    });
    if (plan) await this.#setView(call, request, plan, stageAgain, false);
    return (await this.#mend(call, request, stageAgain)) ? answer : tryAgain(lostMount);
  }

  /** Makes the stage fit a pod that is about to be published, or says why the pod must wait. */
  async beforePublish(call: Call, publish: PublishRequest, plan: PublishPlan): Promise<StageOutcome> {
    const { start } = plan;
    const view = await this.viewAt(publish.stagingPath);
    const wantsView = start.idmap !== "off" || (start.context ?? "any") !== "any";
    if (!publish.stagingPath || (!wantsView && !view)) return { view: undefined, failed: [] };
    // kubelet does not stage again while a pod waits for the volume, so the request is made from the publish.
    const stageAgain = (): Promise<Answer> =>
      askDriver(this.#context.config.upstream, {
        ...call,
        method: nodeMethods.stage,
        request: stageRequestFor(withoutGroup(call).request),
      });
    const outcome = await this.#setView(call, publish, plan, stageAgain, true);
    return (await this.#mend(call, publish, stageAgain)) ? outcome : { ...outcome, problem: lostMount };
  }

  async unstage(call: Call): Promise<Answer> {
    const { config, services } = this.#context;
    const path = readVolumePath(call.request);
    await this.#loaded;
    const inUse = path && (await whileStillInUse(call, path, services.jobs.releasePath(path), services.log));
    if (inUse) return inUse;
    const answer = await askDriver(config.upstream, call);
    if (path && answer.status.code === status.OK && this.#records.get(path)) await this.#records.remove(path);
    return answer;
  }

  async #setView(
    call: Call,
    request: PublishRequest,
    plan: PublishPlan,
    stageAgain: () => Promise<Answer>,
    isForPublish: boolean,
  ): Promise<StageOutcome> {
    const { stagingPath: target } = request;
    const { track: _, ...wishes } = plan.request;
    const spec: PodSpec = {
      id: request.targetPath,
      request: { ...wishes, path: target },
      caller,
      bestEffort: true,
      identity: plan.pod,
      users: plan.users,
      start: await this.withinLimits(plan.start),
      beforeRemount: (view) => this.#records.putOrFail({ target, state: "remounting", view }),
      afterRemount: (view) => this.#records.put({ target, state: "staged", view }),
    };
    await this.#mend(call, request, stageAgain);
    return this.#context.services.workers.setView(spec, () => this.#records.get(target)?.view, isForPublish);
  }

  /**
   * A change of view that was cut short may have left no mount. A driver that answers from its own memory would
   * then publish a bare directory, so it is made to start afresh. Returns whether the stage is now mounted.
   */
  async #mend(
    call: Call,
    { stagingPath, volumeId }: PublishRequest,
    stageAgain: () => Promise<Answer>,
  ): Promise<boolean> {
    const { config, services } = this.#context;
    await this.#loaded;
    return services.workers.inStageTurn(stagingPath, async () => {
      if (this.#records.get(stagingPath)?.state !== "remounting") return true;
      if (!(await isMountPoint(stagingPath))) {
        await askDriver(config.upstream, {
          ...call,
          method: nodeMethods.unstage,
          request: unpublishRequest(volumeId, stagingPath),
        });
        await mkdir(stagingPath, { recursive: true, mode: 0o750 }).catch(() => {});
        await stageAgain();
        if (!(await isMountPoint(stagingPath))) return false;
      }
      await this.#records.update(stagingPath, { state: "staged" });
      return true;
    });
  }
}

const lostMount = "the volume's stage lost its mount, and the driver has not mounted it again";
