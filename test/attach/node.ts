// A node in miniature: kubelet's directory, a driver with its registrar, and the real daemon and guard.
import { randomUUID } from "node:crypto";
import { chownSync, lstatSync, mkdirSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { parse, stringify } from "yaml";
import { Driver } from "../csi/driver.ts";
import { decode, encode, type Message, type MethodName, methods } from "../csi/protocol.ts";
import { callRaw } from "../csi/rig.ts";
import { type ApiServer, startApiServer } from "../kubernetes/api-server.ts";
import { type RunningCli, runCli, startCli } from "../support/cli.ts";
import { type Daemon, type DaemonOptions, metricValue, startDaemon } from "../support/daemon.ts";
import { type FuseMount, mountFuse } from "../support/fuse.ts";
import { shell, until } from "../support/run.ts";
import type { Scratch } from "../support/scratch.ts";

export const driverName = "disk.example.com";
export const group = 2000;
const mountGroup = 6;

export async function call(socket: string, name: MethodName, request: Message = {}, timeoutMs?: number) {
  const method = methods[name];
  const reply = await callRaw(socket, method.path, encode(method.request, request), { timeoutMs });
  return { ...reply, message: reply.bytes && decode(method.response, reply.bytes) };
}

export interface Start {
  /** Who was to set the group, or the status with which the start failed. */
  outcome: string;
  /** Of the volume's root and of its file. */
  groups?: number[];
  mode?: number;
}

export interface NodePod {
  metadata: { uid: string };
  directory: string;
  target: string;
  volumeId: string;
  attributes: Record<string, string>;
}

export interface Attempt {
  /** Between kubelet's two dials. */
  pauseMs?: number;
  socket?: string;
  /** Of the publish. */
  timeoutMs?: number;
}

export class MiniNode {
  readonly kubeletDir: string;
  readonly pluginDir: string;
  readonly endpoint: string;
  readonly entry = { driver: driverName, fsGroupPolicy: "File", policy: "always" };
  /** The targets that the driver has published, and has not been told to unpublish. */
  readonly published = new Set<string>();
  api?: ApiServer;
  driver!: Driver;
  daemon!: Daemon;
  guard!: RunningCli;
  readonly #scratch: Scratch;
  readonly #home: string;

  constructor(scratch: Scratch) {
    this.#scratch = scratch;
    this.#home = scratch.dir();
    this.kubeletDir = scratch.dir();
    this.pluginDir = join(this.kubeletDir, "plugins/disk");
    this.endpoint = join(this.pluginDir, "csi.sock");
    mkdirSync(join(this.kubeletDir, "plugins_registry"));
  }

  get isLinked(): boolean {
    return lstatSync(this.endpoint, { throwIfNoEntry: false })?.isSymbolicLink() ?? false;
  }

  /** Gives the node an API server that knows its pods. Returns the config that makes the daemon depend on it. */
  async withApiServer(entry: Message = {}): Promise<Message> {
    this.api = await startApiServer(this.#scratch);
    const kubernetes = { kubeconfig: this.api.kubeconfig(), nodeName: "node-one" };
    return { kubernetes, csi: [{ ...this.entry, policy: "pod", ...entry }] };
  }

  /** The volume "pv" is a plain directory with one file, so that thousands need no mount. Any other is mounted. */
  async startDriver(endpoint: string = this.endpoint): Promise<Driver> {
    mkdirSync(this.pluginDir, { recursive: true });
    const driver = new Driver();
    const { publish, unpublish } = driver.handlers;
    driver.handlers.publish = (request) => {
      const { volumeId, targetPath } = request;
      this.published.add(targetPath);
      if (volumeId !== "pv") return publish?.(request);
      mkdirSync(targetPath, { recursive: true });
      writeFileSync(join(targetPath, "data"), "", { mode: 0o600 });
    };
    driver.handlers.unpublish = async (request) => {
      if (request.volumeId !== "pv") await unpublish?.(request);
      this.published.delete(request.path);
    };
    this.#scratch.defer(() => driver.stop());
    this.driver = await driver.listen(endpoint);
    return driver;
  }

  async register(name: string = driverName, endpoint: string = this.endpoint): Promise<Driver> {
    const registrar = new Driver();
    registrar.handlers.pluginInfo = () => ({ type: "CSIPlugin", name, endpoint, versions: ["1.0.0"] });
    this.#scratch.defer(() => registrar.stop());
    return registrar.listen(join(this.kubeletDir, "plugins_registry", `${name}-reg.sock`));
  }

  async startDaemon(config: Message = {}, options: DaemonOptions = {}): Promise<Daemon> {
    const { kubeletDir } = this;
    const allowedPaths = [`${kubeletDir}/pods/*/volumes/*/*`];
    const daemon = await startDaemon(
      { kubeletDir, allowedPaths, csi: [this.entry], ...config },
      { home: this.#home, ...options },
    );
    this.#scratch.defer(() => daemon.kill("SIGKILL"));
    this.daemon = daemon;
    return daemon;
  }

  async startGuard(): Promise<void> {
    const configFile = join(this.#home, "guard.yaml");
    writeFileSync(configFile, stringify({ kubeletDir: this.kubeletDir, csi: [this.entry] }));
    const guard = startCli(["guard", "--config", configFile]);
    this.#scratch.defer(() => guard.child.kill("SIGKILL") && guard.finished);
    this.guard = guard;
    await until("the guard is ready", () => guard.output.stderr.includes('"msg":"ready"'));
  }

  /** A registered driver with the daemon in front of it. */
  async start(config: Message = {}): Promise<this> {
    await this.startDriver();
    await this.register();
    await this.startDaemon(config);
    await this.untilAttached();
    return this;
  }

  /** kubelet sends SIGKILL 2 s after SIGTERM. A loaded machine may need longer, so bench/attach.ts checks the time. */
  async forceDelete(): Promise<void> {
    process.kill(this.daemon.pid, "SIGTERM");
    await until("it is stopping", () => this.daemon.stderr().includes('"msg":"stopping"'));
    this.guard.child.kill("SIGTERM");
    await this.guard.finished;
    await this.daemon.kill("SIGKILL");
  }

  command(name: string, ...args: string[]) {
    return runCli([name, "--config", this.daemon.configFile, ...args], { stateDir: this.daemon.stateDir });
  }

  editConfig(change: Message): void {
    const { configFile } = this.daemon;
    writeFileSync(configFile, stringify({ ...parse(readFileSync(configFile, "utf8")), ...change }));
  }

  /** Whether kubelet hears VOLUME_MOUNT_GROUP, or else the call's status. */
  async hearsCapability(timeoutMs?: number, socket: string = this.endpoint): Promise<boolean | string> {
    const { code, message } = await call(socket, "capabilities", {}, timeoutMs);
    return message?.capabilities.some(({ rpc }: Message) => rpc.type === mountGroup) ?? code;
  }

  untilAttached(): Promise<unknown> {
    return until("kubelet reaches the proxy", async () => (await this.hearsCapability(1000)) === true);
  }

  untilDirect(): Promise<unknown> {
    return until("kubelet reaches the driver", () => !this.isLinked, 60_000);
  }

  async serving(): Promise<number> {
    return metricValue(await this.daemon.metrics(), "volready_csi_serving", { driver: driverName });
  }

  newPod({ volumeId = "pv", spec = {}, attributes = {} } = {}): NodePod {
    const metadata = this.api?.addPod(spec) ?? { uid: randomUUID() };
    const directory = join(this.kubeletDir, "pods", metadata.uid);
    const target = join(directory, "volumes/kubernetes.io~csi/pv/mount");
    return { metadata, directory, target, volumeId, attributes };
  }

  /** A pod whose walk would take many minutes, since no number of threads shortens a chain of directories. */
  async newSlowPod(): Promise<NodePod & { storage: FuseMount }> {
    const storage = await mountFuse(this.#scratch, { cacheSeconds: 0 });
    shell(storage.backing, `touch data; mkdir -p ${"d/".repeat(600)}`);
    await storage.setDelay(50_000);
    return { ...this.newPod({ volumeId: storage.path }), storage };
  }

  /** One attempt of csiMountMgr.SetUpAt: a dial for each call, and its own walk if it heard no capability. */
  async tryToStart(
    pod: NodePod,
    { pauseMs = 0, socket = this.endpoint, timeoutMs }: Attempt = {},
  ): Promise<Start> {
    const { volumeId, target: targetPath, attributes: volumeContext } = pod;
    const delegates = await this.hearsCapability(undefined, socket);
    if (typeof delegates === "string") return { outcome: delegates };
    await sleep(pauseMs);
    const mount = { volumeMountGroup: delegates ? `${group}` : "" };
    const volumeCapability = { mount, accessMode: { mode: 1 } };
    const { code } = await call(
      socket,
      "publish",
      { volumeId, targetPath, volumeCapability, volumeContext },
      timeoutMs,
    );
    if (code !== "OK") return { outcome: code };

    const data = join(targetPath, "data");
    if (!delegates) for (const path of [targetPath, data]) chownSync(path, -1, group);
    const [root, file] = [statSync(targetPath), statSync(data)];
    return {
      outcome: delegates ? "volready" : "kubelet",
      groups: [root.gid, file.gid],
      mode: file.mode & 0o777,
    };
  }

  /** Tries again and again, as kubelet does, but with shorter pauses. */
  async keepTrying(pod: NodePod, attempt = () => this.tryToStart(pod)): Promise<Start> {
    for (const deadline = Date.now() + 180_000; Date.now() < deadline; await sleep(500)) {
      const start = await attempt();
      if (start.groups) return start;
    }
    throw new Error("a pod has waited for three minutes");
  }

  async endPod({ metadata, directory, volumeId, target: path }: NodePod): Promise<void> {
    const unpublish = () => call(this.endpoint, "unpublish", { volumeId, path });
    await until("it is unpublished", async () => (await unpublish()).code === "OK" || sleep(250));
    rmSync(directory, { recursive: true, force: true });
    this.api?.deletePod(metadata);
  }

  /** One attempt, for a new pod. */
  async startPod(attempt: Attempt = {}): Promise<Start> {
    const pod = this.newPod();
    const start = await this.tryToStart(pod, attempt);
    if (start.groups) rmSync(pod.directory, { recursive: true });
    return start;
  }
}

export const startedBy = (outcome: "volready" | "kubelet") => ({ outcome, groups: [group, group] });
