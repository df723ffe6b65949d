// The daemon on a crowded node: a burst of publishes among thousands of mounts, and a thousand tracked volumes.
//
//   npx tsx bench/burst.ts [--smoke] [mounts] [publishes] [tracking]
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { mkdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { Worker } from "node:worker_threads";
import { type Rig, startRig } from "../test/csi/rig.ts";
import { type Daemon, metricValue, startDaemon } from "../test/support/daemon.ts";
import { mountDisk, mountTmpfs } from "../test/support/mounts.ts";
import { notPreparedFor } from "../test/support/oracle.ts";
import { run, shell, until } from "../test/support/run.ts";
import { type Scratch, withScratch } from "../test/support/scratch.ts";
import { fillTree } from "../test/support/trees.ts";
import { median, megabytesOf, report, smoke } from "./support/figures.ts";

/** kubelet's default for maxPods. */
const pods = smoke ? 5 : 110;
const mounts = smoke ? 50 : 5000;
const bindMounts = smoke ? 64 : 4000;
const skips = smoke ? 10 : 1000;
const trackedVolumes = smoke ? 20 : 1000;
/** The default walkIntervalSeconds: after it, the walks that measure volumes go on at their steady pace. */
const idleSeconds = smoke ? 1 : 60;

/** Each recursive bind copies fifty mounts at once, which spares most calls of mount(8). */
function addMounts(scratch: Scratch): void {
  const top = mountTmpfs(scratch);
  scratch.defer(() => run("umount", "--lazy", top));
  shell(
    top,
    `mkdir 1; mount -t tmpfs tmpfs 1
     for each in 1/{1..49}; do mkdir $each; mount -t tmpfs tmpfs $each; done
     for ((each = 2; each <= ${mounts / 50}; each++)); do mkdir $each; mount --rbind 1 $each; done`,
  );
  assert(readFileSync("/proc/self/mountinfo", "latin1").split("\n").length > mounts);
}

async function medianSkipMilliseconds({ daemon }: Rig, path: string): Promise<number> {
  const samples: number[] = [];
  // The first half warms the JIT.
  while (samples.length < 2 * skips) {
    const started = performance.now();
    const { body } = await daemon.call("POST", "/v1/prepare", { path, group: 2000 });
    samples.push(performance.now() - started);
    assert.equal(body.state, "skipped");
  }
  return median(samples.slice(skips));
}

/** The first skip after each of many new mounts, which is when a pod's comes. */
async function medianFirstSkipMilliseconds({ daemon }: Rig, path: string, source: string, top: string) {
  const samples: number[] = [];
  const point = join(top, "new");
  mkdirSync(point, { recursive: true });
  while (samples.length < skips / 5) {
    run("mount", "--no-mtab", "--no-canonicalize", "--bind", source, point);
    // Another process has just had the CPU and its caches, for longer where there are many mounts.
    await daemon.call("GET", "/healthz");
    const started = performance.now();
    const { body } = await daemon.call("POST", "/v1/prepare", { path, group: 2000 });
    samples.push(performance.now() - started);
    assert.equal(body.state, "skipped");
    run("umount", "--no-mtab", "--no-canonicalize", point);
  }
  return median(samples);
}

/** A driver that serves directories of one disk makes mounts of that one filesystem, and so does each subPath. */
async function benchBindMounts(scratch: Scratch): Promise<void> {
  const disk = mountDisk(scratch, "xfs");
  const rig = await startRig(scratch, { policy: "always" });
  const source = scratch.dir(disk);
  const volume = rig.volume(source);
  await volume.publish();
  await medianSkipMilliseconds(rig, volume.target);
  const top = mountTmpfs(scratch);
  scratch.defer(() => run("umount", "--lazy", top));
  const amongFew = await medianFirstSkipMilliseconds(rig, volume.target, source, top);
  report("skip just after a new mount, with few, median", amongFew, "ms");
  shell(
    top,
    `mkdir 1; mount -t tmpfs tmpfs 1
     for each in 1/{1..32}; do mkdir $each; mount --bind ${source} $each; done
     for ((each = 2; each <= ${bindMounts / 32}; each++)); do mkdir $each; mount --rbind 1 $each; done`,
  );
  const amongMany = await medianFirstSkipMilliseconds(rig, volume.target, source, top);
  report(`the same among ${bindMounts} mounts of its filesystem, to that`, amongMany / amongFew, "x", 2);
}

/** From a thread of its own: this one plays kubelet and the driver, and their delays are not the daemon's. */
const prober = `
  const { parentPort, workerData: socketPath } = require("node:worker_threads");
  (function probe() {
    const started = performance.now();
    require("node:http").get({ socketPath, path: "/healthz" }, (response) => {
      if (response.statusCode !== 200) throw new Error("/healthz answered " + response.statusCode);
      parentPort.postMessage(performance.now() - started);
      response.resume();
      setTimeout(probe, 20);
    });
  })();`;

async function probeMillisecondsDuring({ socket }: Daemon, work: () => Promise<void>): Promise<number[]> {
  const samples: number[] = [];
  const worker = new Worker(prober, { eval: true, execArgv: [], workerData: socket });
  worker.on("message", (sample: number) => samples.push(sample));
  try {
    await until("probes are answered", () => samples.length > 1);
    await work();
    const count = samples.length;
    await until("the last probe is answered", () => samples.length > count);
    return samples.slice(2);
  } finally {
    await worker.terminate();
  }
}

async function benchPublishes(scratch: Scratch): Promise<void> {
  const disk = mountDisk(scratch, "xfs");
  const roots = Array.from({ length: pods }, () => scratch.dir(disk));
  for (const root of roots) fillTree(root, 2, 50);
  const rig = await startRig(scratch, { policy: "always" });
  const first = rig.volume(scratch.dir(disk));
  await first.publish();

  const amongFew = await medianSkipMilliseconds(rig, first.target);
  addMounts(scratch);
  const amongMany = await medianSkipMilliseconds(rig, first.target);
  report("skip with few mounts, median", amongFew, "ms");
  report(`skip with ${mounts} mounts, to that`, amongMany / amongFew, "x", 2);

  await rig.restart();
  const probes = await probeMillisecondsDuring(rig.daemon, async () => {
    const replies = await Promise.all(roots.map((root) => rig.volume(root).publish()));
    for (const { code, details } of replies) assert.equal(code, "OK", details);
  });
  for (const root of roots) assert.deepEqual(notPreparedFor(root, 2000), []);
  const burst = `${pods} publishes with ${mounts} mounts`;
  report(`${burst}, peak resident`, megabytesOf(rig.daemon.pid, "VmHWM"), "MB", 160);
  report(`${burst}, slowest of ${probes.length} probes`, Math.max(...probes), "ms", 250);
}

/** All that it has passed to write(2): its record, its log and its answers. */
const bytesWrittenBy = ({ pid }: Daemon): number =>
  Number(/^wchar: (\d+)/m.exec(readFileSync(`/proc/${pid}/io`, "utf8"))?.[1]);

function cpuSecondsOf({ pid }: Daemon): number {
  const [user, system] = readFileSync(`/proc/${pid}/stat`, "utf8").replace(/.*\) /, "").split(" ").slice(11);
  return (Number(user) + Number(system)) / Number(run("getconf", "CLK_TCK"));
}

