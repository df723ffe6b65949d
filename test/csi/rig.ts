// The real daemon between a stand-in for kubelet and the test driver, all on scratch sockets.
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { Client, credentials, Metadata, status } from "@grpc/grpc-js";
import { type DaemonOptions, metricValue, startDaemon } from "../support/daemon.ts";
import type { Scratch } from "../support/scratch.ts";
import { Driver } from "./driver.ts";
import { asIs, decode, encode, type Message, type MethodName, methods } from "./protocol.ts";

export interface CallOptions {
  timeoutMs?: number;
  metadata?: Metadata;
}

export interface Reply {
  code: string;
  details: string;
  bytes?: Buffer;
  headers?: Metadata;
  trailers: Metadata;
}

export const connect = (socket: string): Client =>
  new Client(`unix:${socket}`, credentials.createInsecure(), { "grpc.use_local_subchannel_pool": 1 });

export function callRaw(
  socket: string,
  path: string,
  request: Buffer,
  options: CallOptions = {},
): Promise<Reply> {
  const { timeoutMs = 120_000, metadata = new Metadata() } = options;
  const client = connect(socket);
  const deadline = Date.now() + timeoutMs;
  return new Promise<Reply>((resolve) => {
    const seen: Partial<Reply> = {};
    client
      .makeUnaryRequest(path, asIs, asIs, request, metadata, { deadline }, (_, bytes) =>
        Object.assign(seen, { bytes }),
      )
      .on("metadata", (headers) => Object.assign(seen, { headers }))
      .on("status", ({ code, details, metadata: trailers }) =>
        resolve({ ...seen, code: status[code], details, trailers }),
      );
  }).finally(() => client.close());
}

export interface PublishOptions {
  /** Default: "2000". */
  group?: string;
  fsType?: string;
  mountFlags?: string[];
  accessMode?: number;
  block?: boolean;
  readonly?: boolean;
  attributes?: Record<string, string>;
  secrets?: Record<string, string>;
  podUid?: string;
}

export type Rig = Awaited<ReturnType<typeof startRig>>;

export async function startRig(
  scratch: Scratch,
  proxy: Message = {},
  config: Message = {},
  options: DaemonOptions = {},
) {
  const home = scratch.dir();
  const listen = join(home, "plugin/volready.sock");
  const upstream = join(home, "csi.sock");
  const driver = await new Driver().listen(upstream);
  scratch.defer(() => driver.stop());
  const fullConfig = {
    allowedPaths: [`${home}/pods/*/volumes/*/*`],
    csi: [{ listen, upstream, fsGroupPolicy: "File", policy: "on-root-mismatch", ...proxy }],
    ...config,
  };
  const daemonHome = scratch.dir();
  let daemon = await startDaemon(fullConfig, { home: daemonHome, ...options });
  scratch.defer(() => daemon.stop());

  /** Kills the daemon if it still runs, and starts another on its state. */
  async function restart(nextOptions: DaemonOptions = {}): Promise<void> {
    await daemon.kill("SIGKILL");
    daemon = await startDaemon(fullConfig, { home: daemon.home, ...nextOptions });
  }

  async function call(name: MethodName, request: Message = {}, options?: CallOptions) {
    const method = methods[name];
    const reply = await callRaw(listen, method.path, encode(method.request, request), options);
    return { ...reply, message: reply.bytes && decode(method.response, reply.bytes) };
  }

  /** One pod's use of a directory. */
  function volume(directory: string, options: PublishOptions = {}) {
    const { group = "2000", fsType, mountFlags, accessMode = 1, podUid = randomUUID() } = options;
    const target = `${home}/pods/${podUid}/volumes/kubernetes.io~csi/pv/mount`;
    const accessType = options.block
      ? { block: {} }
      : { mount: { fsType, mountFlags, volumeMountGroup: group } };
    const request = {
      volumeId: directory,
      targetPath: target,
      volumeCapability: { ...accessType, accessMode: { mode: accessMode } },
      readonly: options.readonly,
      secrets: options.secrets,
      volumeContext: options.attributes,
    };
    return {
      target,
      request,
      publish: (callOptions?: CallOptions) => call("publish", request, callOptions),
      unpublish: (callOptions?: CallOptions) =>
        call("unpublish", { volumeId: directory, path: target }, callOptions),
      /** One item for each mount that is stacked on the target. */
      mountOptions: (): string[] =>
        readFileSync("/proc/self/mountinfo", "utf8")
          .split("\n")
          .map((line) => line.split(" "))
          .flatMap(([, , , , point, flags = ""]) => (point === target ? flags : [])),
      stats: () => call("stats", { volumeId: directory, path: target }),
    };
  }

  const metric = async (name: string, labels?: Record<string, string>) =>
    metricValue(await daemon.metrics(), name, labels);
  const publishes = (outcome: string) => metric("volready_csi_publishes_total", { outcome });
  const jobs = async (): Promise<Message[]> => (await daemon.call("GET", "/v1/jobs")).body.jobs;
  /** Whether a job for this target is queued or running. */
  const isBusyWith = async (target: string): Promise<boolean> =>
    (await jobs()).some(({ path, state }) => path === target && ["queued", "running"].includes(state));

  return {
    home,
    listen,
    upstream,
    config: fullConfig,
    driver,
    get daemon() {
      return daemon;
    },
    restart,
    call,
    volume,
    metric,
    publishes,
    jobs,
    isBusyWith,
  };
}
