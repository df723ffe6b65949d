// How long a pod waits for a cold volume behind the real proxy, and what the head start and the mapping cost others.
import assert from "node:assert/strict";
import {
  closeSync,
  fsyncSync,
  openSync,
  readSync,
  rmSync,
  statSync,
  writeFileSync,
  writeSync,
} from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { type Rig, startRig } from "../test/csi/rig.ts";
import { run, until } from "../test/support/run.ts";
import type { Bench } from "./engine/report.ts";
import { growTree, mountFor } from "./engine/tree.ts";
import { median } from "./support/figures.ts";
import { SlowDisk } from "./support/slow-disk.ts";

const headStart = 0.5;
const sizes = [1000, 10_000, 100_000, 1_000_000];
const timesFaster = { xfs: 100, ext4: 50 };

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
  // The driver does not stage, so the volume is ReadWriteOncePod, which may be mapped at its target.
  const volume = rig.volume(directory, { group: `${group}`, accessMode: 6 });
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

async function benchNeighbour(bench: Bench, disk: SlowDisk) {
  const { scratch, report, filesystem, rounds, files } = bench;
  // An exclusion rules out the scan, which would end before the neighbour could be measured.
  const walking = { policy: "always", exclude: ["absent"] };
  const walker = await startRig(scratch, walking);
  const sweeper = await startRig(scratch, { ...walking, backgroundAfterSeconds: headStart });
  const group = statSync(disk.path).gid;

  /** Gives no latencies if the job ended before they were all taken. */
  async function beside(isBusy: () => Promise<boolean>): Promise<number[]> {
    const milliseconds = await syncLatencies(`${disk.path}/log`, Math.max(5, files(200)));
    const outlasted = await isBusy();
    rmSync(`${disk.path}/log`);
    return outlasted ? milliseconds : [];
  }
  const quiet: number[] = [];
  const swept: number[] = [];
  const walked: number[] = [];
  for (let round = 0; round < rounds; round++) {
    disk.remountCold();
    quiet.push(...(await beside(async () => true)));

    disk.remountCold();
    swept.push(
      ...(await whilePublished(sweeper, disk.path, group, (target) =>
        beside(() => sweeper.isBusyWith(target)),
      )),
    );
  }
  // Last, since a walk that is stopped leaves the volume interrupted, and it then gets no head start.
  for (let round = 0; round < rounds; round++) {
    disk.remountCold();
    const volume = walker.volume(disk.path, { group: `${group}` });
    const published = volume.publish();
    await until("the walk has begun", async () =>
      (await walker.jobs()).some(({ path }) => path === volume.target),
    );
    walked.push(...(await beside(() => walker.isBusyWith(volume.target))));
    assert.equal((await volume.unpublish()).code, "OK");
    await published;
  }

  for (const [job, milliseconds] of Object.entries({ "a sweep": swept, "a full-speed walk": walked })) {
    const work = `median fsync beside ${job}`;
    if (milliseconds.length === 0) {
      report.note(work, filesystem, "no figure: the job ended first");
      continue;
    }
    const figures = `${median(milliseconds).toFixed(2)} ms against ${median(quiet).toFixed(2)} ms beside nothing`;
    const ratio = median(milliseconds) / median(quiet);
    if (milliseconds === swept) report.bound(work, filesystem, figures, ratio, { atMost: 1.3 });
    else report.note(work, filesystem, `${figures.padEnd(52)} ${ratio.toFixed(2).padStart(6)}×`);
  }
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
  await benchNeighbour(bench, disk);
  await benchMappedMount(bench, rig);
}
