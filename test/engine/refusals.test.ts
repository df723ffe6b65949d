import { spawnSync } from "node:child_process";
import { lstatSync } from "node:fs";
import { describe, expect, it } from "vitest";
import { runCli } from "../support/cli.ts";
import { commands, labelA, treesOn } from "../support/engine.ts";
import { describeWith, program, useScratch } from "../support/needs.ts";
import { snapshot, touchedBetween } from "../support/oracle.ts";

describeWith([program("getfattr")], "bad input", () => {
  const scratch = useScratch();
  const newTree = treesOn(scratch);
  const { prepare, check, usage } = commands(scratch);
  const group = ["--group", process.getgid()];

  it.each([
    [[], /group.*owner.*label/],
    [["--group", "4294967295"], /group/],
    [["--group=-1"], /group/],
    [["--group", "1.5"], /group/],
    [["--group", ""], /group/],
    [["--group", "no-such-group"], /no-such-group/],
    [["--owner", "99999999999999999999"], /owner/],
    [["--owner", "no-such-user"], /no-such-user/],
    [["--label", "container_file_t"], /label/],
    [["--label", "u:r:t:s0:c9.c1"], /label/],
    [["--label", "u:r:t:s0:c0.c99999999999"], /label/],
    [["--label", "u:r:t\x1b[2J:s0"], /label/],
    [[...group, "--exclude", "../sibling"], /exclude/],
    [[...group, "--exclude", "dir/../.."], /exclude/],
    [[...group, "--exclude", "/absolute"], /exclude/],
    [[...group, "--exclude", "."], /exclude/],
    [[...group, "--policy", "sometimes"], /policy/],
    [[...group, "--modes", "777"], /modes/],
    [[...group, "--threads", "0"], /threads/],
    [[...group, "--threads", "many"], /threads/],
    [[...group, "--recursive"], /recursive/],
    [[...group, "second-path"], /argument/],
  ])("refuses %j with one message, and changes nothing", async (flags, cause) => {
    const tree = newTree("mkdir dir; touch dir/file");
    const before = snapshot(tree);
    const [json, plain] = await Promise.all([prepare(tree, ...flags), runCli(["prepare", tree, ...flags])]);
    expect([json.status, plain.status]).toEqual([2, 2]);
    expect(json.json).toEqual({ error: { code: "invalid-request", message: expect.stringMatching(cause) } });
    expect(plain.stdout).toBe("");
    expect(plain.stderr).toMatch(cause);
    expect(plain.stderr.trim().split("\n").length).toBeLessThanOrEqual(2);
    expect(plain.stderr).not.toContain("\x1b");
    expect(touchedBetween(before, snapshot(tree))).toEqual([]);
  });

  it.each(["missing", "file/below"])("names the path %s, which does not exist", async (name) => {
    const path = `${newTree("touch file")}/${name}`;
    for (const result of await Promise.all([prepare(path, ...group), check(path, ...group), usage(path)])) {
      expect(result.status).toBe(2);
      expect(result.json.error).toEqual({ code: "not-found", message: expect.stringContaining(path) });
    }
  });

  it.each(["link", "link/", "link//"])("refuses the symlink %s, naming its target", async (name) => {
    const tree = newTree("mkdir the-target; ln -s the-target link");
    const result = await prepare(`${tree}/${name}`, ...group);
    expect(result.status).toBe(2);
    expect(result.json.error.message).toContain("the-target");
    expect(lstatSync(`${tree}/the-target`).mode & 0o7777).toBe(0o755);
  });

  it.each(["", "x".repeat(300), "x/".repeat(3000), "loop/below"])(
    "refuses unusable path %#",
    async (path) => {
      const result = await runCli(["prepare", path, "--json", ...group], { cwd: newTree("ln -s loop loop") });
      expect(result.status).toBe(2);
      expect(result.json.error.message.length).toBeLessThan(1000);
    },
  );

  it("refuses a usage method that cannot serve", async () => {
    for (const method of ["statfs", "quota", "guess"]) {
      const result = await usage(newTree(), "--method", method);
      expect([result.status, result.json.error.message]).toEqual([2, expect.stringMatching(/statfs|quota/)]);
    }
  });

  // Only `check`, which writes nothing, is ever aimed at the machine's own directories.
  describe("system directories", () => {
    const named =
      "/ /dev /home /opt /root /run /srv /tmp /usr /usr/share /usr/lib /var /var/lib /var/log /boot /etc /etc/passwd /proc /proc/sys /sys/kernel";
    const respelt = [
      "//",
      "/usr/",
      "/usr/share/..",
      "/var/./lib",
      "/proc/self/root/etc",
      "/proc/self/root/usr",
    ];

    const isReadable = (path) => spawnSync("test", ["-r", path]).status === 0;

    it.each([...named.split(" "), ...respelt].filter(isReadable))("refuses %s", async (path) => {
      const result = await check(path, "--label", labelA, "--root-only");
      expect([result.status, result.json.error?.message]).toEqual([
        2,
        expect.stringMatching(/system directory/),
      ]);
    });

    it("refuses one that is reached through a symlink or the working directory", async () => {
      const tree = newTree("ln -s /usr alias");
      expect((await check(`${tree}/alias/share`, ...group, "--root-only")).status).toBe(2);
      expect((await runCli(["check", ".", ...group, "--root-only"], { cwd: "/usr" })).status).toBe(2);
    });

    it("accepts a volume that holds directories with the same names", async () => {
      expect((await check(`${newTree("mkdir etc")}/etc`, ...group)).json.differing).toBe(1);
    });
  });
});
