// Inputs modelled on public reports about kubelet, the runtimes and CSI drivers.
import { lstatSync, writeFileSync } from "node:fs";
import { expect, it } from "vitest";
import { unescapeName } from "../../src/platform/util/escape.ts";
import { runCli } from "../support/cli.ts";
import { commands, disks, labelA, labelB, stateDirOf, treesOn } from "../support/engine.ts";
import { mountBind, mountTmpfs } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { du, labelOf, markOf, notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { run, shell } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";

const small = "mkdir -p a/b/c; touch top a/one a/b/c/deep; ln -s top link;";
const inGroup2000 = "chgrp -hR 2000 .; chmod -R ug+rwX .; find . -type d -exec chmod g+s {} +;";

for (const type of disks) {
  describeWith([disk(type), program("getfattr", "chattr")], `cases from the field on ${type}`, () => {
    const scratch = useScratch();
    const newTree = treesOn(scratch, type);
    const { prepare, check, usage } = commands(scratch);

    it("writes the root alone when only its mode is wrong", async () => {
      const tree = newTree(`${small} ${inGroup2000} chmod g-w .`);
      const before = snapshot(tree);
      expect((await prepare(tree, "--group", 2000)).json).toMatchObject({
        state: "done",
        scanned: 8,
        changed: 1,
      });
      expect(touchedBetween(before, snapshot(tree))).toEqual(["."]);
      expect(notPreparedFor(tree, 2000)).toEqual([]);
    });

    it("skips a matching root over a wrong file, which check names and always mends", async () => {
      const tree = newTree(`${small} ${inGroup2000} chgrp 7 a/b/c/deep`);
      const before = snapshot(tree);
      const skip = await prepare(tree, "--group", 2000);
      expect(skip.status).toBe(0);
      expect(skip.json).toMatchObject({
        state: "skipped",
        changed: 0,
        ownership: { action: "skipped", reason: "root-matches" },
      });

      const checked = await check(tree, "--group", 2000);
      expect(checked.status).toBe(1);
      expect(checked.json).toMatchObject({
        differing: 1,
        changed: 0,
        ownership: { action: "skipped", reason: "root-matches" },
        differences: [{ path: "a/b/c/deep", have: { group: 7 }, want: { group: 2000 } }],
      });
      expect(touchedBetween(before, snapshot(tree))).toEqual([]);

      expect((await prepare(tree, "--group", 2000, "--policy", "always")).json.changed).toBe(1);
      expect(touchedBetween(before, snapshot(tree)).filter((path) => path !== ".")).toEqual(["a/b/c/deep"]);
      expect((await check(tree, "--group", 2000)).status).toBe(0);
    });

    it("matches categories in another order", async () => {
      const tree = newTree(`${small} find . -exec setfattr -h -n security.selinux -v ${labelB} {} +`);
      const before = snapshot(tree);
      const reordered = labelB.replace("c5,c9", "c9,c5");
      expect((await prepare(tree, "--label", reordered)).json.label).toEqual({
        action: "skipped",
        reason: "root-matches",
      });
      expect((await prepare(tree, "--label", reordered, "--policy", "Always")).json).toMatchObject({
        scanned: 8,
        changed: 0,
      });
      expect(touchedBetween(before, snapshot(tree))).toEqual([]);
    });

    it("changes no ctime in a correct tree", async () => {
      const tree = newTree(`${small} ln top a/again; chmod u+s top`);
      const wishes = ["--group", 2000, "--owner", 0, "--label", labelA, "--policy", "always"];
      expect((await prepare(tree, ...wishes)).json).toMatchObject({ scanned: 9, changed: 8 });
      const before = snapshot(tree);
      expect((await prepare(tree, ...wishes)).json).toMatchObject({ state: "done", scanned: 9, changed: 0 });
      expect(touchedBetween(before, snapshot(tree))).toEqual([]);
    });

    it("keeps a database's private modes, and skips next time", async () => {
      const tree = newTree("mkdir -m 700 data; install -m 400 /dev/null data/key");
      expect((await prepare(tree, "--group", 26, "--modes", "keep")).json.changed).toBe(3);
      expect(shell(tree, "stat -c '%g %a' . data data/key")).toBe("26 755\n26 700\n26 400\n");
      expect((await prepare(tree, "--group", 26, "--modes", "keep")).json.state).toBe("skipped");
    });

    it("does the rest around an immutable file, and later only what is left", async () => {
      const tree = newTree(`${small} chattr +i a/one`);
      const result = await prepare(tree, "--group", 2000);
      expect(result.status).toBe(1);
      expect(result.json).toMatchObject({
        state: "failed",
        ownership: { action: "incomplete" },
        failed: 1,
        changed: 6,
        mark: "xattr",
        failures: [{ path: "a/one", op: "chown", code: "EPERM" }],
      });
      expect(lstatSync(tree).gid).toBe(0);
      expect(notPreparedFor(`${tree}/a`, 2000)).toEqual(["one"]);

      shell(tree, "chattr -i a/one");
      expect((await prepare(tree, "--group", 2000)).json).toMatchObject({ state: "done", changed: 2 });
      expect(markOf(tree)).toBeUndefined();
    });

    it("counts every failure, lists 100, and still does the rest", async () => {
      const tree = newTree();
      const names = fillTree(tree, 4, 300);
      shell(tree, "chattr +i d0/* d1/*");
      const { json } = await prepare(tree, "--group", 2000);
      expect(json).toMatchObject({ failed: 600, scanned: names, changed: 604 });
      expect(json.failures).toHaveLength(100);
    });

    it("gives one cause for a read-only filesystem", async () => {
      const tree = newTree();
      fillTree(tree, 10, 200);
      const readOnly = mountBind(tree, scratch().dir(), "ro");
      const result = await prepare(readOnly, "--group", 2000);
      expect([1, 2]).toContain(result.status);
      expect(result.json.cause ?? result.json.error.message).toMatch(/read-only/i);
      expect(result.json.failed ?? 0).toBeLessThan(10);

      await prepare(tree, "--group", 2000);
      expect((await prepare(readOnly, "--group", 2000)).json.state).toBe("skipped");
    });

    it("leaves out an excluded directory that cannot be written", async () => {
      const tree = newTree(
        `${small} mkdir .snapshot; touch .snapshot/old .snapshots a/.snapshot; chattr -R +i .snapshot`,
      );
      const result = await prepare(tree, "--group", 2000, "--exclude", "./.snapshot/");
      expect(result.json).toMatchObject({ state: "done", scanned: 10, failed: 0 });
      expect(notPreparedFor(tree, 2000)).toEqual([".snapshot", "old"]);
    });

    it("leaves alone and reports a file that is also linked from outside", async () => {
      const outside = newTree("touch secret");
      const tree = newTree(`${small} ln ${outside}/secret a/stolen; ln a/stolen twice; ln top a/inside`);
      const before = snapshot(outside);
      const result = await prepare(tree, "--group", 2000, "--label", labelA);
      expect(result.status).toBe(1);
      expect(result.json.failures[0].path).toMatch(/^(a\/stolen|twice)$/);
      expect(touchedBetween(before, snapshot(outside))).toEqual([]);
      expect(shell(tree, "stat -c %g . top")).toBe("0\n2000\n");

      expect((await prepare(tree, "--group", 2000, "--label", labelA, "--allow-outside-links")).status).toBe(
        0,
      );
      expect(labelOf(`${outside}/secret`)).toBe(`${labelA}\0`);
      // Once the inode is right, its other name is no obstacle.
      expect((await prepare(tree, "--group", 2000, "--policy", "always")).status).toBe(0);
    });

    it("handles hostile names, and prints them safely and reversibly", async () => {
      const tree = newTree();
      const names = [
        "\xff\xfe",
        "line\nbreak",
        "\x1b[2Jwipe",
        "back\\x41",
        "\xc2\x9b31m",
        "\xe2\x80\xaeright",
        "-rf",
        "x".repeat(255),
      ];
      for (const name of names) writeFileSync(Buffer.from(`${tree}/${name}`, "latin1"), "");

      const { json } = await check(tree, "--group", 2000);
      const listed = json.differences.map(({ path }) => unescapeName(path).toString("latin1"));
      expect(listed.sort()).toEqual([".", ...names].sort());

      run("find", tree, "-type", "f", "-exec", "chattr", "+i", "{}", "+");
      for (const args of [["check"], ["check", "--json"], ["prepare"], ["prepare", "--json"]]) {
        const { stdout, stderr } = await runCli([...args, tree, "--group", 2000], {
          stateDir: stateDirOf(scratch()),
        });
        expect(stdout + stderr).toContain("wipe");
        expect(stdout + stderr).not.toMatch(/(?!\n)[\p{Cc}\p{Cf}\ufffd]|^break/mu);
      }

      run("find", tree, "-type", "f", "-exec", "chattr", "-i", "{}", "+");
      expect((await prepare(tree, "--group", 2000, "--label", labelA)).json).toMatchObject({
        state: "done",
        changed: 9,
      });
      for (const entry of snapshot(tree).values())
        expect(entry).toMatchObject({ gid: 2000, label: `${labelA}\0` });
    });

    it("lists mounts below the root and does not touch them", async () => {
      const sibling = newTree("mkdir sub; touch sub/file; head -c 99999 /dev/zero > single");
      const tree = newTree(`${small} mkdir memory a/bound; touch a/file`);
      const memory = mountTmpfs(scratch(), `${tree}/memory`);
      shell(memory, "touch inside");
      const plain = du(tree);
      mountBind(`${sibling}/sub`, `${tree}/a/bound`);
      mountBind(`${sibling}/single`, `${tree}/a/file`);
      const before = [snapshot(sibling), snapshot(memory)];

      const { json } = await prepare(tree, "--group", 2000, "--label", labelA);
      expect(json.state).toBe("done");
      expect(json.mountsSkipped.sort()).toEqual(["a/bound", "a/file", "memory"]);
      expect([snapshot(sibling), snapshot(memory)]).toEqual(before);
      expect((await check(tree, "--group", 2000, "--label", labelA)).status).toBe(0);
      expect((await usage(tree, "--method", "walk")).json.inodes).toBe(plain.inodes - 2);
    });
  });
}
