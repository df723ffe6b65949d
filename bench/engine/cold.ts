// A volume as a starting pod finds it: a whole filesystem, just mounted, on a disk that takes 1 ms for each I/O.
import assert from "node:assert/strict";
import { du, notPreparedFor } from "../../test/support/oracle.ts";
import { run } from "../../test/support/run.ts";
import { SlowDisk } from "../support/slow-disk.ts";
import { type Race, race, type Timing } from "./race.ts";
import type { Bench } from "./report.ts";
import { freshState, growTree, type State } from "./tree.ts";

const coldDisk = "cold disk";
const fixedThreads = [8, 32, 96];

interface Contest {
  work: string;
  target: Record<Bench["filesystem"], number>;
  ours(state: State): string[];
  peer: string;
  theirs(state: State): string[];
  verify: Race<string>["verify"];
}

function compete({ report, filesystem, rounds }: Bench, disk: SlowDisk, contest: Contest): void {
  const { ours, theirs, peer } = contest;
  const reads = new Map<string, number>();
  const fixed = fixedThreads.map((count) => [
    `--threads ${count}`,
    (state: State) => [...ours(state), "--threads", `${count}`],
  ]);
  const times: Record<string, Timing> = race({
    rounds,
    commands: { ours, theirs, ...Object.fromEntries(fixed) },
    sleeper: "theirs",
    before: () => disk.remountCold(),
    verify: (state, output, name) => {
      reads.set(name, disk.requestsSinceMount().reads);
      disk.remountFast();
      contest.verify(state, output, name);
    },
  });
  const { ours: automatic, theirs: slow, ...others } = times;
  const [best] = Object.entries(others).sort(([, a], [, b]) => a.seconds - b.seconds);
  assert.ok(automatic && slow && best);
  const work = `${coldDisk}, ${contest.work}`;
  report.compare(work, filesystem, automatic, peer, slow, contest.target[filesystem]);
  report.compare(work, filesystem, automatic, ...best, 0.9);
  report.note(work, filesystem, `${reads.get("ours")} device reads against ${peer} ${reads.get("theirs")}`);
}

export function benchCold(bench: Bench): void {
  const { scratch, peers, filesystem, files } = bench;
  const disk = new SlowDisk(scratch, filesystem, { files: files(200_000) });
  const root = disk.path;
  const kubelet = ({ group }: State): string[] => [peers.today, root, group, "-"];
  const expectPreparedFor = ({ group }: State): void =>
    assert.deepEqual(notPreparedFor(root, Number(group)), []);
  let last = freshState();
  disk.fill(() => {
    growTree(root, 0, files(200_000));
    run("env", ...peers.volready("prepare", root, "--group", last.group));
  });

  compete(bench, disk, {
    work: "a change of group",
    target: { xfs: 7, ext4: 5.5 },
    ours: ({ group }) => peers.volready("prepare", root, "--group", group),
    peer: "kubelet's algorithm",
    theirs: kubelet,
    verify: (state) => {
      expectPreparedFor(state);
      last = state;
    },
  });

  const { bytes, inodes } = du(root);
  compete(bench, disk, {
    work: "already right",
    target: { xfs: 18, ext4: 7 },
    ours: () => peers.volready("prepare", root, "--group", last.group, "--policy", "always", "--json"),
    peer: "kubelet's algorithm",
    theirs: () => kubelet(last),
    verify: (_, output, name) => {
      if (name === "theirs") return expectPreparedFor(last);
      const { scanned, changed } = JSON.parse(output);
      assert.deepEqual({ scanned, changed }, { scanned: inodes, changed: 0 });
    },
  });

  compete(bench, disk, {
    work: "usage by walking",
    target: { xfs: 9, ext4: 5 },
    ours: () => peers.volready("usage", root, "--method", "walk", "--json"),
    peer: "du",
    theirs: () => ["du", "-sxB1", root],
    verify: (_, output, name) =>
      assert.equal(name === "theirs" ? Number.parseInt(output, 10) : JSON.parse(output).bytes, bytes),
  });
}
