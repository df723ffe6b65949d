import { chmodSync, chownSync, closeSync, fstatSync, openSync, statSync, writeFileSync } from "node:fs";
import { expect, it } from "vitest";
import { asUser, commands, labelA, labelB, libraryUnder, routes, treesOn } from "../support/engine.ts";
import { mountFuse } from "../support/fuse.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { shell, sized } from "../support/run.ts";
import { whileTenantRuns } from "./tenant.ts";

const walks = sized(40, 400);
const range = (length) => Array.from({ length }, (_, index) => index);

for (const [index, [route, prefix]] of Object.entries(routes).entries()) {
  const type = index === 1 ? "ext4" : "xfs";

  describeWith([disk(type), program("g++", "getfattr", "prlimit")], `races on ${type}, with ${route}`, () => {
    const scratch = useScratch();
    const newTree = treesOn(scratch, type);
    let prepare = (...args) => {
      prepare = libraryUnder(scratch(), ["prlimit", "--nofile=128", ...prefix()]);
      return prepare(...args);
    };

    /** Each walk asks for what the last one did not, so every entry is written every time. */
    async function race(home, steps, { before = () => {}, count = walks } = {}) {
      const results = [];
      await whileTenantRuns(home, steps, async () => {
        for (const walk of range(count)) {
          before();
          const wishes = { group: 2000 + walk, label: walk % 2 ? labelA : labelB };
          results.push(await prepare({ path: `${home}/tree`, ...wishes }, { threads: [1, 2, 8][walk % 3] }));
        }
      });
      return results.filter((result) => result.state !== "done");
    }

    /** A tenant that never stops moving entries may outrun every repeated pass, and the job then says so. */
    const failedOtherwise = (results) =>
      results.filter(({ failures }) => !failures?.length || failures.some(({ op }) => op !== "settle"));

    it("is done although files and directories come and go", async () => {
      const home = newTree("mkdir -p tree/stable; touch tree/stable/{1..50}");
      const steps = [
        ...range(20).flatMap((n) => [`mkdir tree/d${n}`, `create tree/d${n}/f`, `create tree/f${n}`]),
        ...range(20).flatMap((n) => [`unlink tree/d${n}/f`, `rmdir tree/d${n}`, `unlink tree/f${n}`]),
      ];
      expect(await race(home, steps)).toEqual([]);
      expect(notPreparedFor(`${home}/tree/stable`, 2000 + walks - 1)).toEqual([]);
    });

    it("is done although hard links come and go inside the tree", async () => {
      const home = newTree("mkdir -p tree/{a,b}; touch tree/a/{0..19}");
      const steps = [
        ...range(20).map((n) => `link tree/a/${n} tree/b/${n}`),
        ...range(20).map((n) => `unlink tree/b/${n}`),
      ];
      expect(await race(home, steps)).toEqual([]);
    });

    it("never follows a directory or file that is swapped with a symlink", async () => {
      const home =
        newTree(`mkdir -p outside/sub tree/d{0..7}/sub; touch {outside,tree/d{0..7}}/{file,sub/file} tree/f{0..7}
        for n in {0..7}; do ln -s $PWD/outside tree/dl$n; ln -s $PWD/outside/file tree/fl$n; done; chmod -R go= outside`);
      const before = snapshot(`${home}/outside`);
      const files = range(8).map((n) => openSync(`${home}/tree/f${n}`, "r"));
      const steps = range(8).flatMap((n) => [
        `exchange tree/d${n} tree/dl${n}`,
        `exchange tree/f${n} tree/fl${n}`,
      ]);
      const unfinished = await race(home, steps, {
        count: walks * 3,
        before: () => {
          for (const fd of files) chmodSync(`/proc/self/fd/${fd}`, 0o600);
        },
      });
      files.forEach(closeSync);
      expect(touchedBetween(before, snapshot(`${home}/outside`))).toEqual([]);
      expect(failedOtherwise(unfinished)).toEqual([]);
    });

    it("stays inside when deep directories are moved out and back, or swapped, while descriptors are reopened", async () => {
      const levels = (count) => "/d".repeat(count);
      // The outside mirrors the tree's names, so a walk that climbed into it would find work there.
      const home = newTree(`for top in tree outside; do
        (mkdir $top; cd $top; for level in {1..150}; do mkdir a d z; touch f a/f z/f; cd d; done); done
        ln -s $PWD/outside${levels(3)} tree${levels(2)}/link`);
      const before = snapshot(`${home}/outside`);
      const steps = [
        ...[5, 60].flatMap((depth) => [
          `rename tree${levels(depth)} outside${levels(depth - 1)}/moved`,
          `rename outside${levels(depth - 1)}/moved tree${levels(depth)}`,
        ]),
        ...range(2).map(() => `exchange tree${levels(3)} tree${levels(2)}/link`),
      ];
      const unfinished = await race(home, steps, { count: walks / 2 });
      const after = snapshot(`${home}/outside`);
      // The tenant's own renames move the times of the two directories that received them.
      for (const depth of [4, 59]) {
        const path = levels(depth).slice(1);
        Object.assign(after.get(path), { ctime: before.get(path).ctime, mtime: before.get(path).mtime });
      }
      expect(touchedBetween(before, after)).toEqual([]);
      expect(failedOtherwise(unfinished)).toEqual([]);
    });

    it("never gives one file's set-ID bits to another that is swapped in", async () => {
      const home = newTree("mkdir tree; touch tree/{setid,planted}{0..7}");
      const open = (name) => range(8).map((n) => openSync(`${home}/tree/${name}${n}`, "r"));
      const [setid, planted] = [open("setid"), open("planted")];
      const blessed = [];
      const unfinished = await race(
        home,
        range(8).map((n) => `exchange tree/setid${n} tree/planted${n}`),
        {
          count: walks * 3,
          before: () => {
            blessed.push(...planted.filter((fd) => fstatSync(fd).mode & 0o6000));
            for (const fd of setid) chmodSync(`/proc/self/fd/${fd}`, 0o6755);
          },
        },
      );
      blessed.push(...planted.filter((fd) => fstatSync(fd).mode & 0o6000));
      [...setid, ...planted].forEach(closeSync);
      expect(blessed).toEqual([]);
      expect(failedOtherwise(unfinished)).toEqual([]);
    });

    it.each([
      ["anyone may write", 0o6757, 0],
      ["its old group may write", 0o6775, 4321],
      ["its new group may write", 0o6775, 0],
      ["needs a chmod alone", 0o6717, 2000],
    ])("never leaves set-ID a file that %s, once a stranger has written it", async (_, mode, gid) => {
      const home = newTree("mkdir tree");
      const files = range(200).map((n) => `${home}/tree/${n}`);
      const blessed = [];
      let written = 0;
      for (const _walk of range(walks / 10)) {
        for (const file of files) {
          writeFileSync(file, "");
          chownSync(file, 0, gid);
          chmodSync(file, mode);
        }
        // The stranger's first pass over the files is the one that counts, so it waits for the walk's mark.
        const steps = ["await tree", ...range(200).map((n) => `append tree/${(n * 77) % 200}`)];
        const request = { path: `${home}/tree`, group: 2000, policy: "always" };
        const walk = async () => expect(await prepare(request)).toMatchObject({ state: "done", failed: 0 });
        await whileTenantRuns(home, steps, walk, asUser(4321, 2000));
        const theirs = files.map((file) => statSync(file)).filter((file) => file.size > 0);
        written += theirs.length;
        blessed.push(...theirs.filter((file) => file.mode & 0o6000));
      }
      expect(written).toBeGreaterThan(0);
      expect(blessed).toEqual([]);
    });
  });
}

describeWith([fuse, program("setpriv")], "a stranger's write between a file's stat and its change", () => {
  const scratch = useScratch();
  const { prepare } = commands(scratch);

  it.each([
    ["a chown", "6777", 0],
    ["a chmod alone", "6717", 2000],
  ])("leaves it without set-ID, with a warning, where it needs %s", async (_, mode, gid) => {
    const mount = await mountFuse(scratch(), { cacheSeconds: 0 });
    shell(mount.backing, `install -m ${mode} -g ${gid} /dev/null program`);
    // The first write waits for the mark to be synced, by which time the file has been read.
    await mount.inject({ ops: ["fsync"], error: "hang" });
    const running = prepare(mount.path, "--group", 2000);
    await mount.untilHanging();
    shell(mount.backing, `${asUser(4321).join(" ")} sh -c 'echo planted >> program'`);
    await mount.clear();
    expect((await running).json).toMatchObject({
      state: "done",
      warnings: [expect.stringContaining("program")],
    });
    expect(shell(mount.backing, "stat -c '%g %a' program")).toBe("2000 777\n");
  });
});
