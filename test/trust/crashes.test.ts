import { lstatSync, rmSync } from "node:fs";
import { setImmediate } from "node:timers/promises";
import fc from "fast-check";
import { expect, it } from "vitest";
import { prepare } from "../../src/index.ts";
import { startCli } from "../support/cli.ts";
import { disks, labelA, labelB, stateDirOf, treesOn } from "../support/engine.ts";
import { mountFuse } from "../support/fuse.ts";
import { unmount } from "../support/mounts.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { markOf, notPreparedFor, snapshot } from "../support/oracle.ts";
import { shell, sized, until } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";

const old = { group: 2000, owner: 1000, label: labelA };
const next = { group: 3000, owner: 1001, label: labelB };
const pick = (state, fields) => Object.fromEntries(fields.map((field) => [field, state[field]]));
const flagsOf = (wishes) => Object.entries(wishes).flatMap(([field, value]) => [`--${field}`, value]);

const wrongEntries = (tree, { group, owner, label }) =>
  [...snapshot(tree)]
    .filter(
      ([, is]) =>
        is.gid !== (group ?? is.gid) || is.uid !== (owner ?? is.uid) || (label && is.label !== `${label}\0`),
    )
    .map(([path]) => path);

/** Where kubelet's root test passes, kubelet would skip, so the whole tree must be right. */
function expectKubeletNotMisled(tree) {
  const { gid, mode } = lstatSync(tree);
  if ((mode & 0o2770) === 0o2770) expect(notPreparedFor(tree, gid)).toEqual([]);
}

for (const [seed, type] of disks.entries()) {
  describeWith([disk(type), program("getfattr")], `SIGKILL on ${type}`, () => {
    const scratch = useScratch();
    const newTree = treesOn(scratch, type);

    it("leads to no false skip and no wrong entry, at seeded moments", {
      timeout: sized(200_000, 900_000),
    }, async () => {
      const path = newTree();
      const names = fillTree(path, 20, 100);
      const stateDir = stateDirOf(scratch());
      const moment = fc.record({
        fields: fc.subarray(["group", "owner", "label"], { minLength: 1 }),
        after: fc.oneof(
          fc.constant("."),
          ...Array(5).fill(fc.tuple(fc.nat(19), fc.nat(99)).map(([d, f]) => `d${d}/f${f}`)),
        ),
        goBack: fc.boolean(),
      });
      let halfDone = 0;

      for (const { fields, after, goBack } of fc.sample(moment, {
        seed,
        numRuns: sized(12, 100),
        unbiased: true,
      })) {
        await prepare({ path, ...old, policy: "always" }, { stateDir });
        const ctime = () => lstatSync(`${path}/${after}`, { bigint: true }).ctimeNs;
        const untouched = ctime();
        const { child, finished } = startCli(["prepare", path, ...flagsOf(pick(next, fields))], { stateDir });
        while (child.exitCode === null && ctime() === untouched) await setImmediate();
        child.kill("SIGKILL");
        await finished;
        rmSync(stateDir, { recursive: true, force: true });
        expectKubeletNotMisled(path);

        const wishes = pick(goBack ? old : next, fields);
        const left = wrongEntries(path, wishes).filter((name) => name !== ".").length;
        if (left > 0 && left < names - 1) halfDone++;
        const result = await prepare({ path, ...wishes }, { stateDir });
        expect(wrongEntries(path, wishes)).toEqual([]);
        expect(markOf(path)).toBeUndefined();
        // A rerun writes only what is left, and the root. But after 64 wrong labels, up to 15 go unread.
        const unread = fields.includes("label") ? 15 * Math.floor(left / 64) : 0;
        expect(result.changed).toBeLessThanOrEqual(left + 1 + unread);
      }
      expect(halfDone).toBeGreaterThan(0);
    });
  });
}

describeWith([fuse, program("getfattr")], "SIGKILL after each single write", () => {
  const scratch = useScratch();

  it.each([
    ["an xattr", true],
    ["the state directory, across a remount", false],
  ])("leads to no false skip with the mark in %s", { timeout: 300_000 }, async (_, xattrs) => {
    const fields = xattrs ? ["group", "label"] : ["group"];
    const stateDir = stateDirOf(scratch());
    const backing = scratch().dir();
    const point = scratch().dir();
    shell(backing, "mkdir dir; touch dir/file");
    const mountVolume = () => mountFuse(scratch(), { backing, point, xattrs, cacheSeconds: 0 });
    let mount = await mountVolume();

    for (let writes = 0; ; writes++) {
      await prepare({ path: point, ...pick(old, fields), policy: "always" }, { stateDir });
      shell(backing, "chmod 600 dir/file");
      await mount.inject({ ops: ["chown", "chmod", "setxattr", "removexattr"], error: "hang", skip: writes });
      const { child, finished } = startCli(
        ["prepare", point, "--threads", 1, ...flagsOf(pick(next, fields))],
        { stateDir },
      );
      await until(
        "it hangs or ends",
        async () => child.exitCode !== null || (await mount.stats()).hanging > 0,
      );
      child.kill("SIGKILL");
      await mount.clear();
      if ((await finished).status === 0) {
        expect(writes).toBeGreaterThan(4);
        return;
      }
      if (lstatSync(backing).gid === next.group) expectKubeletNotMisled(backing);
      else if (lstatSync(`${backing}/dir/file`).gid === next.group)
        expect(lstatSync(backing).mode & 0o2000).toBe(0);

      unmount(point);
      // Another mount takes the freed device number, as may happen on a node.
      await mountFuse(scratch());
      mount = await mountVolume();
      // With `keep`, the missing setgid bit cannot stand in for the mark.
      await prepare({ path: point, ...pick(old, fields), modes: "keep" }, { stateDir });
      expect(wrongEntries(backing, pick(old, fields)), `after ${writes} writes`).toEqual([]);
    }
  });
});
