// Time from a pod's creation to Running, with kubelet's own fsGroup walk and behind volready's proxy, in one
// guest. The guest's CPU is emulated, so the seconds say nothing about a real node.
//
// usage: npx tsx bench/kubelet.ts [--smoke]
import { setTimeout as sleep } from "node:timers/promises";
import { guestNeed, TestNode } from "../test/kubelet/node.ts";
import { createClaim, Pod } from "../test/kubelet/workloads.ts";
import { withScratch } from "../test/support/scratch.ts";
import { smoke } from "./support/figures.ts";

interface Tree {
  name: string;
  directories: number;
  filesEach: number;
  rounds: number;
  delayMs?: number;
}

const trees: Tree[] = [
  { name: "empty", directories: 0, filesEach: 0, rounds: 15 },
  { name: "local", directories: smoke ? 2 : 100, filesEach: 500, rounds: 5 },
  // Long enough to outweigh an emulated FUSE call; few enough files that kubelet ends within its two-minute wait.
  { name: "delayed", directories: smoke ? 1 : 60, filesEach: 20, rounds: 1, delayMs: 20 },
];

/** Returns the directory that pods use. Both drivers get the same tree, each time with a new group. */
async function makeTree(node: TestNode, { name, directories, filesEach, delayMs }: Tree): Promise<string> {
  await node.guest.output(`
    mkdir /data/${name}; cd /data/${name}
    for directory in $(seq ${directories}); do
      mkdir $directory
      for file in {1..${filesEach}}; do : > $directory/$file; done
    done`);
  if (!delayMs) return `/data/${name}`;
  await node.guest.output(
    `mkdir /mnt/${name}; /share/faultfs /data/${name} /mnt/${name} --delay-us ${delayMs * 1000}`,
  );
  return `/mnt/${name}`;
}

const mean = (values: number[]): number => values.reduce((sum, value) => sum + value) / values.length;

let fsGroup = 2000;

async function secondsToRunning(
  node: TestNode,
  tree: string,
  directory: string,
  driver: "direct" | "proxied",
): Promise<number> {
  const name = `${tree}-${++fsGroup}`;
  await createClaim(node, name, { driver, directory });
  await node.guest.output("sync");
  const started = performance.now();
  const pod = await (await Pod.create(node, name, { claims: [name], security: { fsGroup } })).running(100);
  const seconds = (performance.now() - started) / 1000;

  const wrong = await node.guest.output(`find /data/${tree} ! -gid ${fsGroup} -o ! -perm -660 | head -n 3`);
  if (wrong) throw new Error(`the ${driver} driver's pod runs on entries that are not prepared:\n${wrong}`);
  await pod.delete();
  await pod.gone();
  return seconds;
}

const reason = guestNeed();
if (reason) throw new Error(reason);

await withScratch(async (scratch) => {
  const node = await TestNode.start(scratch, { cpus: 2 });
  // A node's first pod also pays for reading the runtime's programs.
  const warmUp = await makeTree(node, { name: "warm", directories: 1, filesEach: 1, rounds: 1 });
  await secondsToRunning(node, "warm", warmUp, "proxied");

  const rows = [];
  for (const tree of trees) {
    const directory = await makeTree(node, tree);
    const seconds = { direct: [] as number[], proxied: [] as number[] };
    // kubelet notices a started container only once a second, so a median would jump by a whole second.
    // The starts are therefore spread over that second, and their mean counts.
    const rounds = smoke ? 1 : tree.rounds;
    for (let round = 0; round < rounds; round++) {
      for (const driver of ["direct", "proxied"] as const) {
        await sleep((1000 * round) / rounds);
        seconds[driver].push(await secondsToRunning(node, tree.name, directory, driver));
      }
    }
    for (const [driver, times] of Object.entries(seconds))
      console.log(`${tree.name}, ${driver}: ${times.map((time) => time.toFixed(1)).join(" ")}`);
    const [kubelet, volready] = [mean(seconds.direct), mean(seconds.proxied)];
    rows.push({
      volume: tree.delayMs ? `${tree.delayMs} ms a call` : "local XFS",
      files: tree.directories * tree.filesEach,
      "kubelet (s)": Number(kubelet.toFixed(1)),
      "volready (s)": Number(volready.toFixed(1)),
      "times faster": Number((kubelet / volready).toFixed(2)),
    });
  }
  console.log("From pod creation to Running");
  console.table(rows);
});
