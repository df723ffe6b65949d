// A hook or a skip is nearly all start-up, and one careless import adds a tenth to it.
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { runCli } from "../support/cli.ts";
import { describeWith, useScratch } from "../support/needs.ts";

const listLoaded = `process.on("exit", () => require("node:fs").writeSync(2,
  JSON.stringify([...process.moduleLoadList, ...Object.keys(require.cache)])));`;

describeWith([], "a skip through the CLI", () => {
  const scratch = useScratch();

  it("loads neither the daemon's bundle nor Node's sockets or timing", async () => {
    const preload = join(scratch().dir(), "list-loaded.cjs");
    writeFileSync(preload, listLoaded);
    const args = ["prepare", scratch().dir(), "--group", process.getgid()];
    const stateDir = scratch().dir();
    await runCli(args, { stateDir });

    const { stdout, stderr } = await runCli(args, {
      stateDir,
      env: { NODE_OPTIONS: `--require ${preload}` },
    });
    expect(stdout).toContain("skipped ownership");
    const loaded = JSON.parse(stderr);
    expect(loaded).toContain("NativeModule fs");
    expect(loaded.filter((name) => /all-commands|NativeModule (net|tty|perf_hooks)$/.test(name))).toEqual([]);
  });
});
