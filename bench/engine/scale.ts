// Whether time for each entry, and memory, stay level on a tree ten times as large.
import { race, type Timing } from "./race.ts";
import type { Bench } from "./report.ts";
import { expectPrepared, growTree, mountFor } from "./tree.ts";

export function benchScale({ scratch, peers, report, filesystem, rounds, files }: Bench): void {
  const mount = mountFor(scratch, filesystem, files(3_300_000));
  const measure = (count: number): Timing & { microseconds: number } => {
    const root = growTree(`${mount}/${count}`, 0, count);
    const { ours } = race({
      rounds,
      commands: {
        ours: ({ group, label }) => peers.volready("prepare", root, "--group", group, "--label", label),
      },
      verify: (state) => expectPrepared(root, state),
    });
    const microseconds = (ours.seconds * 1e6) / count;
    report.note(
      `scale, ${count} files`,
      filesystem,
      `${microseconds.toFixed(2)} µs a file, ${ours.megabytes.toFixed(1)} MB`,
    );
    return { ...ours, microseconds };
  };
  const [small, large] = [measure(files(300_000)), measure(files(3_000_000))];
  const growth = (large.microseconds / small.microseconds - 1) * 100;
  const memory = large.megabytes - small.megabytes;
  const verdict = growth <= 30 && memory <= 20 ? "meets" : "MISSES";
  report.note(
    "scale, growth",
    filesystem,
    `time ${growth.toFixed(0)}%, memory ${memory.toFixed(1)} MB  ${verdict} 30%, 20 MB`,
  );
}
