// A small CSI node driver. A volume's ID is a directory, which it bind-mounts. profiles.ts gives it other habits.
import { execFile } from "node:child_process";
import { mkdir, readFile, rm, rmdir, statfs } from "node:fs/promises";
import { promisify } from "node:util";
import { type handleUnaryCall, type Metadata, Server, ServerCredentials, status } from "@grpc/grpc-js";
import { asIs, decode, encode, type Message, type MethodName, methods } from "./protocol.ts";

const run = promisify(execFile);

export interface ReceivedCall {
  method: MethodName;
  bytes: Buffer;
  metadata: Metadata;
  deadline: number;
}

export const isMounted = async (path: string): Promise<boolean> =>
  (await readFile("/proc/self/mounts", "utf8")).includes(` ${path} `);

export class Driver {
  readonly server = new Server();
  readonly calls: ReceivedCall[] = [];
  capabilities = [2];
  afterStop?: (socket: string) => void;
  #socket?: string;
  /** A test may replace any of these. What one throws becomes the status. */
  readonly handlers: Partial<Record<MethodName, (request: Message) => Message>> = {
    info: () => ({ nodeId: "guest" }),
    capabilities: () => ({ capabilities: this.capabilities.map((type) => ({ rpc: { type } })) }),
    // Unlike most drivers it mounts read-only volumes writable, so that a wrong write would show.
    async publish({ volumeId, targetPath }) {
      await mkdir(targetPath, { recursive: true });
      if (!(await isMounted(targetPath))) await run("mount", ["--bind", volumeId, targetPath]);
    },
    // Not lazy: it fails while anything holds the mount.
    async unpublish({ path }) {
      if (await isMounted(path)) await run("umount", ["-c", path]);
      await rmdir(path).catch(() => {});
    },
    async stats({ path }) {
      const { bsize, blocks, bfree, bavail, files, ffree } = await statfs(path);
      return {
        usage: [
          { unit: 1, total: blocks * bsize, used: (blocks - bfree) * bsize, available: bavail * bsize },
          { unit: 2, total: files, used: files - ffree, available: ffree },
        ],
        condition: { message: "healthy" },
      };
    },
  };

  constructor() {
    for (const [name, { path }] of Object.entries(methods)) {
      this.server.register(path, this.#serve(name as MethodName), asIs, asIs, "unary");
    }
  }

  async listen(socket: string): Promise<this> {
    this.#socket = socket;
    await rm(socket, { force: true });
    await promisify(this.server.bindAsync).call(
      this.server,
      `unix:${socket}`,
      ServerCredentials.createInsecure(),
    );
    return this;
  }

  callsOf(method: MethodName): ReceivedCall[] {
    return this.calls.filter((call) => call.method === method);
  }

  stop(): void {
    this.server.forceShutdown();
    if (this.#socket) this.afterStop?.(this.#socket);
    this.#socket = undefined;
  }

  #serve(method: MethodName): handleUnaryCall<Buffer, Buffer> {
    return async (call, done) => {
      const { request: bytes, metadata } = call;
      this.calls.push({ method, bytes, metadata, deadline: Number(call.getDeadline()) });
      const handler = this.handlers[method];
      if (!handler) return done({ code: status.UNIMPLEMENTED, details: "not in this driver" });
      try {
        const response = await handler(decode(methods[method].request, bytes));
        done(null, encode(methods[method].response, response ?? {}));
      } catch (error) {
        if (!(error instanceof Error)) return done(error as Message);
        done({ code: status.INTERNAL, details: error.message });
      }
    };
  }
}
