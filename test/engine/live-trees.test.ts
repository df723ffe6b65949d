// Trees that change, and storage that misleads, while a walk runs.
import { closeSync, openSync, readdirSync, readFileSync, renameSync, statSync } from "node:fs";
import { basename } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { expect, it } from "vitest";
import { prepare as prepareHere } from "../../src/index.ts";
import { commands, stateDirOf, treesOn } from "../support/engine.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { markOf, notPreparedFor } from "../support/oracle.ts";
import { shell, until } from "../support/run.ts";
import { fillDirectory, fillTree } from "../support/trees.ts";

function renameAll(directory) {
  for (const name of readdirSync(directory)) renameSync(`${directory}/${name}`, `${directory}/${name}x`);
}

/** Repeats `step` until `work` has ended, and gives its result. */
async function during(work, step) {
  const timer = setInterval(step, 1);
  return work.finally(() => clearInterval(timer));
}

/** Once a slow walk has begun on the files of its first directory, moves those of all the others there. */
async function moveBehindWalk(tree, startWalk) {
  const directories = ["a", "b", "c"].map((name) => `${tree}/${name}`);
  shell(tree, "for d in a b c; do mkdir $d; touch $d/$d-{1..12}; done; touch -d 2020-01-01 . ?");
  const walk = startWalk();
  const filesIn = (directory) => readdirSync(directory).map((name) => `${directory}/${name}`);
  const first = await until("a directory has been listed", () =>
    directories.find((directory) => filesIn(directory).some((file) => statSync(file).gid === 2000)),
  );
  for (const file of directories.flatMap(filesIn)) renameSync(file, `${first}/${basename(file)}`);
  return walk;
}

for (const type of ["xfs", "ext4", "btrfs"] as const) {
  describeWith([disk(type), program("getfattr")], `a live tree on ${type}`, () => {
    const scratch = useScratch();
    const newTree = treesOn(scratch, type);
    const capped = (path, maxCallsPerSecond, options = {}) =>
      prepareHere({ path, group: 2000 }, { maxCallsPerSecond, stateDir: stateDirOf(scratch()), ...options });

    it("finds directories and files that are renamed in place after they were listed", async () => {
      const tree = newTree("touch file{1..20}; ln file1 again");
      const names = fillTree(tree, 20, 5) + 21;
      const walk = capped(tree, 500);
      await until("the walk has listed the root", () => markOf(tree));
      renameAll(tree);
      expect(await walk).toMatchObject({ state: "done", changed: names - 1, vanished: 0 });
      expect(notPreparedFor(tree, 2000)).toEqual([]);
    });

    it("finds files that are moved from directories not yet walked to one already walked", async () => {
      const tree = newTree();
      const { state } = await moveBehindWalk(tree, () => capped(tree, 100, { threads: 1 }));
      expect([state, notPreparedFor(tree, 2000)]).toEqual(["done", []]);
    });

    it("counts once a file that is renamed between its chown and its chmod", async () => {
      const tree = newTree("touch file");
      const walk = capped(tree, 15);
      await until("the file has its group", () => statSync(`${tree}/file`).gid === 2000);
      renameAll(tree);
      expect(await walk).toMatchObject({ state: "done", changed: 2, vanished: 0 });
      expect(notPreparedFor(tree, 2000)).toEqual([]);
    });

    it("is not done while directories are renamed faster than it can follow", async () => {
      const tree = newTree("mkdir 0; touch 0/file");
      let name = 0;
      // A stall of this process may let the walk win, and it must then have done everything.
      const result = await during(capped(tree, 50), () => renameSync(`${tree}/${name}`, `${tree}/${++name}`));
      const isRight = notPreparedFor(tree, 2000).length === 0;
      expect(result).toMatchObject(
        isRight ? { state: "done" } : { state: "failed", cause: expect.stringMatching(/renamed again/) },
      );
    });

    it.each([
      ["small", 50, 100],
      ["large", 12_000, 15_000],
    ])("ends a capped walk of a %s directory that grows faster than it", async (_, files, cap) => {
      const tree = newTree("mkdir growing");
      fillDirectory(`${tree}/growing`, files);
      const start = Date.now();
      let made = 0;
      const result = await during(capped(tree, cap, { signal: AbortSignal.timeout(60_000) }), () => {
        const due = Math.min(made + 500, ((Date.now() - start) / 1000) * cap * 0.6);
        while (made < due) closeSync(openSync(`${tree}/growing/new${made++}`, "w", 0o644));
      });
      expect(result.state).toBe("done");
      expect(shell(tree, "find growing -name 'f*' ! -gid 2000")).toBe("");
    });
  });
}

