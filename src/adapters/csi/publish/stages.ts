// A volume's view is set on its stage before the first target is bound to it, so that every target inherits it.
// NodeStage names no pod, so that is done within the pod's NodePublish.

import { mkdir, rmdir } from "node:fs/promises";
import protobuf from "protobufjs";
import type { PodStart } from "../../../core/prepare/model.ts";
import type { Stage, VolumePod } from "../../../core/records/record.ts";
import type { VolumeWorker } from "../../../core/workers/worker.ts";
import {
  hasPlaceholder,
  isMountPoint,
  mendMount,
  mountAtOrBelow,
  removePlaceholder,
  removeTraces,
} from "../../../platform/tree/mount-points.ts";
import { whyMountsCannotBeMapped, whyMountsStayPrivate } from "../../../platform/tree/remount.ts";
import { withoutGroup } from "../capabilities.ts";
import { type ProxyContext, workerOf } from "../context.ts";
import { status } from "../grpc.ts";
import { nodeMethods, type PublishRequest, readVolume, unpublishRequest } from "../messages.ts";
import { labelsByMount, mapsMounts } from "../plan.ts";
import { type Answer, askDriver, type Call } from "../upstream.ts";
import { whileStillInUse } from "./target.ts";

/** NodeStageVolumeRequest's numbers for the fields of NodePublishVolumeRequest. */
const stageFieldOf: Record<number, number> = { 1: 1, 2: 2, 3: 3, 5: 4, 7: 5, 8: 6 };

/** No secret is ever stored, so those of the publish stand in for the stage's. Most classes give both the same. */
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

export const lostStage = "the volume's stage lost its mount, and the driver has not mounted it again";

/** A driver that answers from its own memory must forget a lost stage before the placeholder goes. */
export async function releaseLostStage(
  { config }: ProxyContext,
  call: Call,
  volumeId: string,
  { path, mountPoint }: Stage,
): Promise<void> {
  const request = unpublishRequest(volumeId, path);
  await askDriver(config.upstream, { ...call, method: nodeMethods.unstage, request });
  await removePlaceholder(mountPoint);
}

export class Stages {
  readonly #context: ProxyContext;
  #limits: Promise<{ cannotMap: boolean; cannotLabel: boolean }> | undefined;

  constructor(context: ProxyContext) {
    this.#context = context;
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

  /**
   * Makes the stage fit a pod that is about to be published. Resolves with the reason if the pod must wait. `hold` is
   * called in the stage's turn, so that of several pods which come at once, the first finds the stage free.
   */
  async fit(
    call: Call,
    publish: PublishRequest,
    pod: VolumePod,
    hold: () => Promise<void>,
  ): Promise<string | undefined> {
    const { stagingPath, volumeId } = publish;
    const worker = workerOf(this.#context, volumeId);
    const { idmap = "off", context = "any" } = pod.plan.start ?? {};
    if (!stagingPath || (idmap === "off" && context === "any" && !worker.volume.stage))
      return void (await hold());
    const problem = await worker.inStageTurn(stagingPath, async (stage) => {
      await hold();
      const mountPoint = await mountAtOrBelow(stagingPath);
      return mountPoint && worker.fitStage(pod, Object.assign(stage, { mountPoint }));
    });
    return (await this.mend(call, publish, worker)) ? problem : lostStage;
  }

  /**
   * A change of view that was cut short may have left no mount. kubelet does not stage again while a pod waits for
   * the volume, so the driver is asked here. Resolves with false if the stage is still lost.
   */
  async mend(call: Call, { stagingPath, volumeId }: PublishRequest, worker: VolumeWorker): Promise<boolean> {
    const { config } = this.#context;
    if (!stagingPath) return true;
    return worker.inStageTurn(stagingPath, async (stage) => {
      // A full state directory may have kept the change off the record.
      if (!stage.isRemounting && !(labelsByMount(config) && (await hasPlaceholder(stagingPath)))) return true;
      await worker.noteStage(stage, { isRemounting: true });
      if ((await mendMount(stage.mountPoint)) === "lost") {
        await releaseLostStage(this.#context, call, volumeId, stage);
        const request = stageRequestFor(withoutGroup(call).request);
        const restage = async (): Promise<boolean> => {
          await askDriver(config.upstream, { ...call, method: nodeMethods.stage, request });
          return isMountPoint(stage.mountPoint);
        };
        // A crash would leave the directory bare, so it is made only for a driver that does not make it.
        const makeDirectory = () => mkdir(stagingPath, { recursive: true, mode: 0o750 }).catch(() => {});
        if (!(await restage()) && !(await makeDirectory().then(restage))) {
          await rmdir(stage.mountPoint).catch(() => {});
          return false;
        }
      }
      await worker.noteStage(stage);
      return true;
    });
  }

  async unstage(call: Call): Promise<Answer> {
    const { config, services } = this.#context;
    const { volumeId, path } = readVolume(call.request) ?? {};
    if (!volumeId || !path) return askDriver(config.upstream, call);
    await services.records.load();
    const worker = workerOf(this.#context, volumeId);
    // This comes before the turn, since it ends the task that may have that.
    const inUse = await whileStillInUse(call, path, services.jobs.releasePath(path), services.log);
    return worker.inStageTurn(path, async (stage) => {
      await removeTraces(stage.mountPoint);
      const answer = inUse ?? (await askDriver(config.upstream, call));
      if (answer.status.code === status.OK) await worker.noteStage(undefined);
      return answer;
    });
  }
}
