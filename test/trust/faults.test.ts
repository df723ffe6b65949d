import { lstatSync } from "node:fs";
import { dirname } from "node:path";
import { expect, it } from "vitest";
import { runCli } from "../support/cli.ts";
import { commands, labelA, routes } from "../support/engine.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountDisk, mountTmpfs } from "../support/mounts.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { du, labelOf, markOf, notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { shell } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";

const wishes = ["--group", 2000, "--label", labelA];

function expectPrepared(tree) {
  expect(notPreparedFor(tree, 2000)).toEqual([]);
  expect(new Set([...snapshot(tree).values()].map((entry) => entry.label))).toEqual(new Set([`${labelA}\0`]));
}

describeWith([fuse, program("getfattr")], "faults of the storage", () => {
  const scratch = useScratch();
  const { prepare, check, usage } = commands(scratch);

  async function volume(directories = 3, files = 4, options = {}) {
    const mount = await mountFuse(scratch(), { cacheSeconds: 0, ...options });
    return { ...mount, names: fillTree(mount.backing, directories, files) };
  }

  it.each([
    ["lookup", "EIO", "d1/f2"],
    ["lookup", "EIO", "d1"],
    ["readdir", "EIO", "d1"],
    ["readdir", "EIO", "."],
    ["readdir", "ESTALE", "d1"],
    ["chown", "EIO", "d1/f2"],
    ["chown", "EDQUOT", "d1/f2"],
    ["chown", "ESTALE", "d1/f2"],
    ["chown", "ENOENT", "d1"],
    ["chown", "ENOENT", "d1/f2"],
    ["chmod", "ENOENT", "d1"],
    ["setxattr", "ENOENT", "d1/f2"],
    ["lookup", "ENOENT", "d1"],
    ["readdir", "ENOENT", "d1"],
    ["chown", "EROFS", "d1"],
    ["chown", "EIO", "."],
    ["chmod", "EIO", "d1/f2"],
    ["chmod", "ENOTSUP", "d1/f2"],
    ["chmod", "EIO", "."],
    ["setxattr", "ENOSPC", "d1/f2"],
    ["setxattr", "EDQUOT", "d1"],
    ["setxattr", "EINVAL", "d1/f2"],
  ])("fails clearly when %s gives %s at %s, and a rerun mends the tree", async (op, error, path) => {
    const mount = await volume();
    await mount.inject({ ops: [op], error, path });
    const result = await prepare(mount.path, ...wishes);
    expect(result.status).toBe(1);
    expect(result.json).toMatchObject({ state: "failed", cause: expect.any(String) });
    expect(result.json.failures).toContainEqual({
      path,
      op: expect.any(String),
      code: expect.stringMatching(error.replace("ENOTSUP", "NOTSUP")),
    });
    if (path !== ".") expect([lstatSync(mount.backing).gid, labelOf(mount.backing)]).toEqual([0, undefined]);

    await mount.clear();
    expect((await prepare(mount.path, ...wishes)).json.state).toBe("done");
    expectPrepared(mount.backing);
    expect(markOf(mount.backing)).toBeUndefined();
  });

  it.each([
    ["EPERM", /squash/i],
    ["EROFS", /read-only/i],
    ["ESTALE", /stale/i],
  ])("ends early with one cause when every chown gives %s", async (error, cause) => {
    const mount = await volume(10, 300, { cacheSeconds: 1 });
    await mount.inject({ ops: ["chown"], error });
    const result = await prepare(mount.path, "--group", 2000);
    expect([result.status, result.json.cause]).toEqual([1, expect.stringMatching(cause)]);
    expect((await mount.stats()).calls.chown).toBeLessThan(mount.names / 3);
  });

  it.each([
    "lookup",
    "getattr",
    "readdir",
    "chown",
    "chmod",
    "getxattr",
    "setxattr",
    "removexattr",
    "fsync",
    "statfs",
  ])("repeats a %s that was interrupted", async (op) => {
    const mount = await volume();
    for (const skip of [0, 1, 5]) await mount.inject({ ops: [op], error: "EINTR", skip, times: 1 });
    expect((await prepare(mount.path, ...wishes)).json).toMatchObject({ state: "done" });
    expect((await mount.stats()).injected).toBeGreaterThan(0);
    await mount.clear();
    expectPrepared(mount.backing);
  });

  it.each(["lookup", "readdir"])("gives no clean check or usage when %s fails", async (op) => {
    const mount = await volume();
    await prepare(mount.path, ...wishes);
    await mount.inject({ ops: [op], error: "EIO", path: "d1" });
    for (const result of [await check(mount.path, ...wishes), await usage(mount.path)]) {
      expect([result.status, result.json.failures]).toMatchObject([1, [{ path: "d1", code: "EIO" }]]);
    }
  });

  it("counts an entry once, however many of its calls fail or miss it", async () => {
    const mount = await volume();
    await mount.inject({ ops: ["chown", "getxattr", "setxattr"], error: "ENOENT", path: "d0/f0" });
    await mount.inject({ ops: ["chown", "setxattr"], error: "EIO", path: "d1/f1" });
    expect((await prepare(mount.path, ...wishes)).json).toMatchObject({ vanished: 0, failed: 2 });
  });

  it("does not skip when the mark cannot be read", async () => {
    const mount = await volume();
    await prepare(mount.path, "--group", 2000);
    await mount.inject({ ops: ["getxattr"], error: "EIO", path: "." });
    shell(mount.backing, "chgrp 7 d1/f2");
    expect((await prepare(mount.path, "--group", 2000)).json).toMatchObject({ state: "done", changed: 1 });
  });

  it.each(["chown", "chmod"])("does not call a job done when the storage ignores %s", async (op) => {
    const mount = await volume();
    await mount.inject({ ops: [op], error: "ignore" });
    const result = await prepare(mount.path, "--group", 2000);
    expect([result.status, result.json.cause]).toEqual([1, expect.stringMatching(/did not keep/)]);
  });

  it("names the cause when the root itself is dead", async () => {
    const mount = await volume();
    await mount.inject({ ops: ["getattr", "statfs"], error: "ESTALE" });
    const result = await prepare(mount.path, ...wishes);
    expect(result.status).not.toBe(0);
    expect(result.json.error.message).toMatch(/stale/i);
  });

  it("does not take the loss of the root for a vanished entry", async () => {
    const mount = await volume();
    await mount.inject({ ops: ["chown"], error: "ENOENT", path: "." });
    expect((await prepare(mount.path, "--group", 2000)).json.state).toBe("failed");
  });

  it("writes nothing when neither the root nor a full state directory can hold the mark", async () => {
    const mount = await volume(3, 4, { xattrs: false });
    const stateDir = mountTmpfs(scratch(), undefined, "size=4k");
    shell(stateDir, "head -c 4096 /dev/zero > filler");
    const before = snapshot(mount.backing);
    const result = await runCli(["prepare", mount.path, "--group", 2000], { stateDir });
    expect(result.status).not.toBe(0);
    expect(result.stdout + result.stderr).toMatch(/ENOSPC|no space/i);
    expect(result.stdout + result.stderr).toContain(stateDir);
    expect(touchedBetween(before, snapshot(mount.backing))).toEqual([]);
  });

  it("goes on around a call that hangs, and waits for it before the root", async () => {
    const mount = await volume(3, 40);
    await mount.inject({ ops: ["chown"], error: "hang", path: "d1/f2" });
    const running = prepare(mount.path, "--group", 2000);
    await mount.untilHanging();
    await expect
      .poll(() => ["d0", "d2"].flatMap((name) => notPreparedFor(`${mount.backing}/${name}`, 2000)), {
        timeout: 60_000,
      })
      .toEqual([]);
    expect(lstatSync(mount.backing).gid).toBe(0);
    await mount.clear();
    expect((await running).json.state).toBe("done");
  });

  it.each([
    ["a tree", 30, 100],
    ["one directory", 1, 3000],
  ])("keeps many calls in flight on slow storage, in %s", async (_, directories, files) => {
    const mount = await volume(directories, files, { delayMicroseconds: 10_000, cacheSeconds: 1 });
    expect((await prepare(mount.path, "--group", 2000, "--modes", "keep")).json.changed).toBe(mount.names);
    const { peakInFlight } = await mount.stats();
    expect(peakInFlight.all).toBeGreaterThanOrEqual(64);
    expect(peakInFlight.lookup).toBeGreaterThanOrEqual(16);
  });

  it("keeps to --threads", async () => {
    const mount = await volume(4, 30, { delayMicroseconds: 2000 });
    expect((await usage(mount.path, "--threads", 3)).json).toMatchObject(du(mount.backing));
    expect((await mount.stats()).peakInFlight.all).toBeLessThanOrEqual(3);
  });
});

describeWith([disk("ext4"), program("g++", "prlimit", "getfattr")], "a node that has run out", () => {
  const scratch = useScratch();
  const { prepare } = commands(scratch);

  it("of disk space: marks in the state directory, and names ENOSPC", async () => {
    const tree = `${mountDisk(scratch(), "ext4", { megabytes: 16, mkfsArgs: ["-I", "128", "-m", "0"] })}/tree`;
    shell(
      dirname(tree),
      // Small inodes keep each distinct xattr in a block of its own, which takes up what the filler leaves.
      `mkdir tree; touch tree/file {1..900}; cat /dev/zero > filler || sync -f .
      for n in {1..900}; do setfattr -n user.n -v $n $n || break; done`,
    );
    expect((await prepare(tree, "--group", 2000)).json).toMatchObject({ state: "done", mark: "state-dir" });
    expect((await prepare(tree, "--label", labelA)).json).toMatchObject({
      state: "failed",
      failures: [{ code: "ENOSPC" }],
    });
  });

  it.each(Object.keys(routes).slice(0, 2))("of descriptors: is done or says why, with %s", async (route) => {
    const outcomes = new Set();
    for (const limit of [20, 22, 24, 26, 28, 32, 48]) {
      const tree = scratch().dir();
      shell(tree, "mkdir -p {a,b,c}/{a,b,c}/1/2/3/4/5/6/7/8; touch {a,b,c}/{a,b,c}/file");
      const limited = commands(scratch, () => ({
        prefix: [...routes[route](), "prlimit", `--nofile=${limit}`],
      }));
      const result = await limited.prepare(tree, ...wishes);
      outcomes.add(result.status === 0);
      if (result.status === 0) expectPrepared(tree);
      else
        expect([lstatSync(tree).gid, result.stdout + result.stderr]).toEqual([
          0,
          expect.stringMatching(/EMFILE|open files/i),
        ]);
    }
    expect(outcomes).toEqual(new Set([true, false]));
  });
});
