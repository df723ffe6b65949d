// A CSI driver, and the messages that kubelet sends it. They are encoded from the specification's field numbers.
import protobuf from "protobufjs";
import type { Setting } from "../history.ts";
import type { Kernel } from "./kernel.ts";

const { root } = protobuf.parse(`
  syntax = "proto3";
  message NodeStageVolume { string volume_id = 1; string staging = 3; Capability capability = 4; }
  message NodePublishVolume {
    string volume_id = 1; string staging = 3; string path = 4; Capability capability = 5; bool readonly = 6;
    map<string, string> attributes = 8;
  }
  message NodeUnpublishVolume { string volume_id = 1; string path = 2; }
  message NodeUnstageVolume { string volume_id = 1; string path = 2; }
  message NodeGetCapabilities {}
  message Capability { Mount mount = 2; AccessMode access_mode = 3; }
  message Mount { string fs_type = 1; repeated string flags = 2; string group = 3; }
  message AccessMode { int32 mode = 1; }
  message Capabilities { repeated Service capabilities = 1; }
  message Service { Rpc rpc = 1; }
  message Rpc { int32 type = 1; }
`);
const types = Object.fromEntries(root.nestedArray.map((type) => [type.name, type as protobuf.Type]));

export const codes = { ok: 0, cancelled: 1, unimplemented: 12, internal: 13, unavailable: 14 };
const [stageUnstage, volumeMountGroup] = [1, 6];

export interface Reply {
  code: number;
  details?: string;
  response?: Buffer;
}

export const encode = (name: string, message: object): Buffer =>
  types[name].encode(message).finish() as Buffer;

export const decode = (name: string, bytes: Buffer) => types[name]?.decode(bytes);

export const offersMountGroup = (response: Buffer): boolean =>
  types.Capabilities.decode(response).capabilities.some(({ rpc }) => rpc.type === volumeMountGroup);

const done: Reply = { code: codes.ok, response: Buffer.alloc(0) };
const failed: Reply = { code: codes.internal };

export class Driver {
  isUp = true;
  /** Set where the daemon can see its process. */
  pid: number | undefined;
  readonly #kernel: Kernel;
  readonly #setting: Setting;
  /** The paths that it has mounted since it started. */
  readonly #remembered = new Set<string>();

  constructor(kernel: Kernel, setting: Setting) {
    this.#kernel = kernel;
    this.#setting = setting;
  }

  restart(): void {
    this.#remembered.clear();
  }

  answer(method: string, bytes: Buffer): Reply {
    if (!this.isUp) return { code: codes.unavailable };
    const name = method.slice(method.lastIndexOf("/") + 1);
    const request = decode(name, bytes);
    switch (name) {
      case "NodeGetCapabilities": {
        const capabilities = this.#setting.stages ? [{ rpc: { type: stageUnstage } }] : [];
        return { code: codes.ok, response: encode("Capabilities", { capabilities }) };
      }
      case "NodeStageVolume":
        return this.#mount(request.staging, "", false);
      case "NodePublishVolume":
        return this.#mount(request.path, request.staging, request.readonly);
      case "NodeUnpublishVolume":
      case "NodeUnstageVolume":
        return this.#unmount(request.path, name === "NodeUnpublishVolume");
      default:
        return { code: codes.unimplemented };
    }
  }

  /** It binds whatever the staging path shows, as drivers do. */
  #mount(path: string, staging: string, isReadOnly: boolean): Reply {
    const kernel = this.#kernel;
    const trustsItself = this.#setting.driverRemembers && this.#remembered.has(path);
    if (trustsItself || kernel.mounts.has(path)) return done;
    if (kernel.files.has(path) || (staging && !kernel.directories.has(staging))) return failed;
    kernel.makeDirectory(path);
    if (staging) kernel.attach(path, { ...kernel.mounts.get(staging), isReadOnly });
    else kernel.mountVolume(path, isReadOnly);
    this.#remembered.add(path);
    return done;
  }

  #unmount(path: string, removesDirectory: boolean): Reply {
    if (this.#kernel.isBusy(path)) return failed;
    this.#kernel.mounts.delete(path);
    this.#remembered.delete(path);
    if (removesDirectory) this.#kernel.remove(path);
    return done;
  }
}
