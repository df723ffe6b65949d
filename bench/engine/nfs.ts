// Real NFS, served and mounted in one guest. Each run gets a mount of its own, so its caches are cold.
import assert from "node:assert/strict";
import { copyFileSync } from "node:fs";
import { join } from "node:path";
import { quote } from "../../test/guest/guest.ts";
import { NfsLab, type Version, type Volume, versions } from "../../test/nfs/lab.ts";
import { median } from "../support/figures.ts";
import { type Bench, ratioCell } from "./report.ts";
import { asNewlyMade, freshState } from "./tree.ts";

const roundTripMilliseconds = 40;
export const remoteServer = `NFS at ${roundTripMilliseconds} ms`;
const filesInShare = 1200;
const fixedThreads = [64, 256];

const shapes = {
  "a tree": (files: number) =>
    `for d in $(seq ${Math.ceil(files / 60)}); do mkdir d$d; touch d$d/file-{1..60}; done`,
  "one directory": (files: number) => `touch file-{1..${files}}`,
};

interface Run {
  seconds: number;
  operations: number;
  output: string;
}

/** A command for a mount point. The last line that it prints is how long it took, by the guest's clock. */
type Command = (path: string) => string;

const program = (line: string): string => `TIMEFORMAT=%R; { time ${line}; } 2>&1`;

/** Node takes seconds to start under emulation, so the lab's running agent calls the library. */
const library = (...call: unknown[]): string =>
  `curl -sS --unix-socket /run/agent.sock http://x/library -w '\\n%{time_total}' --json ${quote(JSON.stringify(call))}`;

class Share {
  constructor(
    readonly lab: NfsLab,
    readonly volume: Volume,
    readonly version: Version,
    readonly shape: string,
  ) {}

  get name(): string {
    return `nfs${this.version}`;
  }

  /** The manual shows the tree alone. */
  tabulate(report: Bench["report"], work: string, ours: Pick<Run, "seconds">, kubelet: Run): void {
    if (this.shape === "a tree")
      report.tableCell("Network storage", work, `NFS ${this.version}`, ratioCell(ours, kubelet));
  }

  async run(command: Command): Promise<Run> {
    const { lab } = this;
    const path = await lab.mount(this.volume, this.version);
    const { result, operations } = await lab.count(path, () => lab.sh(command(path)));
    await lab.sh(`umount ${path}`);
    const lines = result.trim().split("\n");
    return { seconds: Number(lines.pop()), operations: operations.all, output: lines.join("\n") };
  }

  async regroup(command: (path: string, group: number) => string): Promise<Run> {
    const group = Number(freshState().group);
    const run = await this.run((path) => command(path, group));
    assert.deepEqual(await this.lab.groupsIn(this.volume.server), [group], run.output);
    return run;
  }
}

async function compareRegrouping({ report, rounds }: Bench, share: Share, kubelet: Run): Promise<void> {
  const runs = new Map([undefined, ...fixedThreads].map((threads) => [threads, [] as Run[]]));
  for (let round = 0; round < rounds; round++) {
    for (const [threads, ofWidth] of runs) {
      const run = await share.regroup((path, group) => library("prepare", { path, group }, { threads }));
      ofWidth.push(run);
    }
  }
  const [ours, ...fixed] = [...runs].map(([threads, ofWidth]) => ({
    threads,
    seconds: median(ofWidth.map((run) => run.seconds)),
    operations: median(ofWidth.map((run) => run.operations)),
  }));
  const [best] = fixed.sort((a, b) => a.seconds - b.seconds);
  assert.ok(ours && best);

  const work = `${remoteServer}, a change of group, ${share.shape}`;
  report.compare(work, share.name, ours, "kubelet's algorithm", kubelet, 35);
  report.compare(work, share.name, ours, `--threads ${best.threads}`, best, 0.9);
  report.note(work, share.name, `${ours.operations} operations against ${kubelet.operations}`);
  share.tabulate(report, "A change of group", ours, kubelet);
}

/** kubelet's algorithm makes the same calls for a restart as for a change of group, so one run serves both. */
async function compareRestart({ report, rounds, files }: Bench, share: Share, kubelet: Run): Promise<void> {
  const { lab, volume } = share;
  const [group] = await lab.groupsIn(volume.server);
  const wrong = Math.ceil(files(filesInShare) / 100);
  const runs: Run[] = [];
  for (let round = 0; round < rounds; round++) {
    await lab.sh(`cd ${volume.server}; ${asNewlyMade(wrong)}`);
    const run = await share.run((path) => library("prepare", { path, group, policy: "always" }));
    assert.equal(JSON.parse(run.output).changed, wrong);
    runs.push(run);
  }
  const ours = { seconds: median(runs.map((run) => run.seconds)) };
  const work = `${remoteServer}, a restart, ${share.shape}`;
  report.compare(work, share.name, ours, "kubelet's algorithm", kubelet);
  report.note(
    work,
    share.name,
    `${median(runs.map((run) => run.operations))} operations against ${kubelet.operations}`,
  );
  share.tabulate(report, "A restart, 1% new", ours, kubelet);
}

async function compareUsage({ report }: Bench, share: Share, names: number): Promise<void> {
  const du = await share.run((path) => program(`du -sxB1 ${path}`));
  const ours = await share.run((path) => library("usage", { path, method: "walk" }));
  assert.equal(JSON.parse(ours.output).bytes, Number.parseInt(du.output, 10));
  const verdict = ours.operations <= 60 ? "meets" : "MISSES";
  report.note(
    `NFS, usage of one directory of ${names} names`,
    share.name,
    `${ours.operations} operations against du ${du.operations}  ${verdict} at most 60`,
  );
}

export async function benchNfs(bench: Bench): Promise<void> {
  const lab = await NfsLab.boot({ cpus: 2 });
  try {
    copyFileSync(bench.peers.today, join(lab.guest.share, "today"));
    await lab.sh("cp /share/today /tmp/");
    const names = bench.files(3000);
    const large = await lab.volume(shapes["one directory"](names));
    // The agent's first call loads the library, and must not be timed.
    await lab.library("prepare", { path: (await lab.volume("touch file")).server, group: 2000 });
    const shares: Share[] = [];
    for (const version of versions) {
      if (bench.wants("usage"))
        await compareUsage(bench, new Share(lab, large, version, "one directory"), names);
      for (const [shape, fill] of Object.entries(shapes)) {
        if (bench.wants(shape))
          shares.push(new Share(lab, await lab.volume(fill(bench.files(filesInShare))), version, shape));
      }
    }
    await lab.withRoundTrip(roundTripMilliseconds, async () => {
      // kubelet's algorithm takes two minutes a share, nearly all of it asleep. So it runs once, on all at a time.
      const kubelet = (path: string, group: number): string => program(`/tmp/today ${path} ${group} -`);
      const peers = await Promise.all(
        shares.map(async (share) => [share, await share.regroup(kubelet)] as const),
      );
      for (const [share, run] of peers) {
        await compareRestart(bench, share, run);
        await compareRegrouping(bench, share, run);
      }
    });
  } finally {
    await lab.guest.stop();
  }
}
