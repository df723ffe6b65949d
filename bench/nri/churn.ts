// Pods come and go, each with a claim and an emptyDir that have a size. What is left of them?
import { readdirSync, readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { type Rig, startRig } from "../../test/nri/rig.ts";
import { until } from "../../test/support/run.ts";
import type { Scratch } from "../../test/support/scratch.ts";

const atOnce = 10;
const patienceMs = 600_000;

/** Returns how many of their volumes had a limit. */
async function comeAndGo(rig: Rig, pods: number): Promise<number> {
  let limited = 0;
  for (let done = 0; done < pods; done += atOnce) {
    const claims = Array.from({ length: Math.min(atOnce, pods - done) }, () => rig.claim());
    const running = [];
    for (const claim of claims) {
      running.push(await rig.pod([claim, { name: "scratch", emptyDir: { sizeLimit: "1Mi" } }]).start());
    }
    limited += (await rig.volumes()).filter(({ limitBytes }) => limitBytes).length;
    for (const pod of running) await pod.remove();
    for (const { path } of claims) rmSync(path, { recursive: true });
    await until(
      "their volumes are released",
      async () => (await rig.volumes()).length === 0,
      patienceMs,
    ).catch(() => {});
  }
  return limited;
}

/** The bytes of every object in a heap snapshot, which V8 takes after a full collection. */
async function liveHeapOf({ daemon }: Rig, directory: string): Promise<number> {
  process.kill(daemon.pid, "SIGUSR2");
  const name = await until("a snapshot is begun", () => readdirSync(directory)[0]);
  await daemon.metrics();
  const { snapshot, nodes } = JSON.parse(readFileSync(join(directory, name), "utf8"));
  rmSync(join(directory, name));
  const { node_fields: fields, node_types: types } = snapshot.meta;
  let bytes = 0;
  for (let at = 0; at < nodes.length; at += fields.length) {
    if (types[0][nodes[at]] !== "code") bytes += nodes[at + fields.indexOf("self_size")];
  }
  return bytes;
}

/** With `weighs`, as many pods again follow, after the first have filled every bounded cache. */
export async function churn(scratch: Scratch, disk: string, pods: number, { weighs = true } = {}) {
  const snapshots = scratch.dir();
  const env = { NODE_OPTIONS: `--heapsnapshot-signal=SIGUSR2 --diagnostic-dir=${snapshots}` };
  const rig = await startRig(scratch, { emptyDir: true, limit: "size" }, { disk, env });
  const limited = await comeAndGo(rig, pods);
  let heapGrowth = 0;
  if (weighs) {
    const before = await liveHeapOf(rig, snapshots);
    await comeAndGo(rig, pods);
    heapGrowth = (await liveHeapOf(rig, snapshots)) - before;
  }
  const lines = readdirSync(rig.daemon.home)
    .filter((name) => name === "projects" || name === "projid")
    .flatMap((name) => readFileSync(join(rig.daemon.home, name), "utf8").split("\n").filter(Boolean));
  const [volumes, series] = [await rig.volumes(), await rig.series()];
  return { limited, heapGrowth, lines: lines.length, volumes: volumes.length, series: series.length };
}