async function benchTracking(scratch: Scratch): Promise<void> {
  const disk = mountDisk(scratch, "xfs");
  const daemon = await startDaemon({ allowedPaths: [join(disk, "*")] });
  scratch.defer(() => daemon.stop());
  const megabytesToTrack = async (count: number): Promise<number> => {
    const before = bytesWrittenBy(daemon);
    for (let made = 0; made < count; made++) {
      const path = scratch.dir(disk);
      fillTree(path, 1, 10);
      assert.equal((await daemon.call("POST", "/v1/volumes", { path })).status, 200);
    }
    return (bytesWrittenBy(daemon) - before) / 1e6;
  };
  const firstHalf = await megabytesToTrack(trackedVolumes / 2);
  const all = firstHalf + (await megabytesToTrack(trackedVolumes / 2));
  report(`written to track ${trackedVolumes} volumes`, all, "MB");
  report(`the same, to that for ${trackedVolumes / 2}`, all / firstHalf, "x", 2.2);

  const walks = async (): Promise<number> =>
    metricValue(await daemon.metrics(), "volready_volume_walks_total");
  await until(
    "all are measured",
    () => sleep(1000).then(async () => (await walks()) >= trackedVolumes),
    600_000,
  );
  await sleep(idleSeconds * 1000);
  const before = { cpu: cpuSecondsOf(daemon), bytes: bytesWrittenBy(daemon) };
  await sleep(idleSeconds * 1000);
  const idle = `idle with ${trackedVolumes} walked volumes`;
  report(`${idle}, share of a core`, (100 * (cpuSecondsOf(daemon) - before.cpu)) / idleSeconds, "%", 2);
  report(`${idle}, written in ${idleSeconds} s`, (bytesWrittenBy(daemon) - before.bytes) / 1000, "kB");
  report(`${idle}, resident`, megabytesOf(daemon.pid), "MB");
}

// The mounts are made in a namespace of their own, so that they slow nothing else and end with this process.
const inOwnNamespace = "--in-own-namespace";
if (process.argv.includes(inOwnNamespace)) {
  const parts = { mounts: benchBindMounts, publishes: benchPublishes, tracking: benchTracking };
  const chosen = Object.entries(parts).filter(([name]) => process.argv.includes(name));
  for (const [, part] of chosen.length > 0 ? chosen : Object.entries(parts)) await withScratch(part);
} else {
  const again = [process.execPath, ...process.execArgv, ...process.argv.slice(1), inOwnNamespace];
  const { status } = spawnSync("unshare", ["--mount", "--propagation=private", ...again], {
    stdio: "inherit",
  });
  process.exitCode = status ?? 1;
}
