// What people type, and what they are told when it is wrong.
import { readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { parseConfig } from "../../src/platform/config/parse.ts";
import { configSchema } from "../../src/platform/config/schema.ts";
import { keysOf } from "../../src/platform/schema/problems.ts";
import { runCli } from "../support/cli.ts";
import { labelA } from "../support/engine.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { snapshot, touchedBetween } from "../support/oracle.ts";
import { projectRoot, run, shell } from "../support/run.ts";

describeWith([disk("ext4"), program("python3")], "prepare and check, as typed", () => {
  const scratch = useScratch();
  const cli = (...args) => runCli(args, { stateDir: join(scratch().path, "state") });
  let filesystem: string;
  function tree(script = "mkdir d; touch d/f") {
    filesystem ??= mountDisk(scratch(), "ext4", { megabytes: 64 });
    const root = scratch().dir(filesystem);
    shell(root, script);
    return root;
  }

  it.each([
    ["1000:2000", "1000:2000 664"],
    [":2000", "0:2000 664"],
    ["1000", "1000:0 644"],
  ])("reads --owner %s as chown does", async (owner, state) => {
    const root = tree();
    await cli("prepare", root, "--owner", owner);
    expect(run("stat", "-c", "%u:%g %a", `${root}/d/f`).trim()).toBe(state);
  });

  it.each([
    [["--owner", "1000:"], "neither UID nor UID:GID"],
    [["--owner", "1:2", "--group", 3], "two groups"],
    [["--group", 1, "--modes", "keep_privat"], "did you mean keep-private?"],
    [["--group", 1, "--io-priority", "idel"], "must be normal, low or idle; did you mean idle?"],
    [["--group", 1, "--threads", 999], "threads: must be at most 256"],
  ])("refuses %j", async (flags, message) => {
    expect(await cli("prepare", tree(), ...flags)).toMatchObject({
      status: 2,
      stderr: expect.stringContaining(message),
    });
  });

  it("breaks a long refusal between words on a terminal, and not at all in a pipe", async () => {
    const args = ["prepare", tree(), "--label", "foo"];
    const piped = (await cli(...args)).stderr.trim();
    const inTerminal = `import os, pty, sys; pty.spawn(["sh", "-c", 'stty cols 40; "$@"', "sh", *sys.argv[1:]])`;
    const { stdout } = await runCli(args, { prefix: ["python3", "-c", inTerminal] });
    const lines = stdout.trim().split("\r\n");
    expect(lines.map((line) => line.trim()).join(" ")).toBe(piped);
    expect(lines.filter((line) => line.length > 40 && line.trim().includes(" "))).toEqual([]);
  });

  it("suggests the near shell", async () =>
    expect((await cli("completion", "bsh")).stderr).toContain("must be bash, zsh or fish; did you mean"));

  it("sums up a check by kind, past the entries that it lists", async () => {
    const root = tree("touch $(seq 120); chmod 660 *; chmod 2770 .; chgrp 7 . 1 2; chmod 600 3");
    expect((await cli("check", root, "--group", 7)).stdout).toContain("By kind: 118 in group, 1 in mode.");
  });

  it("foretells in a dry run what prepare then changes, and writes nothing", async () => {
    const root = tree();
    const group = ["--group", 2000];
    // The second is a skip, although a file differs. The third walks for the label alone.
    for (const [flags, changed] of [
      [group, 3],
      [group, 0],
      [[...group, "--label", labelA], 3],
    ]) {
      const before = snapshot(root);
      const dry = await cli("prepare", root, ...flags, "--dry-run", "--json");
      expect(touchedBetween(before, snapshot(root))).toEqual([]);
      const real = await cli("prepare", root, ...flags, "--json");
      expect([dry.status, dry.json.differing, real.json.changed]).toEqual([0, changed, changed]);
      expect(dry.json.differences.filter(({ want }) => want.label && want.group)).toEqual([]);
      shell(root, "chgrp 5 d/f");
    }
  });

  it.each(["prepare", "check"])("%s warns of each exclude that matches nothing", async (command) => {
    const excludes = ["d/f", "f", "*.log", "link", "link/f"].flatMap((path) => ["--exclude", path]);
    const { stdout } = await cli(
      command,
      tree("mkdir d; touch d/f a.log; ln -s d link"),
      "--group",
      1,
      ...excludes,
    );
    expect([...stdout.matchAll(/warning: exclude "(.*)" matches nothing/g)].map(([, path]) => path)).toEqual([
      "*.log",
      "f",
      "link/f",
    ]);
  });

  it("gives advice after a skip that leaves a database's directory private", async () => {
    const root = tree("install -d -m 700 -o 999 pgdata; chgrp 2000 .; chmod 2770 .");
    const { stdout } = await cli("prepare", root, "--group", 2000);
    await cli(
      "prepare",
      root,
      "--group",
      2000,
      ...stdout.match(/--\w+ [\w-]+/g).flatMap((flag) => flag.split(" ")),
    );
    expect(statSync(`${root}/pgdata`)).toMatchObject({ gid: 2000, mode: 0o40700 });
  });

  it("has doctor advise prjquota only where it spares a walk", async () => {
    const part = tree();
    const quotaOf = async (path) =>
      (await cli("doctor", path, "--json", "--socket", `${scratch().path}/none`)).json.checks.find(
        ({ name }) => name === "quota",
      );
    expect((await quotaOf(part)).remedy).toMatch(/tune2fs.*prjquota/);
    expect(JSON.stringify(await quotaOf(filesystem))).not.toContain("prjquota");
  });
});

describe("a mistake in the config", () => {
  const proxy = "csi:\n  - fsGroupPolicy: File\n    policy: always\n";
  it.each([
    ["allowed_paths: []", "allowed_paths: unknown key; did you mean allowedPaths?"],
    ["logLevel: warning", "must be trace, debug, info, warn, error or silent; did you mean warn?"],
    ["metrics:\nlisten: :9846", "listen: unknown key; it belongs under metrics or under csi[]"],
    ["limits: { zzz: 1 }", "the keys here are walks, queue"],
    ["csi: { driver: a }", "csi: must be a list"],
    ["csi: [{ driver: a, policy: pod, rules: [{ namespace: [a] }] }]", "did you mean namespaces?"],
    ["csi: [{ driver: a, policy: Pod }]", "did you mean pod?"],
    [`${proxy}    listen: /p/csi.sock\n    upstream: /p/volready.sock`, "listen and upstream are swapped"],
  ])("is explained: %j", (text, message) => expect(() => parseConfig(text, "c")).toThrow(message));

  it("never shows the schema library's wording, whatever the key and the value", () => {
    for (const key of keysOf(configSchema)) {
      for (const value of [true, -1, 1.5, 1e20, "", "?", ["?"], [{}], { a: 1 }]) {
        const config = key
          .split(".")
          .reduceRight(
            (inner, name) => (name.endsWith("[]") ? { [name.slice(0, -2)]: [inner] } : { [name]: inner }),
            value,
          );
        try {
          parseConfig(JSON.stringify(config), "c");
        } catch (error) {
          expect(error.message).toMatch(/^"c", line 1: /);
          expect(error.message).not.toMatch(/Invalid|expected|Too (big|small)|Unrecognized|not in a form/);
        }
      }
    }
  });

  it("can be looked up: docs/configuration.md has a row for every key", () => {
    const page = readFileSync(join(projectRoot, "docs/configuration.md"), "utf8");
    const rows = [...page.matchAll(/^\| (`[^|]*)/gm)].flatMap(([, cell]) =>
      [...cell.matchAll(/`(.*?)`/g)].map(([, key]) => key),
    );
    const keys = keysOf(configSchema);
    const isSection = (key) =>
      keys.some((other) => other.startsWith(`${key}.`) || other.startsWith(`${key}[]`));
    // A rule sets the keys of its entry.
    const isListed = (key) => rows.includes(key) || rows.includes(key.replace("rules[].", ""));
    expect(keys).toContain("csi[].rules[].namespaces");
    expect(keys.filter((key) => !isSection(key) && !isListed(key))).toEqual([]);
  });
});
