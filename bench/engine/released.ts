// This build against the last release, in turns, on the kinds of work that the other suites time against slow peers.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { lastRelease, releasedBuild, releases } from "../../test/packages/released.ts";
import { mountFuse } from "../../test/support/fuse.ts";
import { run } from "../../test/support/run.ts";
import { SlowDisk } from "../support/slow-disk.ts";
import { race } from "./race.ts";
import { type Bench, ratioCell } from "./report.ts";
import { freshState, growTree, mountFor, narrowModes, type State } from "./tree.ts";

interface Contest {
  args(state: State): string[];
  /** What both builds must report. */
  expected: Record<string, unknown>;
  before?: () => unknown;
  rounds?: number;
}

type Compete = (work: string, contest: Contest) => void;

const entriesIn = (root: string): number => Number(run("du", "-s", "--inodes", root).split("\t")[0]);

function onFastDisk({ scratch, peers, filesystem, files, rounds }: Bench, compete: Compete): void {
  const root = growTree(`${mountFor(scratch, filesystem, files(100_000))}/volume`, 0, files(100_000));
  const entries = entriesIn(root);
  const everything = ({ group, label }: State) => ["prepare", root, "--group", group, "--label", label];
  const expected = { changed: entries };
  compete("Group, modes and label", { args: everything, expected, before: () => narrowModes(root) });
  compete("Label only", { args: ({ label }) => ["prepare", root, "--label", label], expected });
  compete("Group only", {
    args: ({ group }) => ["prepare", root, "--group", group, "--modes", "keep"],
    expected,
  });

  const same = everything(freshState());
  run("env", ...peers.volready(...same));
  compete("Already right", {
    args: () => [...same, "--policy", "always"],
    expected: { scanned: entries, changed: 0 },
  });
  compete("Usage", { args: () => ["usage", root], expected: { inodes: entries }, rounds: rounds * 2 });
  compete("A skip", { args: () => same, expected: { state: "skipped" }, rounds: rounds * 7 });
}

function onColdDisk({ scratch, filesystem, files }: Bench, compete: Compete): void {
  const disk = new SlowDisk(scratch, filesystem, { files: files(100_000) });
  const root = growTree(disk.path, 0, files(100_000));
  const entries = entriesIn(root);
  const before = (): void => disk.remountCold();
  compete("Cold disk, a change of group", {
    args: ({ group }) => ["prepare", root, "--group", group],
    expected: { changed: entries },
    before,
  });
  const group = run("stat", "-c", "%g", root).trim();
  compete("Cold disk, already right", {
    args: () => ["prepare", root, "--group", group, "--policy", "always"],
    expected: { scanned: entries, changed: 0 },
    before,
  });
  compete("Cold disk, usage", {
    args: () => ["usage", root, "--method", "walk"],
    expected: { inodes: entries },
    before,
  });
}

async function onSlowCalls({ scratch, filesystem, files }: Bench, compete: Compete): Promise<void> {
  const backing = mountFor(scratch, filesystem, files(6000));
  const entries = entriesIn(growTree(`${backing}/tree`, 0, files(6000)));
  const { path } = await mountFuse(scratch, { backing, delayMicroseconds: 1000 });
  compete("Group only at 1 ms a call", {
    args: ({ group }) => ["prepare", `${path}/tree`, "--group", group, "--modes", "keep"],
    expected: { changed: entries },
    before: () => writeFileSync("/proc/sys/vm/drop_caches", "2"),
  });
}

export async function benchReleased(bench: Bench): Promise<void> {
  const { scratch, peers, report, filesystem } = bench;
  const version = releases[lastRelease];
  const oldCli = [process.execPath, join(await releasedBuild(lastRelease), "dist/cli.cjs")];
  const oldState = ["--state-dir", scratch.dir()];
  const compete: Compete = (work, { args, expected, before, rounds = bench.rounds }) => {
    const { ours, theirs } = race({
      rounds,
      commands: {
        ours: (state) => peers.volready(...args(state), "--json"),
        theirs: (state) => [...oldCli, ...args(state), "--json", ...oldState],
      },
      before,
      verify: (_, output) => {
        const result = JSON.parse(output);
        assert.deepEqual(result, { ...result, ...expected });
      },
    });
    report.compare(work, filesystem, ours, version, theirs, 0.9);
    report.tableRow(`Against ${version} | XFS | ext4`, [work, ratioCell(ours, theirs)], { joins: true });
  };
  onFastDisk(bench, compete);
  onColdDisk(bench, compete);
  await onSlowCalls(bench, compete);
}
