// Local storage: every kind of walk on one tree, against the tool that does it today.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { du } from "../../test/support/oracle.ts";
import { run } from "../../test/support/run.ts";
import { asOldKernel } from "../../test/support/tools.ts";
import { race, type Timing } from "./race.ts";
import { type Bench, nameOf, ratioCell } from "./report.ts";
import {
  expectGroup,
  expectLabel,
  expectPrepared,
  freshState,
  growTree,
  mountFor,
  narrowModes,
  type State,
} from "./tree.ts";

function makeVolume({ scratch, filesystem, files }: Bench, count: number): { mount: string; root: string } {
  const mount = mountFor(scratch, filesystem, files(count));
  return { mount, root: growTree(`${mount}/volume`, 0, files(count)) };
}

function raceEverything({ peers, report, filesystem, rounds }: Bench, root: string): void {
  const ours = ({ group, label }: State): string[] =>
    peers.volready("prepare", root, "--group", group, "--label", label);
  const today = ({ group, label }: State): string[] => [peers.today, root, group, label];
  let last = freshState();
  const wrong = race({
    rounds,
    commands: {
      ours,
      today,
      floor: ({ group, label }) => [peers.floor, root, group, label],
      oldKernel: (state) => [...asOldKernel(), ...ours(state)],
    },
    before: () => narrowModes(root),
    verify: (state) => {
      expectPrepared(root, state);
      last = state;
    },
  });
  const work = "group, modes and label, all wrong";
  report.compare(work, filesystem, wrong.ours, "today's stack", wrong.today, 2);
  report.compare(work, filesystem, wrong.ours, "the floor", wrong.floor, 1 / 1.15);
  report.compare(
    "the same, without fchmodat2",
    filesystem,
    wrong.oldKernel,
    "today's stack",
    wrong.today,
    1.7,
  );

  const right = race({
    rounds,
    commands: { ours: () => [...ours(last), "--policy", "always"], today: () => today(last) },
    verify: () => expectPrepared(root, last),
  });
  report.compare("the same, all already right", filesystem, right.ours, "today's stack", right.today, 6);
}

/** For the table of local storage in docs/performance.md. */
function tabulate(
  { report, filesystem }: Pick<Bench, "report" | "filesystem">,
  row: string,
  ours: Timing,
  theirs: Timing,
): void {
  report.tableCell("Work, and its peer", row, nameOf(filesystem), ratioCell(ours, theirs));
}

export function benchGroup(bench: Bench): void {
  const { peers, report, filesystem, rounds } = bench;
  const { root } = makeVolume(bench, 300_000);
  const commands = {
    ours: ({ group }: State) => peers.volready("prepare", root, "--group", group, "--modes", "keep"),
    chown: ({ group }: State) => ["chown", "-R", `:${group}`, root],
  };
  const verify = (state: State): void => expectGroup(root, state);
  const warm = race({ rounds: rounds * 2 + 1, commands, verify });
  tabulate(bench, "Group only, warm; `chown -R`", warm.ours, warm.chown);
  report.compare(
    "group only, warm",
    filesystem,
    warm.ours,
    "chown -R",
    warm.chown,
    { xfs: 1, ext4: 1.4 }[filesystem],
  );

  const dropCaches = (): void => {
    run("sync");
    writeFileSync("/proc/sys/vm/drop_caches", "3");
    // It is the volume that should be cold, not the programs.
    run("env", ...peers.volready("prepare", "--help"));
    run("chown", "--version");
  };
  const cold = race({ rounds, commands, verify, before: dropCaches });
  report.compare("group only, cold", filesystem, cold.ours, "chown -R", cold.chown, 1.4);
}

function raceLabel({ peers, report, filesystem, rounds }: Bench, root: string, mount: string): void {
  const times = race({
    rounds,
    commands: {
      ours: ({ label }) => peers.volready("prepare", root, "--label", label),
      whole: ({ label }) => peers.volready("prepare", mount, "--label", label),
      chcon: ({ label }) => ["chcon", "-R", label, root],
      library: ({ label }) => [peers.today, root, "-", label],
    },
    verify: (state) => expectLabel(root, state),
  });
  for (const [work, ours, overLibrary] of [
    ["label only", times.ours, 1],
    ["label only, a whole filesystem", times.whole, 1.2],
  ] as const) {
    report.compare(work, filesystem, ours, "chcon -R", times.chcon, 1.2);
    report.compare(work, filesystem, ours, "the runtimes' library", times.library, overLibrary);
  }
}

export function benchPrepare(bench: Bench): void {
  const { mount, root } = makeVolume(bench, 300_000);
  raceEverything(bench, root);
  raceLabel(bench, root, mount);
}

export function benchUsage(bench: Bench): void {
  const { peers, report, filesystem, rounds } = bench;
  const { root } = makeVolume(bench, 500_000);
  run("sync");
  const expected = du(root);
  const { dua } = peers;
  const times = race<string>({
    rounds: rounds * 2 + 1,
    commands: {
      ours: () => peers.volready("usage", root, "--json"),
      du: () => ["du", "-sxB1", root],
      gdu: () => ["gdu", "--non-interactive", "--no-progress", "--summarize", root],
      ...(dua && { dua: () => [dua, "aggregate", root] }),
    },
    verify: (_, output, name) => {
      if (name === "ours") assert.deepEqual(JSON.parse(output), { path: root, ...expected, method: "walk" });
      else assert.match(output, /[1-9]/);
    },
  });
  if (times.ours && times.du) tabulate(bench, "Usage, warm; `du`", times.ours, times.du);
  for (const [peer, target] of [
    ["du", 1.5],
    ["gdu", 1],
    ["dua", 1],
  ] as const) {
    const [ours, theirs] = [times.ours, times[peer]];
    if (ours && theirs) report.compare("usage, warm", filesystem, ours, peer, theirs, target);
    else report.note("usage, warm", filesystem, `${peer} is not installed`);
  }
}
