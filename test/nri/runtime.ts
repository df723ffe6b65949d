// A stand-in for the runtime's side of NRI, so that it can misbehave. It shares no code with the plugin.
// test/kubelet has a real containerd.
import { once } from "node:events";
import { rmSync } from "node:fs";
import { createServer, type Server, type Socket } from "node:net";
import protobuf from "protobufjs";
import { until } from "../support/run.ts";

const { root } = protobuf.parse(`
  syntax = "proto3";
  message Request { string service = 1; string method = 2; bytes payload = 3; int64 timeout_nano = 4; }
  message Response { Status status = 1; bytes payload = 2; }
  message Status { int32 code = 1; string message = 2; }
  message Configure { string runtime_name = 2; string runtime_version = 3; }
  message Synchronize { repeated Pod pods = 1; repeated Container containers = 2; bool more = 3; }
  message StateChange { int32 event = 1; Pod pod = 2; }
  message Call { Pod pod = 1; Container container = 2; }
  message Pod { string id = 1; string name = 2; string uid = 3; string namespace = 4; map<string, string> annotations = 6; }
  message Container { string pod_sandbox_id = 2; string name = 3; int32 state = 4; repeated string env = 8; repeated Mount mounts = 9; User user = 21; }
  message User { uint32 uid = 1; uint32 gid = 2; repeated uint32 additional_gids = 3; }
  message Mount { string destination = 1; string type = 2; string source = 3; }
`);
const encode = (type: string, message: object) => Buffer.from(root.lookupType(type).encode(message).finish());

export const containerStates = { running: 3, stopped: 4 };

export function words(...values: number[]): Buffer {
  const bytes = Buffer.alloc(4 * values.length);
  for (const [at, value] of values.entries()) bytes.writeUInt32BE(value, 4 * at);
  return bytes;
}
export const outerFrame = (connection: number, piece: Buffer) =>
  Buffer.concat([words(connection, piece.length), piece]);
export const ttrpcFrame = (stream: number, type: number, body: Buffer) =>
  Buffer.concat([words(body.length, stream), Buffer.from([type, 0]), body]);
export const requestBody = (method: string, payload: Buffer) =>
  encode("Request", { service: "nri.pkg.api.v1alpha1.Plugin", method, payload, timeoutNano: 2e9 });

/** `code` is absent if the connection closed before an answer came. */
export interface Answer {
  code?: number;
  message?: string;
}

export class Runtime {
  /** What the next Synchronize lists, one call for each part. */
  listing: () => { pods: object[]; containers: object[] }[] = () => [{ pods: [], containers: [] }];
  /** The most bytes of a ttrpc frame in one outer frame. */
  pieceBytes = 4096;
  /** How often a plugin has been taken on. */
  registrations = 0;
  #server?: Server;
  #socket?: Socket;
  #stream = 1;
  #isReady = false;
  readonly #waiting = new Map<number, (answer: Answer) => void>();

  constructor(readonly path: string) {}

  async listen(): Promise<void> {
    rmSync(this.path, { force: true });
    this.#server = createServer((socket) => this.#accept(socket));
    await once(this.#server.listen(this.path), "listening");
  }

  close(): void {
    this.#isReady = false;
    this.#server?.close();
    this.#socket?.destroy();
  }

  async connected(atLeast = 1): Promise<void> {
    await until("the plugin is connected", () => this.#isReady && this.registrations >= atLeast);
  }

  write(bytes: Buffer): void {
    this.#socket?.write(bytes);
  }

  call(method: string, message: object): Promise<Answer> {
    const stream = this.#stream;
    this.#stream += 2;
    const payload = encode(root.lookup(method) ? method : "Call", message);
    const frame = ttrpcFrame(stream, 1, requestBody(method, payload));
    const pieces: Buffer[] = [];
    for (let at = 0; at < frame.length; at += this.pieceBytes) {
      pieces.push(outerFrame(1, frame.subarray(at, at + this.pieceBytes)));
    }
    if (!this.#socket?.writable) return Promise.resolve({});
    this.write(Buffer.concat(pieces));
    return new Promise((resolve) => this.#waiting.set(stream, resolve));
  }

  #accept(socket: Socket): void {
    this.#socket = socket;
    let bytes = Buffer.alloc(0);
    socket.on("error", () => {});
    socket.on("close", () => {
      if (this.#socket === socket) this.#isReady = false;
      for (const settle of this.#waiting.values()) settle({});
      this.#waiting.clear();
    });
    // The plugin sends each ttrpc frame in one outer frame.
    socket.on("data", (chunk) => {
      bytes = Buffer.concat([bytes, chunk]);
      while (bytes.length >= 8 && bytes.length >= 8 + bytes.readUInt32BE(4)) {
        const end = 8 + bytes.readUInt32BE(4);
        const [connection, stream, body] = [
          bytes.readUInt32BE(0),
          bytes.readUInt32BE(12),
          bytes.subarray(18, end),
        ];
        bytes = bytes.subarray(end);
        if (connection === 2) {
          void this.#takeOn(stream);
        } else {
          const { status } = root.lookupType("Response").decode(body).toJSON();
          this.#waiting.get(stream)?.({ code: status?.code ?? 0, message: status?.message });
          this.#waiting.delete(stream);
        }
      }
    });
  }

  async #takeOn(stream: number): Promise<void> {
    this.write(outerFrame(2, ttrpcFrame(stream, 2, Buffer.alloc(0))));
    await this.call("Configure", { runtimeName: "stand-in", runtimeVersion: "1" });
    const parts = this.listing();
    for (const [at, part] of parts.entries())
      await this.call("Synchronize", { ...part, more: at < parts.length - 1 });
    this.registrations++;
    this.#isReady = true;
  }
}
