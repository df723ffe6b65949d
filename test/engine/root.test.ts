// What is decided at the root: the order of writes, root match, the mark, and one writer a tree.
import { lstatSync, readdirSync } from "node:fs";
import { expect, it } from "vitest";
import { commands, labelA, labelB, stateDirOf, treesOn } from "../support/engine.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountBind } from "../support/mounts.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { labelOf, markOf, notPreparedFor } from "../support/oracle.ts";
import { shell } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";

const skipped = { action: "skipped", reason: "root-matches" };

describeWith([disk("ext4"), program("getfattr", "chattr")], "root match and the mark", () => {
  const scratch = useScratch();
  const newTree = treesOn(scratch, "ext4");
  const { prepare, check } = commands(scratch);

  it("leaves a matching part alone while the other is walked", async () => {
    const tree = newTree("touch file");
    await prepare(tree, "--group", 2000, "--label", labelA);
    shell(tree, "chgrp 7 file");
    expect((await prepare(tree, "--group", 2000, "--label", labelB)).json).toMatchObject({
      ownership: skipped,
      label: { action: "applied" },
    });
    expect([lstatSync(`${tree}/file`).gid, labelOf(`${tree}/file`)]).toEqual([7, `${labelB}\0`]);

    shell(tree, "setfattr -n security.selinux -v odd file");
    expect((await prepare(tree, "--group", 3000, "--label", labelB)).json).toMatchObject({
      ownership: { action: "applied" },
      label: skipped,
    });
    expect([lstatSync(`${tree}/file`).gid, labelOf(`${tree}/file`)]).toEqual([3000, "odd"]);
  });

  /** A tree in group 2000 with label A, after a job with these wishes failed on one file. */
  async function interrupted(...wishes) {
    const tree = newTree("touch file stuck");
    await prepare(tree, "--group", 2000, "--label", labelA);
    shell(tree, "chattr +i stuck");
    expect((await prepare(tree, ...wishes)).json).toMatchObject({ state: "failed", mark: "xattr" });
    shell(tree, "chattr -i stuck");
    return tree;
  }

  it("takes setgid from a root of another group, so that kubelet's test fails too", async () => {
    const tree = await interrupted("--group", 3000);
    expect(shell(tree, "stat -c '%g %a' .")).toBe("2000 775\n");
  });

  it("clears only the part that was walked", async () => {
    const tree = await interrupted("--group", 3000, "--modes", "keep", "--label", labelB);
    expect((await check(tree, "--label", labelA)).json.label.action).toBe("applied");
    expect((await prepare(tree, "--label", labelA)).json).toMatchObject({ state: "done", changed: 1 });
    expect((await prepare(tree, "--label", labelA)).json.state).toBe("skipped");
    expect((await prepare(tree, "--group", 2000)).json).toMatchObject({ state: "done", changed: 1 });
    expect(markOf(tree)).toBeUndefined();
  });

  it.each([[["--group", 2000, "--root-only"]], [["--owner", 0]], [["--label", labelB]]])(
    "does not skip falsely after the narrower job %j",
    async (narrower) => {
      const tree = await interrupted("--group", 3000, "--modes", "keep");
      expect((await prepare(tree, ...narrower)).status).toBe(0);
      expect((await prepare(tree, "--group", 2000)).json.state).toBe("done");
      expect(notPreparedFor(tree, 2000)).toEqual([]);
    },
  );

  it("does not let a job for the group clear the mark of an unfinished change of owner", async () => {
    const tree = await interrupted("--owner", 1000);
    await prepare(tree, "--group", 2000);
    expect((await prepare(tree, "--owner", 0)).json.state).toBe("done");
    expect(lstatSync(`${tree}/file`).uid).toBe(0);
  });

  it("clears the mark when a job that leaves out the obstacle runs to its end", async () => {
    const tree = await interrupted("--group", 3000);
    expect((await prepare(tree, "--group", 3000, "--exclude", "stuck")).json.state).toBe("done");
    expect((await prepare(tree, "--group", 3000, "--exclude", "stuck")).json.state).toBe("skipped");
  });

  it.each(["garbage", '""', "0x00ff", `$(head -c 3000 /dev/zero | tr '\\0' x)`])(
    "does not skip under the unreadable mark %s",
    async (value) => {
      const tree = newTree("touch file");
      await prepare(tree, "--group", 2000);
      shell(tree, `chgrp 7 file; setfattr -n trusted.volready.pending -v ${value} .`);
      expect((await prepare(tree, "--group", 2000)).json).toMatchObject({ state: "done", changed: 1 });
    },
  );
});

