// One disk that is plugged into whichever guest Kubernetes attaches it to. It does the work of a cloud and of
// external-attacher. QEMU locks the image, so two guests can never have it at once.
import { once } from "node:events";
import { connect } from "node:net";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import type { StorageV1Api, V1VolumeAttachment } from "@kubernetes/client-node";
import type { Scratch } from "../support/scratch.ts";

/** A node has two disks of its own. */
export const device = "/dev/vdc";
const finalizer = "test/attacher";

/** Runs commands on a guest's QMP socket, and waits for `event` if one is named. */
async function askQemu(monitor: string, commands: object[], event?: string): Promise<void> {
  const socket = connect(monitor);
  await once(socket, "connect");
  const all = [{ execute: "qmp_capabilities" }, ...commands];
  socket.write(all.map((command) => JSON.stringify(command)).join("\n"));
  let answers = 0;
  try {
    for await (const line of createInterface(socket)) {
      const message = JSON.parse(line);
      if (message.error) throw new Error(`QEMU says: ${message.error.desc}`);
      if (event ? message.event === event : message.return && ++answers === all.length) return;
    }
    throw new Error("QEMU has hung up");
  } finally {
    socket.destroy();
  }
}

export class MovingDisk {
  /** By node, the QMP socket of each guest that has power. */
  readonly monitors = new Map<string, string>();
  /** The nodes that it was plugged into, in order. */
  readonly history: string[] = [];
  readonly failures: string[] = [];
  readonly #image: string;
  readonly #storage: StorageV1Api;
  #holder: string | undefined;

  constructor(scratch: Scratch, storage: StorageV1Api, image: string) {
    this.#image = image;
    this.#storage = storage;
    let isOver = false;
    scratch.defer(() => {
      isOver = true;
    });
    void (async () => {
      for (; !isOver; await sleep(1000))
        await this.#follow().catch((error) => this.failures.push(error.message));
    })();
  }

  async #follow(): Promise<void> {
    for (const attachment of (await this.#storage.listVolumeAttachment()).items) {
      if (attachment.metadata.deletionTimestamp) await this.#detach(attachment);
      else if (!attachment.status?.attached) await this.#attach(attachment);
    }
  }

  async #attach({ metadata: { name }, spec: { nodeName } }: V1VolumeAttachment): Promise<void> {
    await this.#storage.patchVolumeAttachment({
      name,
      body: [{ op: "add", path: "/metadata/finalizers", value: [finalizer] }],
    });
    if (this.#holder !== nodeName) {
      const file = { driver: "file", filename: this.#image };
      await askQemu(this.monitors.get(nodeName), [
        {
          execute: "blockdev-add",
          arguments: { driver: "raw", "node-name": "moving", file, cache: { "no-flush": true } },
        },
        { execute: "device_add", arguments: { driver: "virtio-blk-pci", id: "disk", drive: "moving" } },
      ]);
      this.#holder = nodeName;
      this.history.push(nodeName);
    }
    await this.#storage.patchVolumeAttachmentStatus({
      name,
      body: [{ op: "add", path: "/status", value: { attached: true } }],
    });
  }

  async #detach({ metadata: { name }, spec: { nodeName } }: V1VolumeAttachment): Promise<void> {
    const monitor = this.#holder === nodeName && this.monitors.get(nodeName);
    if (monitor) {
      await askQemu(monitor, [{ execute: "device_del", arguments: { id: "disk" } }], "DEVICE_DELETED");
      // QEMU lets go of the drive a moment after the event.
      await sleep(1000);
      await askQemu(monitor, [{ execute: "blockdev-del", arguments: { "node-name": "moving" } }]);
    }
    this.#holder = undefined;
    await this.#storage.patchVolumeAttachment({
      name,
      body: [{ op: "remove", path: "/metadata/finalizers" }],
    });
  }
}
