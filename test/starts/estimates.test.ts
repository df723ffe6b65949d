import { expect, it } from "vitest";
import { prepare } from "../../src/index.ts";
import { stateDirOf } from "../support/engine.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, useScratch } from "../support/needs.ts";
import { shell } from "../support/run.ts";

describeWith([disk("xfs")], "a walk's progress", () => {
  const scratch = useScratch();
  const fill = (path: string) => Number(shell(path, "seq 1500 | xargs touch; find . | wc -l"));

  /** The cap makes the walk last for several reports. */
  async function reportsOf(path: string, group: number) {
    const reports = [];
    const { state } = await prepare(
      { path, group },
      { stateDir: stateDirOf(scratch()), maxCallsPerSecond: 2000, onProgress: (seen) => reports.push(seen) },
    );
    const midway = reports.filter(({ scanned }) => scanned > 1 && scanned < 1500);
    expect([state, midway.length > 0]).toEqual(["done", true]);
    return midway;
  }

  it("has a share done and a time left on a whole filesystem, from its inode count", async () => {
    const path = mountDisk(scratch(), "xfs");
    const entries = fill(path);
    for (const { expected, scanned, shareDone, secondsLeft } of await reportsOf(path, 2000)) {
      // XFS has a few inodes of its own.
      expect(Math.abs(expected - entries)).toBeLessThan(10);
      expect(shareDone).toBeCloseTo(scanned / entries, 1);
      expect(secondsLeft).toBeGreaterThanOrEqual(0);
    }
  });

  it("has none in a directory that was never walked, and then has the last walk's count", async () => {
    const path = scratch().dir(mountDisk(scratch(), "xfs"));
    const entries = fill(path);
    for (const report of await reportsOf(path, 2000)) expect(report).not.toHaveProperty("shareDone");
    for (const report of await reportsOf(path, 3000)) expect(report.expected).toBe(entries);
  });

  it("has none once the tree has outgrown the guess", async () => {
    const path = scratch().dir(mountDisk(scratch(), "xfs"));
    shell(path, "seq 100 | xargs touch");
    await prepare({ path, group: 2000 }, { stateDir: stateDirOf(scratch()) });
    fill(path);
    const late = (await reportsOf(path, 3000)).filter(({ scanned }) => scanned > 101);
    expect(new Set(late.map(({ shareDone }) => shareDone))).toEqual(new Set([undefined]));
  });
});