describeWith([fuse, program("getfattr")], "a walk seen from the filesystem", () => {
  const scratch = useScratch();
  const { prepare, check, usage } = commands(scratch);

  async function volume(options) {
    const mount = await mountFuse(scratch(), { cacheSeconds: 0, ...options });
    fillTree(mount.backing, 3, 5);
    return mount;
  }

  it("reads no directory for a skip", async () => {
    const mount = await volume();
    await prepare(mount.path, "--group", 2000, "--label", labelA);
    await mount.resetStats();
    expect((await prepare(mount.path, "--group", 2000, "--label", labelA)).json.state).toBe("skipped");
    expect((await mount.stats()).calls).toMatchObject({ readdir: 0, lookup: 0, chown: 0, setxattr: 0 });
  });

  it("never enters an excluded directory", async () => {
    const mount = await volume();
    await mount.inject({ ops: ["readdir", "chown", "chmod", "setxattr"], error: "EROFS", path: "d1*" });
    expect((await prepare(mount.path, "--group", 2000, "--exclude", "d1")).json.state).toBe("done");
    expect((await mount.stats()).injected).toBe(0);
  });

  it("marks the root and syncs it before the first write, and writes the root last", async () => {
    const mount = await volume();
    await mount.inject({ ops: ["chown", "chmod", "setxattr"], error: "hang", path: "d*" });
    const running = prepare(mount.path, "--group", 2000, "--label", labelA);
    await mount.untilHanging();
    expect(markOf(mount.backing)).toBeDefined();
    expect((await mount.stats()).calls.fsync).toBeGreaterThan(0);
    expect([lstatSync(mount.backing).gid, labelOf(mount.backing)]).toEqual([0, undefined]);
    await mount.clear();
    expect((await running).json).toMatchObject({ state: "done", mark: "xattr" });
    expect(markOf(mount.backing)).toBeUndefined();
  });

  it("skips the label on a filesystem without labels, and marks in the state directory", async () => {
    const mount = await volume({ xattrs: false });
    expect((await prepare(mount.path, "--group", 2000, "--label", labelA)).json).toMatchObject({
      state: "done",
      mark: "state-dir",
      label: { action: "skipped", reason: "unsupported" },
    });
    expect(
      readdirSync(stateDirOf(scratch()), { recursive: true, withFileTypes: true }).filter((entry) =>
        entry.isFile(),
      ),
    ).toEqual([]);
    expect((await prepare(mount.path, "--group", 2000, "--label", labelA)).json.state).toBe("skipped");
  });

  it("admits one writer to a tree, however it is spelt, and to its parents and children", async () => {
    const mount = await volume();
    shell(mount.backing, "mkdir d0/child");
    const alias = mountBind(`${mount.path}/d0`, scratch().dir());
    await mount.inject({ ops: ["chown"], error: "hang", path: "d0/f1" });
    const first = prepare(`${mount.path}/d0`, "--group", 2000);
    await mount.untilHanging();

    for (const rival of [
      `${mount.path}/d0`,
      `${mount.path}/d1/../d0/`,
      alias,
      mount.path,
      `${mount.path}/d0/child`,
      `${alias}/child`,
    ]) {
      const result = await prepare(rival, "--group", 3000);
      expect([result.status, result.json.error?.code], rival).toEqual([75, "conflict"]);
    }
    expect((await prepare(`${mount.path}/d1`, "--group", 3000)).json.state).toBe("done");
    expect((await check(alias, "--group", 3000)).status).toBe(1);
    expect((await usage(alias)).status).toBe(0);

    await mount.clear();
    expect((await first).json.state).toBe("done");
    expect(notPreparedFor(`${mount.backing}/d0`, 2000)).toEqual([]);
  });
});
