import { execFile } from "node:child_process";
import { readdirSync, readFileSync, readlinkSync } from "node:fs";
import { connect } from "node:net";
import { promisify } from "node:util";
import { type Daemon, type DaemonOptions, type Json, startDaemon } from "../support/daemon.ts";
import { mountFuse } from "../support/fuse.ts";
import { until } from "../support/run.ts";
import type { Scratch } from "../support/scratch.ts";
import { fillTree } from "../support/trees.ts";

export const labelA = "system_u:object_r:container_file_t:s0:c1,c2";
export const labelB = "system_u:object_r:container_file_t:s0:c3,c4";

/** A daemon that may work anywhere in `scratch`, and ends with it. */
export async function daemonIn(scratch: Scratch, config: Json = {}, options?: DaemonOptions) {
  const daemon = await startDaemon({ allowedPaths: [`${scratch.path}/*`], ...config }, options);
  scratch.defer(() => daemon.stop());
  return daemon;
}

export function smallTree(scratch: Scratch, parent?: string) {
  const path = scratch.dir(parent);
  return { path, entries: fillTree(path, 3, 5) };
}

/** A tree whose walk cannot end until `clear`, because the chown of one file hangs. */
export async function heldTree(scratch: Scratch) {
  const mount = await mountFuse(scratch, { cacheSeconds: 0 });
  const entries = fillTree(mount.backing, 3, 20);
  await mount.inject({ ops: ["chown", "setxattr"], error: "hang", path: "d1/f7" });
  scratch.defer(() => mount.clear().catch(() => {}));
  return { ...mount, entries };
}

/** A tree whose walk takes minutes, though each call returns soon. */
export async function slowTree(scratch: Scratch) {
  const mount = await mountFuse(scratch, { delayMicroseconds: 40_000 });
  return { ...mount, entries: fillTree(mount.backing, 4, 1000) };
}

export const untilWorking = (daemon: Daemon, id: string) =>
  until(
    "the job has changed something",
    async () => (await daemon.call("GET", `/v1/jobs/${id}`)).body.changed > 0,
  );

export const finishedLine = (daemon: Daemon, id: string) =>
  until("the job is logged", () =>
    daemon.logs().find((line) => line.msg === "job finished" && line.id === id),
  );

export async function curl(daemon: Daemon, route: string, ...args: string[]) {
  const common = ["-s", "--noproxy", "*", "--unix-socket", daemon.socket, "-w", "\n%{http_code}"];
  const { stdout } = await promisify(execFile)("curl", [...common, ...args, `http://localhost${route}`]);
  const cut = stdout.lastIndexOf("\n");
  return { status: Number(stdout.slice(cut)), body: JSON.parse(stdout.slice(0, cut)) };
}

/** A connection that sends `text` and collects whatever comes back. */
export function rawConnection(socketPath: string, text = "") {
  const socket = connect(socketPath).on("error", () => {});
  let received = "";
  socket.setEncoding("utf8").on("data", (chunk) => {
    received += chunk;
  });
  socket.write(text);
  const closed = new Promise<string>((resolve) => socket.on("close", () => resolve(received)));
  return { socket, received: () => received, closed };
}

export function postText(route: string, body: unknown): string {
  const json = JSON.stringify(body);
  return `POST ${route} HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\ncontent-length: ${json.length}\r\n\r\n${json}`;
}

export function resourcesOf(pid: number) {
  const status = readFileSync(`/proc/${pid}/status`, "utf8");
  const field = (name: string) => Number(new RegExp(`${name}:\\s*(\\d+)`).exec(status)?.[1]);
  return {
    descriptors: readdirSync(`/proc/${pid}/fd`).length,
    threads: field("Threads"),
    megabytes: field("VmRSS") / 1024,
    peakMegabytes: field("VmHWM") / 1024,
  };
}

export function openFilesOf(pid: number): string[] {
  return readdirSync(`/proc/${pid}/fd`).flatMap((fd) => {
    try {
      return readlinkSync(`/proc/${pid}/fd/${fd}`);
    } catch {
      return [];
    }
  });
}
