// What a proxy does for its volumes between kubelet's calls.

import type { VolumePod } from "../../../core/records/record.ts";
import { reconcile } from "../../../core/workers/reconcile.ts";
import type { VolumeWorker } from "../../../core/workers/worker.ts";
import { proxyName } from "../../../platform/config/csi.ts";
import { hasPlaceholder } from "../../../platform/tree/mount-points.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import { type ProxyContext, podsOf, workerContextOf, workerOf } from "../context.ts";
import { status } from "../grpc.ts";
import { nodeMethods, unpublishRequest } from "../messages.ts";
import { askDriver, ownCall } from "../upstream.ts";
import { adoptUnknownMounts, installedAt, reportMissed } from "./missed.ts";
import { releaseLostStage } from "./stages.ts";

const reconcileEveryMs = 5000;
/** kubelet gives each of its calls as long. */
const callMs = 120_000;

export class Upkeep {
  readonly #context: ProxyContext;
  /** Present while kubelet's calls come to the proxy. Walks run only then, since an unpublish must be able to stop them. */
  #reached: AbortController | undefined;
  /** The volumes that are being reconciled. One whose driver or API server is slow delays no other. */
  readonly #busy = new Set<string>();
  #dueAt = 0;
  /** A mount can pass the daemon by only if kubelet asked for it before the attach. */
  #mayMissUntil = 0;
  #installedAt: Promise<number> | undefined;

  constructor(context: ProxyContext) {
    this.#context = context;
  }

  /** For each attach and reload. */
  start(): void {
    this.#reached ??= new AbortController();
    this.#dueAt = 0;
    this.#mayMissUntil = performance.now() + callMs;
  }

  /** Call it every second. */
  tick(): void {
    if (!this.#reached || performance.now() < this.#dueAt) return;
    this.#dueAt = performance.now() + reconcileEveryMs;
    this.#reconcileAll(this.#reached.signal).catch((error: unknown) => this.#logFailure(error));
  }

  /** Stops all work on this driver's targets. The records stay, though kubelet may now start any pod that is held. */
  async stop(): Promise<void> {
    this.#reached?.abort();
    this.#reached = undefined;
    const stop = (pod: VolumePod): Promise<void> => workerOf(this.#context, pod.volume.name).handBack(pod);
    await Promise.all(podsOf(this.#context).map(stop));
  }

  async #reconcileAll(signal: AbortSignal): Promise<void> {
    const { config, services } = this.#context;
    await services.records.load();
    if (config.driver) this.#installedAt ??= installedAt(this.#context);
    if (config.driver && performance.now() < this.#mayMissUntil) await adoptUnknownMounts(this.#context);
    for (const { name } of services.records.from(proxyName(config))) {
      if (this.#busy.has(name)) continue;
      this.#busy.add(name);
      const worker = workerOf(this.#context, name);
      reconcile(workerContextOf(this.#context), worker, signal)
        .then(async ({ missed, forgotten }) => {
          const installed = await this.#installedAt;
          const told =
            installed === undefined ? [] : missed.map((pod) => reportMissed(this.#context, pod, installed));
          await Promise.all([
            ...told,
            ...forgotten.map((pod) => this.#unpublish(pod)),
            this.#freeStage(worker),
          ]);
        })
        .catch((error: unknown) => this.#logFailure(error))
        .finally(() => this.#busy.delete(name));
    }
  }

  async #unpublish(pod: VolumePod): Promise<void> {
    const { config, services } = this.#context;
    const worker = workerOf(this.#context, pod.volume.name);
    await worker.stopWork(pod);
    const call = ownCall(nodeMethods.unpublish, unpublishRequest(pod.volume.name, pod.id), callMs);
    const { code } = (await askDriver(config.upstream, call)).status;
    if (code === status.OK) await worker.remove(pod);
    services.log.warn(
      { path: escapeName(pod.id), code: status[code] },
      "asked the driver to unpublish a volume whose pod was deleted while the daemon was away",
    );
  }

  /** A restarted kubelet stages again, and cannot make the directory while a placeholder is in its way. */
  async #freeStage(worker: VolumeWorker): Promise<void> {
    const { stage: lost, stageTurns } = worker.volume;
    if (!lost?.isRemounting || stageTurns.busy) return;
    await worker.inStageTurn(lost.path, async (stage) => {
      const call = ownCall(nodeMethods.unstage, Buffer.alloc(0), callMs);
      if (await hasPlaceholder(stage.mountPoint))
        await releaseLostStage(this.#context, call, worker.volume.name, stage);
    });
  }

  #logFailure(error: unknown): void {
    this.#context.services.log.error({ err: error }, "cannot reconcile the record of a volume");
  }
}