describeWith([disk("ext4"), program("strace")], "the second pass", () => {
  const scratch = useScratch();
  const options = () => ({ maxCallsPerSecond: 100, threads: 1, stateDir: stateDirOf(scratch()) });

  it("also finds moved files where times are kept in whole seconds", async () => {
    const path = mountDisk(scratch(), "ext4", { megabytes: 64, mkfsArgs: ["-I", "128"] });
    const { state } = await moveBehindWalk(path, async () => {
      await sleep(1020 - (Date.now() % 1000));
      return prepareHere({ path, group: 2000 }, options());
    });
    expect([state, notPreparedFor(path, 2000)]).toEqual(["done", []]);
  });

  it("is not made on a quiet tree", async () => {
    const [tree, log] = [scratch().dir(), `${scratch().dir()}/calls`];
    shell(tree, "mkdir quiet; touch quiet/file; touch -d 2020-01-01 . quiet");
    const prefix = ["strace", "-fyo", log, "-e", "trace=getdents64"];
    await commands(scratch, () => ({ prefix })).prepare(tree, "--group", 2000);
    expect(readFileSync(log, "utf8").match(/3 entries.*= [1-9]/g)).toHaveLength(2);
  });
});

describeWith([fuse, program("getfattr")], "a live tree behind FUSE", () => {
  const scratch = useScratch();
  const { prepare } = commands(scratch);

  /** Prepares a tree, and runs `script` on the server while the first call that matches `held` waits. */
  async function prepareAround(options, setup, held, script) {
    const mount = await mountFuse(scratch(), options);
    shell(mount.backing, setup);
    await mount.inject({ ...held, error: "hang", times: 1 });
    const running = prepare(mount.path, "--group", 2000, "--threads", 1);
    await mount.untilHanging();
    shell(mount.backing, script);
    await mount.clear();
    return { json: (await running).json, wrong: notPreparedFor(mount.backing, 2000) };
  }

  it.each([true, false])("finds directories that the server renames (inode numbers: %s)", async (inodes) => {
    const outcome = await prepareAround(
      { inodes },
      "mkdir -p d{1..5}/sub; touch d{1..5}/{file,sub/file}",
      { ops: ["chown"], path: "d?/file" },
      'for name in d?; do mv "$name" "moved-$name"; done',
    );
    expect(outcome).toMatchObject({ json: { state: "done" }, wrong: [] });
  });

  it("counts a deep directory that the server deletes as vanished", async () => {
    const deep = "d/".repeat(20);
    const outcome = await prepareAround(
      {},
      `mkdir -p ${deep} stays; touch ${deep}/{1..9} stays/file`,
      { ops: ["chown"], path: `${deep}?` },
      "rm -r d",
    );
    expect(outcome).toMatchObject({ json: { state: "done", failed: 0 }, wrong: [] });
    expect(outcome.json.vanished).toBeGreaterThan(0);
  });

  it("gives its modes to a file that the server puts in place of one that needed none", async () => {
    const outcome = await prepareAround(
      { cacheSeconds: 600 },
      "install -m 664 /dev/null file",
      { ops: ["chown"], path: "file" },
      "install -m 644 /dev/null new; mv new file",
    );
    expect(outcome).toMatchObject({ json: { state: "done" }, wrong: [] });
  });

  it.each([true, false])("sees past a cached link that is gone (inode numbers: %s)", async (inodes) => {
    const mount = await mountFuse(scratch(), { inodes, cacheSeconds: 600 });
    shell(mount.backing, "touch file; ln file brief");
    shell(mount.path, "stat file");
    shell(mount.backing, "rm brief");
    expect(shell(mount.path, "stat -c %h file")).toBe("2\n");
    expect((await prepare(mount.path, "--group", 2000)).json.state).toBe("done");
    expect(notPreparedFor(mount.backing, 2000)).toEqual([]);
  });

  it("prepares files with all their names inside, and no other, where each name has its own inode number", async () => {
    const server = scratch().dir();
    shell(server, "mkdir -p volume/{a,b}; cd volume; touch a/{1..20}; ln a/* b; ln a/1 third");
    const mount = await mountFuse(scratch(), {
      backing: `${server}/volume`,
      inodes: false,
      cacheSeconds: 600,
    });
    expect((await prepare(mount.path, "--group", 2000)).json).toMatchObject({ state: "done", failed: 0 });
    expect([...notPreparedFor(mount.backing, 2000), ...notPreparedFor(mount.path, 2000)]).toEqual([]);

    shell(server, "echo secret > secret; ln secret volume/stolen; ln secret volume/a/stolen");
    const { json } = await prepare(mount.path, "--group", 3000);
    expect(json.failures.map(({ path, op }) => `${op} ${path}`)).toEqual(["link a/stolen", "link stolen"]);
    expect(shell(server, "stat -c %g secret volume/third")).toBe("0\n3000\n");
  });
});
