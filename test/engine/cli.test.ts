import { spawn } from "node:child_process";
import { once } from "node:events";
import { lstatSync } from "node:fs";
import { constants } from "node:os";
import { expect, it } from "vitest";
import { prepareResultSchema } from "../../src/platform/schema/results.ts";
import { cliPath, runCli, startCli } from "../support/cli.ts";
import { commands, stateDirOf, treesOn } from "../support/engine.ts";
import { mountFuse } from "../support/fuse.ts";
import { unmount } from "../support/mounts.ts";
import { describeWith, fuse, program, root, useScratch } from "../support/needs.ts";
import { markOf, notPreparedFor } from "../support/oracle.ts";
import { run, shell, until } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";

it.each(["prepare", "check", "usage"])("shows examples in the help of %s", async (command) => {
  const help = await runCli([command, "--help"]);
  expect([help.status, help.stdout]).toEqual([
    0,
    expect.stringMatching(new RegExp(`Examples?:[^]*volready ${command} `)),
  ]);
});

describeWith([root], "the command line's output", () => {
  const scratch = useScratch();
  const newTree = treesOn(scratch);
  const { prepare } = commands(scratch);

  it("says in a line or two what was done, or why not and how to force it", async () => {
    const args = ["prepare", newTree("touch a b"), "--group", 2000];
    const first = await runCli(args);
    const second = await runCli(args);
    expect(first.stdout).toMatch(/\b3\b/);
    expect(second.stdout).toMatch(/root[\s\S]*--policy always/);
    for (const result of [first, second]) {
      expect(result).toMatchObject({ status: 0, stderr: "" });
      expect(result.stdout.trim().split("\n").length).toBeLessThanOrEqual(2);
    }
  });

  it("warns that keep-private leaves another user's private entries closed to the group", async () => {
    const tree = newTree("mkdir -m 700 data; touch data/table open; chmod 600 data/table; chown -R 999 data");
    const flags = ["--group", 2000, "--policy", "always", "--modes"];
    const { warnings } = (await prepare(tree, ...flags, "keep-private")).json;
    expect(warnings).toEqual([expect.stringContaining("leaves 2 private entries closed to the group")]);
    expect(notPreparedFor(tree, 2000)).toEqual(["data", "table"]);
    expect((await prepare(tree, ...flags, "kubelet")).json.warnings).toEqual([]);
    expect(notPreparedFor(tree, 2000)).toEqual([]);
  });

  it("advises after a skip what leaves a database's directory private", async () => {
    const tree = newTree("mkdir -m 700 data; chown 999 data; touch stray; chgrp 2000 .; chmod 2775 .");
    const { stdout } = await runCli(["prepare", tree, "--group", 2000]);
    const [, advice] = stdout.match(/add (--.*)\./);
    expect((await prepare(tree, "--group", 2000, ...advice.split(" "))).json.state).toBe("done");
    expect(shell(tree, "stat -c '%a %g' data; stat -c %g stray")).toBe("700 2000\n2000\n");
  });

  it("prints the documented result, without the parts that were not asked for", async () => {
    const tree = newTree("touch a");
    const { json } = await runCli(["prepare", ".", "--group", "2000", "--json"], { cwd: tree });
    expect(prepareResultSchema.parse(json)).toEqual(json);
    expect(json).toMatchObject({ path: tree, failures: [], warnings: [], mountsSkipped: [] });
    expect(json).not.toHaveProperty("label");
  });

  it("takes users and groups by name", async () => {
    const tree = newTree();
    await prepare(tree, "--group", "daemon", "--owner", "nobody");
    expect(run("stat", "-c", "%U:%G", tree)).toBe("nobody:daemon\n");
  });

  it("ends quietly when its reader has gone", async () => {
    const running = startCli(["check", newTree("touch a"), "--group", 2000]);
    running.child.stdout.destroy();
    expect((await running.finished).stderr).toBe("");
  });
});

describeWith([fuse, program("script", "getfattr")], "a long walk", () => {
  const scratch = useScratch();

  it.each(["SIGINT", "SIGTERM"])(
    "stops on %s, leaves the root marked, and frees the mount",
    async (signal) => {
      const mount = await mountFuse(scratch(), { delayMicroseconds: 20_000 });
      const names = fillTree(mount.backing, 4, 500);
      const running = startCli(["prepare", mount.path, "--group", 2000, "--threads", 2, "--json"]);
      await until("the walk writes", async () => (await mount.stats()).calls.chown > 2);
      running.child.kill(signal);

      const result = await running.finished;
      expect(result.status).toBe(128 + constants.signals[signal]);
      expect(result.json).toMatchObject({ state: "cancelled", ownership: { action: "incomplete" } });
      expect(result.json.changed).toBeLessThan(names / 2);
      expect([lstatSync(mount.backing).gid, markOf(mount.backing)]).toEqual([0, expect.any(String)]);
      unmount(mount.path);
    },
  );

  it("shows entries, rate and elapsed time on a terminal", async () => {
    const mount = await mountFuse(scratch());
    fillTree(mount.backing, 2, 50);
    await mount.inject({ ops: ["chown"], error: "hang", path: "d1/f7" });
    const command = `${process.execPath} ${cliPath} prepare ${mount.path} --group 2000 --state-dir ${stateDirOf(scratch())}`;
    const terminal = spawn("script", ["-qec", command, "/dev/null"], {
      env: { ...process.env, TERM: "xterm" },
    });
    const closed = once(terminal, "close");
    let screen = "";
    terminal.stdout.on("data", (text) => {
      screen += text;
    });
    await until("progress is shown", () => /\d+ entries.*\/s.*\d ?s/.test(screen)).finally(mount.clear);
    expect(await closed).toEqual([0, null]);
    expect(notPreparedFor(mount.backing, 2000)).toEqual([]);
  });
});
