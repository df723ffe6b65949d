// The survey's estimate against the measured time of kubelet's algorithm, and the survey's own time.
// `npx tsx bench/survey.ts --no-guest` leaves out NFS.
import { copyFileSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { NfsLab } from "../test/nfs/lab.ts";
import { mountBind, unmount } from "../test/support/mounts.ts";
import { run } from "../test/support/run.ts";
import { type Scratch, withScratch } from "../test/support/scratch.ts";
import { publish, surveyOf } from "../test/survey/node.ts";
import { buildPeers, type Peers } from "./engine/peers.ts";
import { expectGroup, type Filesystem, freshState, growTree, mountFor } from "./engine/tree.ts";
import { smoke } from "./support/figures.ts";
import { SlowDisk } from "./support/slow-disk.ts";

const scaled = (files: number): number => (smoke ? files / 100 : files);
const wanted = { factor: 2, surveySeconds: 10 };

interface Timed {
  output: string;
  seconds: number;
}

function timed([program = "", ...args]: string[]): Timed {
  const start = performance.now();
  return { output: run(program, ...args), seconds: (performance.now() - start) / 1000 };
}

function report(name: string, entries: number, survey: Timed, kubelet: number): void {
  const [{ inodes, estimated, kubeletSeconds, problem }] = JSON.parse(survey.output).volumes;
  if (problem) throw new Error(`${name}: ${problem}`);
  const ratio = kubeletSeconds / kubelet;
  const meets = Math.max(ratio, 1 / ratio) <= wanted.factor && survey.seconds <= wanted.surveySeconds;
  const cells = [
    name.padEnd(32),
    `${estimated ? "~" : ""}${inodes} of ${entries} entries`.padEnd(30),
    `estimate ${kubeletSeconds.toFixed(2)} s, measured ${kubelet.toFixed(2)} s: ${ratio.toFixed(2)}×;`,
    `survey ${survey.seconds.toFixed(1)} s`,
    meets ? "meets" : "MISSES",
  ];
  console.log(cells.join(" "));
}

/** Runs a command while `source` is published, as a pod's volume is. */
function published(
  scratch: Scratch,
  source: string,
  command: (node: string, target: string) => string[],
): Timed {
  const node = scratch.dir();
  const target = mountBind(source, publish(node, "pvc-0b7e3f52-6c1d-4e8a-9f24-5d3c7a1b8e60"));
  run("sync");
  const result = timed(command(node, target));
  unmount(target);
  return result;
}

function contenders(scratch: Scratch, peers: Peers, source: string) {
  const [node = "", cli = ""] = peers.volready();
  return {
    survey: () => published(scratch, source, (kubeletDir) => [node, cli, ...surveyOf(kubeletDir), "--json"]),
    kubelet(): number {
      const state = freshState();
      const { seconds } = published(scratch, source, (_, target) => [peers.today, target, state.group, "-"]);
      expectGroup(source, state);
      return seconds;
    },
    entries: () => run("find", source, "-printf", "x").length,
  };
}

/** A part of a filesystem that stays mounted, and so warm, as a local volume is. */
function local(
  scratch: Scratch,
  peers: Peers,
  name: string,
  filesystem: Filesystem,
  files: number,
  flat = false,
): void {
  const source = growTree(join(mountFor(scratch, filesystem, files), "volume"), 0, files, { flat });
  const { survey, kubelet, entries } = contenders(scratch, peers, source);
  report(`${name}, ${filesystem}`, entries(), survey(), kubelet());
}

/** The survey goes by a device's mean read time, and a loop device keeps its statistics from one use to the next. */
function newLoopDevice(): string {
  const numbers = readdirSync("/sys/block").map((name) => Number(/^loop(\d+)$/.exec(name)?.[1] ?? 0));
  return `/dev/loop${Math.max(...numbers) + 1}`;
}

/** kubelet always meets it cold. The survey may meet it either way. */
function slowDisk(scratch: Scratch, peers: Peers, filesystem: Filesystem): void {
  const files = scaled(200_000);
  const disk = new SlowDisk(scratch, filesystem, { files });
  disk.fill((root) => growTree(root, 0, files));
  const { survey, kubelet, entries } = contenders(scratch, peers, disk.path);
  disk.remountCold(newLoopDevice());
  const cold = survey();
  disk.remountCold(newLoopDevice());
  const seconds = kubelet();
  report(`slow disk, ${filesystem}, surveyed cold`, entries(), cold, seconds);
  report(`slow disk, ${filesystem}, surveyed warm`, entries(), survey(), seconds);
}

/** The guest is emulated. A round trip of 40 ms keeps that from mattering, but for Node's start, which is left out. */
async function nfs(peers: Peers): Promise<void> {
  const lab = await NfsLab.boot();
  try {
    copyFileSync(peers.today, join(lab.guest.share, "today"));
    const directories = smoke ? 1 : 8;
    const volume = await lab.volume(
      `for d in $(seq ${directories}); do mkdir $d; (cd $d; touch $(seq 40)); done`,
    );
    const targetIn = (node: string) => ({ at: `${node}/pods/a/volumes/kubernetes.io~csi/pv/mount` });
    await lab.mount(volume, "4.2", targetIn("/mnt/surveyed"));
    const target = await lab.mount(volume, "4.2", targetIn("/mnt/walked"));
    const inGuest = async (script: string): Promise<Timed> => {
      const start = performance.now();
      return { output: await lab.sh(script), seconds: (performance.now() - start) / 1000 };
    };
    const surveyIn = (node: string) => inGuest(`volready ${surveyOf(node).join(" ")} --json`);
    await lab.sh(`mkdir -p ${targetIn("/mnt/empty").at}`);
    const start = await surveyIn("/mnt/empty");
    const [survey, kubelet] = await lab.withRoundTrip(
      40,
      async () => [await surveyIn("/mnt/surveyed"), await inGuest(`/share/today ${target} 2000 -`)] as const,
    );
    if (String(await lab.groupsIn(volume.server)) !== "2000") throw new Error("an entry has the wrong group");
    survey.seconds = Math.max(survey.seconds - start.seconds, 0);
    report("NFS 4.2 at 40 ms", 1 + directories * 41, survey, kubelet.seconds);
  } finally {
    await lab.guest.stop();
  }
}

await withScratch(async (tools) => {
  const peers = buildPeers(tools.path);
  console.log(
    `survey: wanted within ${wanted.factor}× of kubelet's algorithm, and in ${wanted.surveySeconds} s`,
  );
  await withScratch((scratch) => local(scratch, peers, "small", "ext4", scaled(5000)));
  await withScratch((scratch) => local(scratch, peers, "a million files", "xfs", scaled(1_000_000)));
  await withScratch((scratch) => local(scratch, peers, "one flat directory", "ext4", scaled(300_000), true));
  await withScratch((scratch) => slowDisk(scratch, peers, "xfs"));
  if (!process.argv.includes("--no-guest")) await nfs(peers);
});
