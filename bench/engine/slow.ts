// A filesystem that adds 1 ms to each call, as NFS and CephFS do.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { mountFuse } from "../../test/support/fuse.ts";
import { du } from "../../test/support/oracle.ts";
import { race } from "./race.ts";
import type { Bench } from "./report.ts";
import { expectGroup, growTree, mountFor } from "./tree.ts";

export async function benchSlow({ scratch, peers, report, filesystem, rounds, files }: Bench): Promise<void> {
  // The peers take half a minute a run, nearly all of it asleep, so their times hardly vary.
  const fewRounds = Math.ceil(rounds / 3);
  const backing = mountFor(scratch, filesystem, files(6000));
  growTree(`${backing}/tree`, 0, files(6000));
  growTree(`${backing}/flat`, 0, files(6000), { flat: true });
  const { path } = await mountFuse(scratch, { backing, delayMicroseconds: 1000 });
  // Otherwise a run would find the names and attributes of the one before still cached.
  const before = (): void => writeFileSync("/proc/sys/vm/drop_caches", "2");

  for (const [shape, words] of [
    ["tree", "a tree"],
    ["flat", "one directory"],
  ]) {
    const root = `${path}/${shape}`;
    const times = race({
      rounds: fewRounds,
      commands: {
        ours: ({ group }) => peers.volready("prepare", root, "--group", group, "--modes", "keep"),
        chown: ({ group }) => ["chown", "-R", `:${group}`, root],
      },
      before,
      verify: (state) => expectGroup(`${backing}/${shape}`, state),
    });
    report.compare(
      `group only at 1 ms a call, ${words}`,
      filesystem,
      times.ours,
      "chown -R",
      times.chown,
      25,
    );
  }

  const { bytes } = du(`${backing}/tree`);
  const times = race({
    rounds: fewRounds,
    commands: {
      ours: () => peers.volready("usage", `${path}/tree`, "--json"),
      du: () => ["du", "-sxB1", `${path}/tree`],
    },
    before,
    verify: (_, output, name) =>
      assert.equal(name === "du" ? Number.parseInt(output, 10) : JSON.parse(output).bytes, bytes),
  });
  report.compare("usage at 1 ms a call", filesystem, times.ours, "du", times.du, 8);
}
