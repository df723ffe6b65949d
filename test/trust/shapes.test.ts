import { closeSync, linkSync, mkdirSync, openSync, readFileSync, writeFileSync } from "node:fs";
import { dirname } from "node:path";
import { expect, it } from "vitest";
import { commands, labelA, routes, treesOn } from "../support/engine.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountDisk, mountTmpfs } from "../support/mounts.ts";
import { describeWith, disk, fuse, mounts, program, useScratch } from "../support/needs.ts";
import { du, notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { run, shell, sized } from "../support/run.ts";
import { fillDirectory, fillTree } from "../support/trees.ts";

const wishes = ["--group", 2000, "--label", labelA];
const long = { timeout: 900_000 };

/** Nests directories through descriptors, since the paths outgrow PATH_MAX. Returns the last one, open. */
function nest(tree, levels, name) {
  let fd = openSync(tree, "r");
  for (let level = 0; level < levels; level++) {
    const here = `/proc/self/fd/${fd}`;
    // Siblings on both sides keep work waiting at every level, whichever order the walk takes.
    for (const child of ["before", name, "after"]) mkdirSync(`${here}/${child}`);
    writeFileSync(`${here}/file`, "");
    const parent = fd;
    fd = openSync(`${here}/${name}`, "r");
    closeSync(parent);
  }
  return fd;
}

/** Runs a command on four threads, and gives its result with its peak memory in kilobytes. */
async function measured(scratch, command, ...args) {
  const hook = `${scratch().dir()}/peak.cjs`;
  writeFileSync(
    hook,
    'process.on("exit", () => fs.writeFileSync(__filename, fs.readFileSync("/proc/self/status")));const fs = require("fs");',
  );
  const hooked = commands(scratch, () => ({ env: { NODE_OPTIONS: `--require ${hook}` } }));
  const { json } = await hooked[command](...args, "--threads", 4);
  return { json, peak: Number(readFileSync(hook, "utf8").match(/VmHWM:\s*(\d+)/)[1]) };
}

describeWith([disk("xfs"), program("g++", "getfattr", "prlimit", "chattr")], "extreme shapes", () => {
  const scratch = useScratch();
  const newTree = treesOn(scratch, "xfs");
  const { prepare, check, usage } = commands(scratch);

  it.each(Object.keys(routes))("3,000 levels with 128 descriptors, with %s", long, async (route) => {
    const tree = newTree();
    const deepest = nest(tree, 3000, "level");
    const limited = commands(scratch, () => ({ prefix: ["prlimit", "--nofile=128", ...routes[route]()] }));
    expect((await limited.prepare(tree, ...wishes)).json).toMatchObject({ state: "done", changed: 12_001 });
    expect(notPreparedFor(tree, 2000)).toEqual([]);
    expect(
      run("getfattr", "--only-values", "-n", "security.selinux", `/proc/${process.pid}/fd/${deepest}`),
    ).toBe(`${labelA}\0`);
    closeSync(deepest);
    expect((await limited.check(tree, ...wishes, "--threads", 64)).json).toMatchObject({
      scanned: 12_001,
      differing: 0,
      failed: 0,
    });
    expect((await limited.usage(tree)).json).toMatchObject(du(tree));
  });

  it("paths far beyond PATH_MAX, with a failure and a hard link at the bottom", async () => {
    const tree = newTree();
    const deepest = nest(tree, 100, "n".repeat(255));
    shell(`/proc/${process.pid}/fd/${deepest}`, "touch stuck one; ln one two; chattr +i stuck");
    closeSync(deepest);
    const { json } = await prepare(tree, ...wishes);
    expect(json).toMatchObject({ failed: 1, changed: 401 });
    expect(json.failures[0].path).toBe(`${`${"n".repeat(255)}/`.repeat(100)}stuck`);
  });

  it("one huge directory, in memory that does not grow with it", long, async () => {
    const peakKilobytes = async (files) => {
      const tree = newTree();
      fillDirectory(tree, files);
      const { json, peak } = await measured(scratch, "prepare", tree, ...wishes);
      expect(json).toMatchObject({ state: "done", changed: files + 1 });
      expect(notPreparedFor(tree, 2000)).toEqual([]);
      return peak;
    };
    expect((await peakKilobytes(sized(50_000, 1_000_000))) - (await peakKilobytes(1000))).toBeLessThan(
      12_000,
    );
  });

  it("many names for one inode, and many inodes with two names", long, async () => {
    const links = sized(5000, 100_000);
    const tree = newTree("mkdir many first second; touch file");
    fillDirectory(`${tree}/first`, links);
    for (let link = 0; link < links; link++) {
      linkSync(`${tree}/file`, `${tree}/many/${link}`);
      linkSync(`${tree}/first/f${link}`, `${tree}/second/f${link}`);
    }
    expect((await prepare(tree, ...wishes)).json).toMatchObject({
      state: "done",
      scanned: 3 * links + 5,
      changed: links + 5,
    });
    expect(notPreparedFor(tree, 2000)).toEqual([]);
    expect((await usage(tree)).json).toMatchObject(du(tree));

    linkSync(`${tree}/file`, `${newTree()}/outside`);
    expect((await prepare(tree, "--group", 3000)).json.state).toBe("failed");
    expect((await check(`${tree}/many`, "--group", 2000)).json.differing).toBe(1);
  });
});

describeWith([mounts], "hard-linked pairs by the million", () => {
  const scratch = useScratch();

  it(
    "are checked, measured and prepared at a rate of memory that fits a million in 128 MB",
    long,
    async () => {
      const pairs = sized(100_000, 1_000_000);
      const top = mountTmpfs(scratch(), undefined, "nr_inodes=0");
      // Each first name is in one half and each second in the other, so most pairs are open at once.
      shell(top, "mkdir -p empty tree/first");
      fillTree(`${top}/tree/first`, pairs / 1000, 1000);
      shell(top, "cp -al tree/first tree/second");
      const directories = 3 + pairs / 500;
      const { peak: idle } = await measured(scratch, "check", `${top}/empty`, "--group", 2000);
      for (const [expected, command, path, ...flags] of [
        [{ differing: pairs + directories }, "check", "tree", "--group", 2000],
        [{ inodes: pairs + directories }, "usage", "tree"],
        [{ state: "done", changed: pairs + directories }, "prepare", "tree", "--group", 2000],
        ...sized([], [[{ failed: pairs }, "prepare", "tree/first", "--group", 3000]]),
      ]) {
        const { json, peak } = await measured(scratch, command, `${top}/${path}`, ...flags);
        expect(json).toMatchObject(expected);
        expect(idle + ((peak - idle) * 1_000_000) / pairs, `${command} ${path}`).toBeLessThan(128 * 1024);
      }
      expect(notPreparedFor(`${top}/tree/second/d7`, 2000)).toEqual([]);
    },
  );
});

describeWith([mounts, program("getfattr")], "tmpfs and overlayfs", () => {
  const scratch = useScratch();
  const { prepare, usage } = commands(scratch);

  it("prepares a tmpfs", async () => {
    const tree = mountTmpfs(scratch());
    const names = fillTree(tree, 5, 500);
    expect((await prepare(tree, ...wishes)).json).toMatchObject({ state: "done", changed: names });
    expect(notPreparedFor(tree, 2000)).toEqual([]);
    expect((await usage(tree)).json).toMatchObject(du(tree));
  });

  it("prepares an overlay whose layers are two filesystems, and leaves the lower one alone", async () => {
    const [lower, top, tree] = [scratch().dir(), mountTmpfs(scratch()), scratch().dir()];
    fillTree(lower, 3, 50);
    shell(lower, "ln d0/f0 again; ln -s d0 link; chmod 4755 d1/f1");
    shell(
      top,
      `mkdir upper work; mount -t overlay -o lowerdir=${lower},upperdir=$PWD/upper,workdir=$PWD/work overlay ${tree}`,
    );
    shell(tree, "rm d2/f2; touch d2/new");
    const before = snapshot(lower);
    expect((await prepare(tree, ...wishes)).json).toMatchObject({
      state: "done",
      mountsSkipped: [],
      vanished: 0,
    });
    expect(notPreparedFor(tree, 2000)).toEqual([]);
    expect(shell(tree, "stat -c %a d1/f1")).toBe("4775\n");
    expect(touchedBetween(before, snapshot(lower))).toEqual([]);
  });
});

describeWith([fuse, program("getfattr")], "hard links that the mount hides or splits", () => {
  const scratch = useScratch();
  const { prepare } = commands(scratch);

  it("guards a link out of a network mount that shows one directory of its server", async () => {
    const server = scratch().dir();
    shell(server, "mkdir volume; touch secret; ln secret volume/stolen");
    const mount = await mountFuse(scratch(), { backing: `${server}/volume` });
    expect((await prepare(mount.path, ...wishes)).json.failures).toMatchObject([
      { path: "stolen", op: "link" },
    ]);
    expect(shell(server, "stat -c %g secret")).toBe("0\n");
  });

  it("prepares each name of a link that overlayfs splits at its first write", async () => {
    const [home, merged] = [mountTmpfs(scratch()), scratch().dir()];
    shell(
      home,
      `mkdir -p lower/tree/dir upper work; touch lower/tree/a; ln lower/tree/{a,b}; ln lower/tree/{a,dir/c}
      mount -t overlay -o lowerdir=$PWD/lower,upperdir=$PWD/upper,workdir=$PWD/work,index=off overlay ${merged}`,
    );
    expect((await prepare(`${merged}/tree`, ...wishes)).json.state).toBe("done");
    expect(notPreparedFor(`${merged}/tree`, 2000)).toEqual([]);
  });
});

describeWith([disk("btrfs"), program("btrfs", "getfattr")], "btrfs", () => {
  const scratch = useScratch();
  const { prepare, usage } = commands(scratch);

  it("prepares subvolumes, whose inode numbers repeat, measures as du -x does, and names what that leaves out", async () => {
    const tree = `${mountDisk(scratch(), "btrfs")}/tree`;
    shell(
      dirname(tree),
      `mkdir tree; cd tree; for name in one two; do
      btrfs subvolume create $name; echo data > $name/file; ln $name/file $name/again; done; sync -f .`,
    );
    expect((await prepare(tree, ...wishes)).json).toMatchObject({ state: "done", scanned: 7, changed: 5 });
    expect(notPreparedFor(tree, 2000)).toEqual([]);
    expect((await usage(tree)).json).toMatchObject({ ...du(tree), mountsSkipped: ["one", "two"] });
    expect((await usage(`${tree}/one`)).json).toMatchObject({ method: "walk", ...du(`${tree}/one`) });
  });

  it("leaves only the read-only snapshots that it meets first, and prepares the live data beside them", async () => {
    const top = mountDisk(scratch(), "btrfs");
    const names = shell(
      top,
      `btrfs -q subvolume create tree; btrfs -q subvolume create old; touch old/{1..100}; cd tree
      for n in {1..4}; do btrfs -q subvolume snapshot -r ../old snapshot$n; done
      mkdir live; touch live/{1..100}; find snapshot* | wc -l`,
    );
    const { json } = await prepare(`${top}/tree`, "--group", 2000, "--threads", 1);
    expect(json).toMatchObject({ state: "failed", failed: Number(names), changed: 101 });
    expect(json.cause).toMatch(/^chown .* such as a snapshot/);
    expect(notPreparedFor(`${top}/tree/live`, 2000)).toEqual([]);
  });

  it("names a read-only snapshot as the cause, and is done without it", async () => {
    const tree = `${mountDisk(scratch(), "btrfs")}/tree`;
    shell(
      dirname(tree),
      "btrfs subvolume create tree; cd tree; touch file; btrfs subvolume snapshot -r . snapshot",
    );
    expect((await prepare(tree, "--group", 2000)).json).toMatchObject({
      state: "failed",
      cause: expect.stringMatching(/read-only/),
    });
    expect((await prepare(tree, "--group", 2000, "--exclude", "snapshot")).json.state).toBe("done");
  });
});
