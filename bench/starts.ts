// How long a pod waits for a cold volume behind the real proxy, and what the head start and the mapping cost others.
import assert from "node:assert/strict";
import { closeSync, fsyncSync, openSync, readSync, statSync, writeFileSync, writeSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { type Rig, startRig } from "../test/csi/rig.ts";
import { run, shell, until } from "../test/support/run.ts";
import { percentile } from "./engine/race.ts";
import type { Bench } from "./engine/report.ts";
import { growTree, mountFor } from "./engine/tree.ts";
import { SlowDisk } from "./support/slow-disk.ts";

const headStart = 0.5;
const sizes = [1000, 10_000, 100_000, 1_000_000];
const timesFaster = { xfs: 100, ext4: 50 };

const median = (values: number[]): number => percentile(values, 0.5);

function secondsOf(work: () => unknown): number {
  const start = performance.now();
  work();
  return (performance.now() - start) / 1000;
}

/** Publishes a volume for a group, runs `body` as the pod would run, and unpublishes. */
async function whilePublished<T>(
  rig: Rig,
  directory: string,
  group: number,
  body: (target: string, waited: number) => T | Promise<T>,
): Promise<T> {
  const volume = rig.volume(directory, { group: `${group}` });
  const start = performance.now();
  let reply = await volume.publish();
  while (reply.code === "ABORTED" && reply.details.includes("still preparing"))
    reply = await volume.publish();
  const waited = (performance.now() - start) / 1000;
  assert.equal(reply.code, "OK", reply.details);
  const result = await body(volume.target, waited);
  assert.equal((await volume.unpublish()).code, "OK");
  return result;
}

/** The median of `rounds` publishes of the cold disk. */
async function waitOf(rig: Rig, disk: SlowDisk, rounds: number, groupIn: (round: number) => number) {
  const waits: number[] = [];
  for (let round = 0; round < rounds; round++) {
    disk.remountCold();
    await whilePublished(rig, disk.path, groupIn(round), (target, waited) => {
      for (const path of [target, `${target}/g0/d0/file-0`])
        assert.equal(statSync(path).gid, groupIn(round), path);
      waits.push(waited);
    });
  }
  return median(waits);
}

async function benchWaits({ peers, report, filesystem, rounds, files }: Bench, rig: Rig, disk: SlowDisk) {
  let filled = 0;
  for (const [index, size] of sizes.entries()) {
    const group = 2000 + index;
    disk.fill((root) => growTree(root, filled, files(size)));
    filled = files(size);
    // kubelet writes every entry whatever it finds, so one run stands for a restart and for a change of group.
    const kubelet = secondsOf(() => run(peers.today, disk.path, `${group}`, "-"));
    const waits = {
      "a restart": await waitOf(rig, disk, rounds, () => group),
      "a change of group": await waitOf(rig, disk, rounds, (round) => 3000 + round),
    };
    report.waits.push({ filesystem, files: filled, kubelet, volready: Math.max(...Object.values(waits)) });

    for (const [start, seconds] of Object.entries(waits)) {
      const work = `${start}, ${filled.toLocaleString("en")} files`;
      const against = (peer: string, theirs: number) =>
        `${seconds.toFixed(3)} s against ${peer} ${theirs.toFixed(3)} s`;
      if (size >= 100_000) {
        report.bound(work, filesystem, against("the head start", headStart), seconds / headStart, {
          atMost: 1.2,
        });
      }
      if (size === sizes.at(-1)) {
        report.bound(work, filesystem, against("kubelet", kubelet), kubelet / seconds, {
          atLeast: timesFaster[filesystem],
        });
      } else {
        report.note(work, filesystem, against("kubelet", kubelet));
      }
    }
  }
}

/** Milliseconds for each append and sync, as a database's log has them. */
async function syncLatencies(file: string, count: number): Promise<number[]> {
  const fd = openSync(file, "w");
  const milliseconds: number[] = [];
  while (milliseconds.length < count) {
    milliseconds.push(
      1000 *
        secondsOf(() => {
          writeSync(fd, Buffer.alloc(4096));
          fsyncSync(fd);
        }),
    );
    await sleep(5);
  }
  closeSync(fd);
  return milliseconds;
}

async function benchSweepsNeighbour({ report, filesystem, rounds, files }: Bench, rig: Rig, disk: SlowDisk) {
  const [quiet, swept]: [number[], number[]] = [[], []];
  const group = statSync(disk.path).gid;
  const count = Math.max(5, files(200));
  let outlasted = true;
  for (let round = 0; round < rounds; round++) {
    disk.remountCold();
    quiet.push(...(await syncLatencies(`${disk.path}/log`, count)));
    shell(disk.path, "rm log");
    disk.remountCold();
    await whilePublished(rig, disk.path, group, async (target) => {
      swept.push(...(await syncLatencies(`${target}/log`, count)));
      outlasted &&= await rig.isBusyWith(target);
      shell(target, "rm log");
    });
  }
  const work = "median fsync beside a sweep";
  if (!outlasted) return report.note(work, filesystem, "no figure: the sweep ended first");
  const figures = `${median(swept).toFixed(2)} ms against ${median(quiet).toFixed(2)} ms beside nothing`;
  report.bound(work, filesystem, figures, median(swept) / median(quiet), { atMost: 1.3 });
}

const block = Buffer.alloc(4096, 1);

type Transfer = (fd: number, buffer: Buffer, offset: number, length: number, position: number) => number;

/** Opens each of some files, and moves 64 KiB in blocks. */
function transfer(directory: string, flags: string, call: Transfer): void {
  for (let file = 0; file < 50; file++) {
    const fd = openSync(`${directory}/${file}`, flags);
    for (let at = 0; at < 16; at++)
      assert.equal(call(fd, block, 0, block.length, at * block.length), block.length);
    closeSync(fd);
  }
}

/** From the page cache, where no disk's latency hides the cost of the mapping. */
async function benchMappedMount({ scratch, peers, report, filesystem, rounds, files }: Bench, rig: Rig) {
  const plain = mountFor(scratch, filesystem, 0);
  for (let file = 0; file < 50; file++) writeFileSync(`${plain}/${file}`, Buffer.alloc(16 * block.length));
  run(peers.today, plain, "2000", "-");
  await whilePublished(rig, plain, 2000, (bound) =>
    whilePublished(rig, plain, 3000, async (mapped) => {
      assert.match(run("findmnt", "-no", "OPTIONS", mapped), /idmapped/);
      await until("the sweep has ended", async () => !(await rig.isBusyWith(mapped)));
      const works = {
        reads: (directory: string) => transfer(directory, "r", readSync),
        writes: (directory: string) => transfer(directory, "r+", writeSync),
      };
      for (const [name, work] of Object.entries(works)) {
        const times = new Map([bound, mapped].map((directory) => [directory, [] as number[]]));
        for (let turn = 0; turn < rounds * files(200); turn++) {
          for (const [directory, seconds] of turn % 2 ? times : [...times].reverse()) {
            seconds.push(secondsOf(() => work(directory)));
          }
        }
        const [theirs = 0, ours = 0] = [...times.values()].map((seconds) => 1000 * median(seconds));
        const figures = `${ours.toFixed(3)} ms against ${theirs.toFixed(3)} ms through a plain one`;
        report.bound(`${name} through a mapped mount`, filesystem, figures, ours / theirs, { atMost: 1.05 });
      }
    }),
  );
}

export async function benchStarts(bench: Bench): Promise<void> {
  const { scratch, filesystem, files } = bench;
  const disk = new SlowDisk(scratch, filesystem, { files: files(Math.max(...sizes)) });
  const rig = await startRig(scratch, {
    policy: "always",
    backgroundAfterSeconds: headStart,
    idmap: "group",
  });
  await benchWaits(bench, rig, disk);
  await benchSweepsNeighbour(bench, rig, disk);
  await benchMappedMount(bench, rig);
}
