import { spawnSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { cpus, release } from "node:os";
import { join } from "node:path";
import { Argument, Command, Option } from "commander";
import { withScratch } from "../test/support/scratch.ts";
import { benchCaches } from "./engine/caches.ts";
import { benchCapped, benchCappedLarge } from "./engine/capped.ts";
import { benchCephFs } from "./engine/cephfs.ts";
import { drawChart } from "./engine/chart.ts";
import { benchCold } from "./engine/cold.ts";
import { benchGroup, benchPrepare, benchUsage } from "./engine/local.ts";
import { benchNeighbour } from "./engine/neighbour.ts";
import { benchNfs } from "./engine/nfs.ts";
import { buildPeers } from "./engine/peers.ts";
import { benchReleased } from "./engine/released.ts";
import { type Bench, Report } from "./engine/report.ts";
import { benchScale } from "./engine/scale.ts";
import { benchSkip } from "./engine/skip.ts";
import { benchSlow } from "./engine/slow.ts";
import type { Filesystem } from "./engine/tree.ts";
import { benchStarts } from "./starts.ts";
import { drawWaits } from "./support/waits-chart.ts";

/** These run once on each filesystem, but for `cephfs` and `nfs`. `nfs` and `caches` boot a guest. */
const engineSuites: Record<string, (bench: Bench) => unknown> = {
  capped: benchCapped,
  "capped-large": benchCappedLarge,
  released: benchReleased,
  cold: benchCold,
  nfs: benchNfs,
  cephfs: benchCephFs,
  caches: benchCaches,
  prepare: benchPrepare,
  group: benchGroup,
  usage: benchUsage,
  slow: benchSlow,
  skip: benchSkip,
  scale: benchScale,
  neighbour: benchNeighbour,
  starts: benchStarts,
};
/** These are programs of their own; the last five boot a guest. */
const serviceSuites = ["daemon", "burst", "attach", "quota", "kubelet", "selinux", "nri", "survey"];

const program = new Command("npm run bench --")
  .addArgument(
    new Argument("[suites...]")
      .choices([...Object.keys(engineSuites), ...serviceSuites])
      .default(["capped", "cold", "prepare", "group", "usage", "slow", "skip", "daemon"]),
  )
  .addOption(new Option("--filesystem <type...>").choices(["xfs", "ext4"]).default(["xfs", "ext4"]))
  .option(
    "--rows <pattern>",
    'only the rows of capped, capped-large, cephfs and nfs whose names match, as in "group, 500"',
    (pattern) => new RegExp(pattern, "i"),
  )
  .option("--rounds <n>", "runs of each command; the median counts", Number, 3)
  .option("--chart <file>", "draw the ratios of capped and nfs as SVG; for starts, the pod's wait")
  .option("--smoke", "tiny trees, to see that the benchmark works; its figures mean nothing")
  .parse();
const suites = program.processedArgs[0] as string[];
const flags = program.opts<{
  filesystem: Filesystem[];
  rows?: RegExp;
  rounds: number;
  chart?: string;
  smoke?: boolean;
}>();
if (process.getuid?.() !== 0) program.error("the benchmark mounts filesystems of its own; run it as root");
if (!Number.isInteger(flags.rounds) || flags.rounds < 1)
  program.error("--rounds takes a whole number from 1");
if (flags.chart && suites.includes("starts") && suites.length > 1)
  program.error("starts has a chart of its own; run it alone with --chart");
if (flags.chart && !suites.some((name) => ["starts", "capped", "nfs"].includes(name)))
  program.error("--chart draws the suites capped and nfs, or starts; name one");

console.log(`${cpus().length} × ${cpus()[0]?.model}, Linux ${release()}, Node ${process.versions.node}`);
const report = new Report();
const rounds = flags.smoke ? 1 : flags.rounds;
const files = (full: number): number => (flags.smoke ? full / 100 : full);
const wants = (row: string): boolean => flags.rows?.test(row) ?? true;

await withScratch(async (tools) => {
  const chosen = suites.flatMap((name) => engineSuites[name] ?? []);
  if (chosen.length === 0) return;
  const peers = buildPeers(tools.path);
  for (const suite of chosen) {
    const isRemote = suite === benchNfs || suite === benchCephFs;
    for (const filesystem of flags.filesystem.slice(0, isRemote ? 1 : undefined)) {
      await withScratch((scratch) => suite({ scratch, peers, report, filesystem, rounds, wants, files }));
    }
  }
});
if (flags.rows && report.rows.length === 0) program.error(`no row's name matches ${flags.rows}`);
report.printTables();
if (flags.chart)
  writeFileSync(flags.chart, suites.includes("starts") ? drawWaits(report.waits) : drawChart(report.rows));

for (const name of suites.filter((suite) => serviceSuites.includes(suite))) {
  const args = [
    ...process.execArgv,
    join(import.meta.dirname, `${name}.ts`),
    ...(flags.smoke ? ["--smoke"] : []),
  ];
  if (spawnSync(process.execPath, args, { stdio: "inherit" }).status !== 0) process.exitCode = 1;
}
