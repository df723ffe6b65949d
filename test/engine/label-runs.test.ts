import { readFileSync } from "node:fs";
import { expect, it } from "vitest";
import { prepare } from "../../src/index.ts";
import { commands } from "../support/engine.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, program, root, useScratch } from "../support/needs.ts";
import { notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { shell } from "../support/run.ts";
import { withScratch } from "../support/scratch.ts";
import { fillDirectory, fillTree } from "../support/trees.ts";

const label = "system_u:object_r:container_file_t:s0:c1,c2";

describeWith([root], "a long run of wrong labels, where most go unread", () => {
  it("labels every entry, and still gives a correct one no write", () =>
    withScratch(async (scratch) => {
      const path = scratch.dir();
      fillDirectory(path, 3000);
      shell(path, `chgrp 2000 f*07; chmod 660 f*07; setfattr -n security.selinux -v ${label} f*07`);
      const before = snapshot(path);
      const result = await prepare({ path, group: 2000, label }, { threads: 1, stateDir: scratch.dir() });

      const after = snapshot(path);
      expect(result).toMatchObject({ state: "done", changed: 3001 - 29 });
      expect(touchedBetween(before, after).filter((name) => name.endsWith("07"))).toEqual([]);
      expect(notPreparedFor(path, 2000)).toEqual([]);
      expect([...after].filter(([, entry]) => entry.label?.replace(/\0$/, "") !== label)).toEqual([]);
    }));
});

describeWith([disk("xfs"), program("strace", "getfattr", "chattr")], "the system calls of a walk", () => {
  const scratch = useScratch();

  /** Prepares a tree on one thread, and counts the calls of that thread by name. */
  async function traced(path, ...flags) {
    const log = `${scratch().dir()}/calls`;
    const { prepare } = commands(scratch, () => ({ prefix: ["strace", "-f", "-o", log] }));
    const { json } = await prepare(path, "--threads", 1, "--policy", "always", ...flags);
    const lines = [...readFileSync(log, "utf8").matchAll(/^(\d+) +(\w+)\((.*)/gm)];
    const workers = new Set(lines.filter((line) => line[3].includes("volready-walk")).map((line) => line[1]));
    const names = lines.filter((line) => workers.has(line[1])).map((line) => line[2]);
    return { json, count: (pattern) => names.filter((name) => pattern.test(name)).length };
  }

  it("read few labels where all are wrong, and write none where all are right", async () => {
    const path = mountDisk(scratch(), "xfs");
    fillDirectory(path, 1000);
    const wrong = await traced(path, "--label", label);
    expect(wrong.json).toMatchObject({ state: "done", changed: 1001 });
    expect(wrong.count(/setxattr/)).toBeGreaterThanOrEqual(1000);
    expect(wrong.count(/getxattr/)).toBeLessThan(150);

    const before = snapshot(path);
    expect([...before].filter(([, entry]) => entry.label !== `${label}\0`)).toEqual([]);
    const right = await traced(path, "--label", label);
    expect(right.count(/getxattr/)).toBeGreaterThanOrEqual(1000);
    expect(touchedBetween(before, snapshot(path))).toEqual([]);
  });

  it("make no failure of an immutable file whose label is right, in a run of wrong ones", async () => {
    const path = mountDisk(scratch(), "xfs");
    fillDirectory(path, 1000);
    shell(path, `setfattr -n security.selinux -v ${label} f*07; chattr +i f*07`);
    const { json } = await commands(scratch).prepare(path, "--label", label, "--threads", 1);
    expect(json).toMatchObject({ state: "done", failed: 0, changed: 1001 - 9 });
  });

  it("are a stat and a chown for each file, and a few for each directory, to change a group", async () => {
    const path = mountDisk(scratch(), "xfs");
    fillTree(path, 20, 60);
    const { json, count } = await traced(path, "--group", 2000, "--modes", "keep");
    expect(json).toMatchObject({ state: "done", changed: 1221 });
    expect(count(/chown/)).toBeGreaterThanOrEqual(1220);
    // A traced call is slow, which makes the batches short, and each batch costs one more stat.
    expect(count(/./)).toBeLessThanOrEqual(3 * 1220 + 20 * 10);
  });
});
