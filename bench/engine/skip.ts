// What a skip costs through the CLI, which is nearly all start-up.
import assert from "node:assert/strict";
import { run } from "../../test/support/run.ts";
import { race } from "./race.ts";
import type { Bench } from "./report.ts";
import { freshState, growTree, mountFor } from "./tree.ts";

export function benchSkip({ scratch, peers, report, filesystem, rounds }: Bench): void {
  const root = growTree(`${mountFor(scratch, filesystem, 1000)}/volume`, 0, 1000);
  const { group, label } = freshState();
  const prepare = peers.volready("prepare", root, "--group", group, "--label", label);
  run("env", ...prepare);
  const times = race({
    rounds: rounds * 10 + 1,
    commands: { ours: () => prepare, node: () => [process.execPath, "-e", "0"] },
    verify: (_, output, name) => assert.match(output, name === "ours" ? /skipped ownership and label/ : /^$/),
  });
  report.compare("a skip through the CLI", filesystem, times.ours, "node -e 0", times.node, 1 / 2.5);
}
