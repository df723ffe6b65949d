// kubelet's calls, one at a time, as a script makes them. They go wherever the driver's socket leads.
import { status } from "../../../src/adapters/csi/grpc.ts";
import { driverName } from "../edges/api-server.ts";
import { encode, offersMountGroup, type Reply } from "../edges/driver.ts";
import { parentOf } from "../edges/kernel.ts";
import { directoryOf, stagingPath, targetOf } from "../kubelet.ts";
import type { Rig, ScriptPod } from "./rig.ts";
import { inWords } from "./transcript.ts";

export interface PublishFields {
  volumeId?: string;
  path?: string;
  group?: string;
  fsType?: string;
  flags?: string[];
  accessMode?: number;
  isBlock?: boolean;
  attributes?: Record<string, string>;
  /** kubelet does not start the pod after an OK, as if it had not heard that. */
  isUnheard?: boolean;
}

export class ScriptedKubelet {
  readonly #rig: Rig;

  constructor(rig: Rig) {
    this.#rig = rig;
  }

  /** Resolves with whether the answer was OK. Without `words`, the call is left out of the transcript. */
  async call(words: string, name: string, message: object | Buffer): Promise<boolean> {
    const { clock, transcript, daemon, driver, isAttached } = this.#rig;
    const request = Buffer.isBuffer(message) ? message : encode(name, message);
    const method = `/csi.v1.Node/${name}`;
    const done = words ? transcript.step(isAttached ? words : `${words}, past the daemon`) : () => {};
    const askedAt = clock.elapsed;
    const { code, details, response } = await new Promise<Reply>((resolve) =>
      isAttached
        ? daemon.serve(method, request, new AbortController().signal, resolve)
        : resolve(driver.answer(method, request)),
    );
    const seconds = Math.floor((clock.elapsed - askedAt) / 1000);
    const offer = name === "NodeGetCapabilities" && response && offersMountGroup(response);
    done(
      [status[code], offer && "with VOLUME_MOUNT_GROUP", seconds && `after ${seconds} s`, details]
        .filter(Boolean)
        .join(" "),
    );
    // Events follow the answer.
    await this.#rig.pass(0.03);
    return code === status.OK;
  }

  capabilities(): Promise<boolean> {
    return this.call("capabilities", "NodeGetCapabilities", {});
  }

  /** The stage is no news, so it is made silently. */
  stage(): void {
    const { kernel, setting } = this.#rig;
    if (!setting.stages || kernel.exists(parentOf(stagingPath))) return;
    kernel.makeDirectory(stagingPath);
    kernel.mountVolume(stagingPath);
  }

  async publish(pod: ScriptPod, fields: PublishFields = {}): Promise<boolean> {
    const { kernel, setting } = this.#rig;
    const { volumeId = "volume", path = targetOf(pod) } = fields;
    const staging = setting.stages ? stagingPath : "";
    const { group = `${pod.kind.fsGroup ?? ""}`, fsType = "xfs", flags, accessMode = 1, attributes } = fields;
    this.stage();
    kernel.makeDirectory(parentOf(path));
    kernel.files.set(`${parentOf(path)}/vol_data.json`, {
      text: JSON.stringify({ driverName, volumeHandle: volumeId }),
    });
    const capability = {
      mount: fields.isBlock ? undefined : { fsType, flags, group },
      accessMode: { mode: accessMode },
    };
    const request = { volumeId, path, staging, capability, attributes, readonly: pod.kind.readOnly };
    const words = `publish ${pod.name}${Object.keys(fields).length > 0 ? ` with ${inWords(fields)}` : ""}`;
    const isOk = await this.call(words, "NodePublishVolume", request);
    if (isOk && !fields.isUnheard) this.start(pod);
    return isOk;
  }

  start(pod: ScriptPod): void {
    this.#rig.kernel.makeDirectory(`${directoryOf(pod)}/containers`);
    this.#rig.noteRunning(pod);
  }

  /** After an OK the pod is gone. */
  async unpublish(pod: ScriptPod, { isSilent = false } = {}): Promise<void> {
    if (
      await this.call(isSilent ? "" : `unpublish ${pod.name}`, "NodeUnpublishVolume", {
        volumeId: "volume",
        path: targetOf(pod),
      })
    )
      this.forget(pod);
  }

  /** Publishes the pod, and unpublishes it that much later without waiting for the answer. */
  async overtake(pod: ScriptPod, seconds: number): Promise<void> {
    const publish = this.publish(pod);
    await this.#rig.pass(seconds);
    await Promise.all([this.unpublish(pod), publish]);
  }

  forget(pod: ScriptPod): void {
    this.#rig.kernel.remove(directoryOf(pod));
    this.#rig.api.remove(pod.name);
  }

  async unstage(): Promise<void> {
    if (await this.call("unstage", "NodeUnstageVolume", { volumeId: "volume", path: stagingPath }))
      this.#rig.kernel.remove(parentOf(stagingPath));
  }

  /** A new pod, published. */
  async run(traits?: Parameters<Rig["pod"]>[0], fields?: PublishFields): Promise<ScriptPod> {
    const pod = await this.#rig.pod(traits);
    await this.publish(pod, fields);
    return pod;
  }
}
