// The inode scans of XFS and ext4, against the walk and against find and du.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { closeSync, fstatSync, openSync, readFileSync, renameSync, unlinkSync, writeSync } from "node:fs";
import { basename } from "node:path";
import { describe, expect, it } from "vitest";
import { check, prepare, usage } from "../../src/index.ts";
import { startsAddon } from "../../src/platform/native/starts.ts";
import { Opener } from "../../src/platform/tree/opener.ts";
import { scanFor } from "../../src/platform/tree/scan.ts";
import { runWalk } from "../../src/platform/tree/walk.ts";
import { examineVolume } from "../../src/tools/doctor/volume.ts";
import { commands, disks, labelA, routes, stateDirOf } from "../support/engine.ts";
import { mountFuse } from "../support/fuse.ts";
import { underMemoryLimit } from "../support/memory-limit.ts";
import {
  deviceOf,
  imageOf,
  mountBind,
  mountDisk,
  mountTmpfs,
  remountDisk,
  unmount,
} from "../support/mounts.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { du, labelOf, markOf, notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { projectRoot, run, shell, sized, until } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";

type Type = (typeof disks)[number];

const group = 2000;
const firstSeed = Number(process.env.VOLREADY_SEED ?? 1);
const everyKind = `
  mkdir -p a/b empty; echo data > a/file; ln a/file a/b/second; ln a/file third; ln -s a/file link; ln -P link a/link
  ln -s $(printf 'x%.0s' {1..900}) long-link; mkfifo fifo; mknod null c 1 3
  truncate -s 1G sparse; head -c 70000 /dev/zero > big; cp --reflink=auto big clone`;
/** A directory that changed a moment ago counts as being in use, so they are all made old. */
const asKubelet = `
  chgrp -hR ${group} .; chmod -R ug+rw .
  find . -type d -exec chmod ug+x,g+s {} + -exec touch -d 2020-01-01 {} +`;

/** Fills several allocation groups with many ranges of inodes, then leaves holes in them. */
const manyFiles = (seed: number) => `
  RANDOM=${seed}
  for d in {1..6}; do
    last=$((RANDOM % ${sized(1000, 20_000)} + 100)); mkdir d$d d$d/s{1..5}; (cd d$d; seq $last | xargs touch)
  done
  for d in {1..6}; do rm -f d$d/$((RANDOM % 4 + 1))?? d$d/??*$((RANDOM % 10)); done
  cp -al d$((RANDOM % 6 + 1)) linked`;

/** What pods do to some of their entries, of every kind. The IDs need all 32 bits. */
const harms = (seed: number) => `
  RANDOM=${seed}
  mapfile -t all < <(find . -mindepth 1 ! -type l | sort)
  few=(a a/b a/file empty fifo null big d{1..6} d{1..6}/s1)
  for harm in "chmod g-w" "chmod 00700" "chmod u-r" "chgrp 7" "chgrp ${65536 + group}" "chown 70000" "chown 5:6"; do
    some=("\${few[RANDOM % \${#few[@]}]}")
    for _ in {1..9}; do some+=("\${all[(RANDOM * 32768 + RANDOM) % \${#all[@]}]}"); done
    $harm "\${some[@]}"
  done
  chgrp -h 7 link long-link`;

/** Enough directories with blocks of their own that a cold XFS is mended along them, at several depths. */
const manyDirectories = `
  mkdir -p deep/{1..4}/{1..4}/{1..6}
  printf '%s\\n' deep/{1..4}/{1..4}/{1..6}/$(printf 'n%.0s' {1..250}){1..8} | xargs touch`;

const readsOfDevice = (root: string) =>
  Number.parseInt(readFileSync(`/sys/block/${basename(deviceOf(root))}/stat`, "utf8"), 10);
const namesIn = (root: string) => Number(shell(root, "find . -printf x | wc -c"));
const capped = { maxCallsPerSecond: 1_000_000 };

interface Layout {
  type: Type;
  mkfs: string;
  /** Runs on the mounted filesystem, whose image is $image, before the seeded part of the tree is made. */
  grow?: string;
}

const layouts: Layout[] = [
  { type: "xfs", mkfs: "-d agcount=4" },
  { type: "xfs", mkfs: "-b size=1024 -d agcount=9" },
  { type: "xfs", mkfs: "-i size=2048,sparse=0 -d agcount=2" },
  { type: "xfs", mkfs: "-d size=320m", grow: "xfs_growfs ." },
  { type: "ext4", mkfs: "-b 4096" },
  { type: "ext4", mkfs: "-b 4096 -I 128" },
  { type: "ext4", mkfs: "-b 4096 -I 1024 -O inline_data" },
  { type: "ext4", mkfs: "-b 4096 -i 16384 -O bigalloc -C 16384" },
  { type: "ext4", mkfs: "-b 4096 -g 512 -O meta_bg,^resize_inode" },
  { type: "ext4", mkfs: "-b 4096 -O orphan_file,fast_commit,metadata_csum_seed,sparse_super2" },
  { type: "ext4", mkfs: "-b 4096 -O ^metadata_csum,uninit_bg,^64bit,^flex_bg" },
  { type: "ext4", mkfs: "-b 4096 -O ^metadata_csum,^uninit_bg,^has_journal,^extent,^64bit" },
  {
    type: "ext4",
    mkfs: "-b 4096 -g 1024",
    grow: `here=$PWD; cd /; umount $here; truncate -s 2G $image; resize2fs -f $image; mount -o noinit_itable $image $here`,
  },
];

const needs = [disk("xfs"), disk("ext4"), fuse, program("setfattr", "setpriv", "debugfs", "strace")];

describeWith(needs, "the inode scan", () => {
  const scratch = useScratch();
  const options = () => ({ stateDir: stateDirOf(scratch()) });
  const always = (path: string, more = {}, pacing = {}) =>
    prepare({ path, group, policy: "always", ...more }, { ...options(), ...pacing });
  const cliUnder = (prefix: string[]) => commands(scratch, () => ({ prefix }));
  const alwaysUnder = async (prefix: string[], path: string) =>
    (await cliUnder(prefix).prepare(path, "--group", group, "--policy", "always")).json;

  function volume(type: Type, script: string, mkfsArgs: string[] = []) {
    const path = mountDisk(scratch(), type, { mkfsArgs });
    shell(path, `${script}\n${asKubelet}`);
    return path;
  }

  const remount = (path: string, type: Type) =>
    remountDisk(path, type === "ext4" ? "noinit_itable" : "defaults");

  /** Runs a walk of the addon itself, whose first write waits for `beforeWrite`. If that gives false, the walk is stopped. */
  const withGate = (path: string, more: object, beforeWrite: () => unknown) =>
    new Opener().withRoot(path, {}, (root) =>
      runWalk(
        root,
        {
          task: "prepare-below",
          group,
          modes: "kubelet",
          guardLinks: false,
          ...scanFor(root),
          ...more,
        },
        { threads: 1 },
        async () => beforeWrite() !== false,
      ),
    );

  describe("against the walk of a twin", () => {
    const requests = [{}, { modes: "keep-private" }, { owner: 0 }, { modes: "keep" }];
    const works = {
      "a restart": {},
      "a cold restart with many wrong": { isCold: true, more: "chmod -R g-w deep d1 d2" },
      "a cold change of group": { isCold: true, request: { group: 3000 } },
    };
    const cases = Array.from({ length: sized(1, 8) }, () => layouts)
      .flat()
      .flatMap((layout, at) => {
        const cold = at % 2 ? "a cold change of group" : "a cold restart with many wrong";
        return (layout.type === "xfs" ? ["a restart", cold] : ["a restart"]).map((work) => ({
          ...layout,
          work,
        }));
      })
      .map((each, at) => ({ ...each, seed: firstSeed + at }));

    it.each(cases)(
      "gives the same for $work on $type made with $mkfs (seed $seed)",
      async ({ type, mkfs, grow, seed, work }) => {
        const { isCold, more = "", request } = works[work];
        async function outcome(pacing: object) {
          const path = mountDisk(scratch(), type, {
            mkfsArgs: mkfs.split(" "),
            megabytes: type === "xfs" ? 1024 : 256,
          });
          shell(path, `image=${imageOf(path)}\n${everyKind}\n${grow ?? ""}`);
          shell(path, `${manyFiles(seed)}\n${isCold ? manyDirectories : ""}\n${asKubelet}`);
          // The harm comes after this, and so has not reached the disk when the scan reads it.
          remount(path, type);
          const right = await check({ path, group }, { ...options(), ...pacing });
          shell(path, `${harms(seed)}\n${more}`);
          const before = snapshot(path);
          if (isCold) remount(path, type);
          const result = await always(path, { ...requests[seed % requests.length], ...request }, pacing);
          const after = snapshot(path);
          expect([markOf(path), result.scanned]).toEqual([undefined, before.size]);
          // A mount namespace that another test has just made may keep the filesystem mounted.
          run("mount", "-o", "remount,ro", path);
          unmount(path);
          run(...(type === "xfs" ? ["xfs_repair", "-nf"] : ["e2fsck", "-nf"]), imageOf(path));
          const { id, path: _, seconds, strategy, whyNotScanned, ...counts } = result;
          return {
            way: [right.whyNotScanned, strategy, whyNotScanned],
            right: [right.scanned, right.differing],
            counts,
            // The mark changes the root's ctime, which small inodes may be too coarse to show.
            touched: touchedBetween(before, after).filter((name) => name !== "."),
            entries: [...after].map(([name, { uid, gid, mode }]) => `${name} ${uid} ${gid} ${mode}`).sort(),
          };
        }
        const walked = await outcome(capped);
        expect(walked).toMatchObject({ way: ["call-cap", "walked", "call-cap"], counts: { state: "done" } });
        expect(walked.counts.changed).toBeGreaterThan(20);
        expect(await outcome({ threads: [undefined, 1, 13][seed % 3] })).toEqual({
          ...walked,
          way: [undefined, "scanned", undefined],
        });
      },
    );
  });

  describe.each(disks)("on %s", (type) => {
    it.each(Object.entries(routes).slice(0, 2))(
      "mends without listing a directory, with %s",
      async (_, route) => {
        const path = volume(type, everyKind);
        shell(path, "chgrp -h 7 link fifo null third; chmod 700 a/b; chmod g-w big");
        remount(path, type);
        const log = `${scratch().dir()}/calls`;
        const strace = ["strace", "-fyo", log, "-e", "trace=getdents64,openat,fsync,write,pwrite64"];
        expect(await alwaysUnder([...strace, ...route()], path)).toMatchObject({
          strategy: "scanned",
          changed: 6,
        });
        const calls = readFileSync(log, "utf8").split("\n");
        expect(calls.filter((call) => call.includes("getdents64") && call.includes(path))).toEqual([]);
        const onDevice = calls.filter((call) => call.includes(`<${deviceOf(path)}>`));
        expect(onDevice.length > 0).toBe(type === "ext4");
        expect(onDevice.filter((call) => /O_RDWR|O_WRONLY|fsync\(|write(64)?\(/.test(call))).toEqual([]);
        expect(notPreparedFor(path, group)).toEqual([]);
      },
    );

    it("writes nothing to a right tree, and still reports and mends a wrong root", async () => {
      const path = volume(type, everyKind);
      const before = snapshot(path);
      expect(await always(path)).toMatchObject({ strategy: "scanned" });
      expect(touchedBetween(before, snapshot(path))).toEqual([]);

      shell(path, "chmod 755 .; chgrp 7 big");
      const { differences } = await check({ path, group }, options());
      expect(differences.map((each) => each.path).sort()).toEqual([".", "big"]);
      expect(await prepare({ path, group }, options())).toMatchObject({ strategy: "scanned", changed: 2 });
      expect([notPreparedFor(path, group), markOf(path)]).toEqual([[], undefined]);
    });

    it("leaves alone a file that is deleted but open, and counts blocks that are not yet written", async () => {
      const path = volume(type, "touch kept gone");
      const [kept, gone] = [openSync(`${path}/kept`, "w"), openSync(`${path}/gone`, "w")];
      try {
        shell(path, "chgrp 7 gone");
        unlinkSync(`${path}/gone`);
        for (const fd of [kept, gone]) writeSync(fd, Buffer.alloc(20_000));
        expect(await always(path)).toMatchObject({ strategy: "scanned", scanned: namesIn(path), changed: 0 });
        expect(fstatSync(gone).gid).toBe(7);
        expect(await usage({ path, method: "walk" })).toMatchObject(du(path));
      } finally {
        for (const fd of [kept, gone]) closeSync(fd);
      }
    });

    it("misses no old entry while writers create, rename and delete others", async () => {
      const path = volume(type, `${everyKind}\n${manyFiles(firstSeed)}\nmkdir busy; touch busy/moving`);
      const churn = `
        const fs = require("node:fs");
        for (let n = 0; ; n++) {
          fs.mkdirSync("d" + n);
          for (const name of "abc") fs.writeFileSync("d" + n + "/" + name, name);
          fs.renameSync("moving", "d" + n + "/moved");
          fs.appendFileSync("d" + n + "/moved", "x");
          fs.renameSync("d" + n + "/moved", "moving");
          if (n >= 50) fs.rmSync("d" + (n - 50), { recursive: true });
          if (n === 50) console.log("busy");
        }`;
      const writer = spawn(process.execPath, ["-e", churn], { cwd: `${path}/busy` });
      const exited = once(writer, "exit");
      const moving = openSync(`${path}/busy/moving`, "r");
      const strategies = [];
      try {
        await once(writer.stdout, "data");
        for (let round = 0; round < sized(5, 100); round++) {
          shell(path, `chgrp 7 /proc/${process.pid}/fd/${moving} d?/*${round % 10}1; chmod g-w big a/b`);
          const { state, strategy } = await always(path);
          strategies.push(strategy);
          const wrong = shell(
            path,
            `find . -path ./busy -prune -o ! -gid ${group} -print -o ! -perm -020 -print`,
          );
          expect([state, wrong]).toEqual(["done", ""]);
          if (strategy === "scanned") expect(fstatSync(moving).gid).toBe(group);
        }
      } finally {
        closeSync(moving);
        writer.kill();
        await exited;
      }
      expect(strategies).toContain("scanned");
      if (type === "ext4")
        expect(readFileSync(`/sys/fs/ext4/${basename(deviceOf(path))}/errors_count`, "utf8")).toBe("0\n");
    });

    it("finds what was created in a directory before that got its group", async () => {
      const path = volume(type, "mkdir open; chmod 777 open");
      shell(path, "chgrp 7 open");
      const report = await withGate(path, {}, () => shell(path, "touch open/new"));
      expect(report).toMatchObject({ whyNotScanned: "needs-name", changed: 2 });
      expect(notPreparedFor(path, group)).toEqual([]);
    });

    it("reads each entry again before it writes, and passes over those that are gone", async () => {
      const path = volume(type, "touch 1 2 3 4");
      shell(path, "chmod 600 1 2 3 4");
      const report = await withGate(path, {}, () => shell(path, "rm 2; chmod 711 3; chmod 666 4"));
      expect(report).toMatchObject({ wasScanned: true, changed: 2, failed: 0 });
      expect(shell(path, "stat -c %a 1 3 4")).toBe("660\n771\n666\n");
    });

    it("spares and counts what the walk does behind a running pod", async () => {
      const outcomes = [];
      for (const scan of [{}, { scan: undefined }]) {
        const path = volume(type, "touch old private new other; chown 5 old private new; chown 6 other");
        shell(path, "chgrp 7 old private other; chmod 644 old; chmod 600 private other; sleep 0.05");
        const pods = { users: [5], since: Date.now(), areRunning: true };
        shell(path, "sleep 0.05; chgrp 7 new; chmod 644 new other");
        const { wasScanned, changed, mismatched, leftAlone } = await withGate(
          path,
          { pods, ...scan },
          () => {},
        );
        outcomes.push([
          wasScanned,
          changed,
          mismatched,
          leftAlone,
          shell(path, "stat -c %g:%a old private new other"),
        ]);
      }
      const entries = "2000:664\n2000:600\n7:644\n2000:664\n";
      expect(outcomes).toEqual([true, false].map((wasScanned) => [wasScanned, 3, 2, 2, entries]));
    });

    it("keeps a set-ID file's bits, unless another may be writing to it", async () => {
      const path = volume(type, everyKind);
      shell(path, "chgrp 7 big clone; chmod 4755 big; chmod 6775 clone");
      expect(await always(path)).toMatchObject({ strategy: "scanned", changed: 2, warnings: [] });
      expect(shell(path, "stat -c %g:%a big clone")).toBe("2000:4775\n2000:6775\n");

      const harm = "chgrp 7 big; chmod 4775 big";
      shell(path, harm);
      const writer = openSync(`${path}/big`, "r+");
      const result = await always(path).finally(() => closeSync(writer));
      expect(result).toMatchObject({
        whyNotScanned: "needs-name",
        warnings: [expect.stringMatching(/big. lost its set-ID bits/)],
      });
      expect(shell(path, "stat -c %g:%a big")).toBe("2000:775\n");

      shell(path, harm);
      const late = await withGate(path, {}, () => shell(path, "echo more >> big"));
      expect(late.droppedSetId.map(String)).toEqual([shell(path, "stat --printf 'inode %i' big")]);
      expect(shell(path, "stat -c %g:%a big")).toBe("2000:775\n");
    });

    it("walks for an entry that has to be reported by its name", async () => {
      const path = volume(type, everyKind);
      shell(path, "chgrp 7 clone sparse; chattr +i clone");
      expect(await always(path)).toMatchObject({
        whyNotScanned: "needs-name",
        changed: 1,
        failed: 1,
        failures: [{ path: "clone", op: "chown", code: "EPERM" }],
      });
    });

    it("walks where many entries are wrong, and counts each once", async () => {
      const path = volume(type, "seq 6000 | xargs touch");
      shell(path, "chmod g-w [0-9]*");
      expect(await always(path)).toMatchObject({
        whyNotScanned: "many-wrong",
        changed: 6000,
        scanned: namesIn(path),
      });
      expect(notPreparedFor(path, group)).toEqual([]);
      expect(await always(path, { group: 3000 })).toMatchObject({ whyNotScanned: "root-differs" });
    });

    it("writes no directory by its handle where many are wrong", async () => {
      const path = volume(type, "mkdir -p {1..30}/{1..30}");
      shell(path, "chmod g-w */*");
      const log = `${scratch().dir()}/calls`;
      const strace = ["strace", "--seccomp-bpf", "-fo", log, "-e", "trace=open_by_handle_at"];
      expect(await alwaysUnder(strace, path)).toMatchObject({ whyNotScanned: "many-wrong", changed: 900 });
      expect(readFileSync(log, "utf8")).not.toContain("open_by_handle_at");
    });

    it("leaves labels, excludes, a part of the filesystem and a tree with a mount in it to the walk", async () => {
      const path = volume(type, everyKind);
      shell(path, `chgrp 7 a/b; setfattr -n security.selinux -v ${labelA} .`);
      const scanned = namesIn(path);
      expect(await always(path, { exclude: ["a"] })).toMatchObject({
        whyNotScanned: "excludes",
        changed: 0,
        scanned: scanned - namesIn(`${path}/a`),
      });

      const hidden = namesIn(`${path}/a`) - 1;
      mountTmpfs(scratch(), `${path}/a`);
      expect(await always(path)).toMatchObject({
        whyNotScanned: "mounts-below",
        changed: 0,
        scanned: scanned - hidden,
        mountsSkipped: ["a"],
      });
      expect(await usage({ path, method: "walk" })).toMatchObject({ ...du(path), mountsSkipped: ["a"] });
      unmount(`${path}/a`);

      shell(path, "chgrp 7 big");
      const part = mountBind(`${path}/a`, scratch().dir());
      expect(await always(part)).toMatchObject({ whyNotScanned: "part-of-filesystem", changed: 1 });
      expect(await usage({ path: part, method: "walk" })).toMatchObject(du(part));

      expect(await always(path, { label: labelA })).toMatchObject({ whyNotScanned: "label" });
      expect(labelOf(`${path}/big`)).toContain(labelA);
    });

    it("walks where it may not open a handle", async () => {
      const path = volume(type, everyKind);
      shell(path, "chgrp 7 big");
      expect(await alwaysUnder(["setpriv", "--bounding-set=-dac_read_search"], path)).toMatchObject({
        whyNotScanned: "no-permission",
        changed: 1,
      });
    });

    it("judges a mapped mount by the IDs that it shows", async () => {
      const path = volume(type, everyKind);
      shell(path, "chgrp 3000 big; chmod g-w clone");
      await new Opener().withRoot(path, {}, (root) =>
        startsAddon().mapMount(root.handle, { group: { onDisk: group, shown: 3000 } }),
      );
      expect(notPreparedFor(path, 3000).sort()).toEqual(["big", "clone"]);
      expect(await always(path, { group: 3000 })).toMatchObject({ strategy: "scanned", changed: 2 });
      expect(notPreparedFor(path, 3000)).toEqual([]);
    });

    it("is reported by doctor", async () => {
      const path = volume(type, "mkdir a");
      const finding = async () => (await examineVolume(path, undefined)).find(({ name }) => name === "scan");
      expect((await finding()).detail).toContain("in disk order");
      mountTmpfs(scratch(), `${path}/a`);
      expect((await finding()).detail).toContain("there are mounts below it");
    });

    describe("on a disk that fails", () => {
      /** A cold filesystem whose device reads pass through a FUSE server. */
      async function faultyVolume() {
        const filled = volume(type, `seq 300 | xargs touch; ${manyFiles(5)}`);
        const names = namesIn(filled);
        unmount(filled);
        const server = await mountFuse(scratch());
        renameSync(imageOf(filled), `${server.backing}/disk`);
        const device = run("losetup", "--find", "--show", "--direct-io=on", `${server.path}/disk`).trim();
        const path = scratch().dir();
        run("mount", "-o", "ro", device, path);
        run("losetup", "--detach", device);
        scratch().defer(() => server.clear().then(() => unmount(path)));
        return { path, server, names };
      }

      it("reports progress while a read hangs, and stops short after a cancel", async () => {
        const { path, server, names } = await faultyVolume();
        await server.inject({ ops: ["read"], error: "hang" });
        const cancel = new AbortController();
        const onProgress = () => cancel.abort();
        const checking = check(
          { path, group },
          { ...options(), threads: 1, signal: cancel.signal, onProgress },
        );
        await until("progress has led to the cancel", () => cancel.signal.aborted);
        await server.clear();
        const { state, scanned } = await checking;
        expect([state, scanned < names]).toEqual(["cancelled", true]);
      });

      it("does not take inodes that it could not read for right", async () => {
        const { path, server } = await faultyVolume();
        await server.inject({ ops: ["read"], error: "EIO" });
        expect(await check({ path, group }, options())).toMatchObject({ state: "failed" });
        expect((await usage({ path, method: "walk" })).failed).toBeGreaterThan(0);
      });
    });
  });

  describe("along the directories of a cold xfs", () => {
    const newGroup = { group: 3000 };
    let filled: string | undefined;
    function coldVolume(change = "") {
      if (!filled) {
        filled = volume(
          "xfs",
          `${everyKind}\n${manyDirectories}\nmkdir flat; (cd flat; seq 1000 | xargs touch)`,
        );
        unmount(filled);
      }
      const path = scratch().dir();
      run("cp", imageOf(filled), imageOf(path));
      run("xfs_admin", "-U", "generate", imageOf(path));
      run("mount", imageOf(path), path);
      shell(path, change);
      remountDisk(path);
      return path;
    }
    const wrongBelow = (path: string) => shell(path, "find . -mindepth 1 ! -gid 3000");

    it.each([
      ["a change of group", "", newGroup],
      ["a restart with many wrong", "chmod -R g-w deep flat", {}],
    ])("needs under half of a walk's reads for %s", async (_, harm, request) => {
      const reads = [];
      for (const pacing of [capped, {}]) {
        const path = coldVolume(harm);
        const before = readsOfDevice(path);
        await always(path, request, pacing);
        reads.push(readsOfDevice(path) - before);
      }
      expect(reads[1]).toBeLessThan(reads[0] / 2);
    });

    it.each(Object.entries(routes).slice(0, 2))(
      "lists only those that have subdirectories, with %s",
      async (_, route) => {
        const path = coldVolume();
        const log = `${scratch().dir()}/calls`;
        const strace = ["strace", "--seccomp-bpf", "-fyo", log, "-e", "trace=getdents64"];
        const { json } = await cliUnder([...strace, ...route()]).prepare(path, "--group", 3000);
        expect([json.strategy, notPreparedFor(path, 3000)]).toEqual(["scanned", []]);
        const listed = readFileSync(log, "utf8").match(new RegExp(`(?<=<)${path}[^>]*`, "g"));
        const parents = run("find", path, "-type", "d", "-links", "+2").trim().split("\n");
        expect(new Set(listed)).toEqual(new Set(parents));
      },
    );

    it.each([
      ["made in a directory that is never listed", "touch deep/4/4/6/new"],
      ["made in a directory that is listed", "mkdir deep/4/new; touch deep/4/new/file"],
      ["moved to a directory that has been listed", "mv deep/4/4 moved"],
    ])("leaves to the walk what is %s meanwhile", async (_, change) => {
      const path = coldVolume();
      const report = await withGate(path, newGroup, () => shell(path, change));
      expect(report).toMatchObject({ whyNotScanned: "needs-name", failed: 0, changed: namesIn(path) - 4 });
      expect(wrongBelow(path)).toBe("");
    });

    it("keeps set-ID bits, and names each failure once", async () => {
      const path = coldVolume("chmod 4775 big");
      expect(await always(path, newGroup)).toMatchObject({ strategy: "scanned", state: "done" });
      expect(shell(path, "stat -c %g:%a big")).toBe("3000:4775\n");

      const locked = coldVolume("chattr +i deep/2/2/2");
      expect(await always(locked, newGroup)).toMatchObject({
        failed: 1,
        failures: [{ path: "deep/2/2/2", op: "chown" }],
      });
      expect(wrongBelow(locked)).toBe("./deep/2/2/2\n");
    });

    it("leaves the root as it was, and marked, when it is killed", async () => {
      const path = coldVolume();
      const killing = ["strace", "-fo", "/dev/null", "-e", "inject=open_by_handle_at:signal=KILL:when=100"];
      expect(await cliUnder(killing).prepare(path, "--group", 3000)).toMatchObject({ signal: "SIGKILL" });
      expect([shell(path, "stat -c %g ."), markOf(path)]).toEqual([`${group}\n`, expect.any(String)]);
      remountDisk(path);
      expect(await prepare({ path, group }, options())).toMatchObject({ state: "done" });
      expect([notPreparedFor(path, group), markOf(path)]).toEqual([[], undefined]);
    });

    it("writes nothing when it is stopped before the root is marked", async () => {
      const path = coldVolume();
      const before = snapshot(path);
      remountDisk(path);
      expect(await withGate(path, newGroup, () => false)).toMatchObject({ changed: 0, failed: 0 });
      expect(touchedBetween(before, snapshot(path))).toEqual([]);
    });

    it("spares and counts what the walk does behind a running pod", async () => {
      const outcomes = [];
      for (const scan of [{}, { scan: undefined }]) {
        const path = coldVolume("chown -R 5 deep; chmod 700 deep/1/*; chmod 600 deep/2/1/*/*; sleep 0.05");
        const pods = { users: [5], since: Date.now(), areRunning: true };
        shell(path, "sleep 0.05; chmod -R g-w deep/3");
        remountDisk(path);
        const { wasScanned, whyNotScanned, changed, mismatched, leftAlone } = await withGate(
          path,
          { ...newGroup, pods, ...scan },
          () => {},
        );
        expect([wasScanned, leftAlone > 0], whyNotScanned).toEqual([!("scan" in scan), true]);
        outcomes.push([changed, mismatched, leftAlone, shell(path, "find . -printf '%p %G %m\\n' | sort")]);
      }
      expect(outcomes[0]).toEqual(outcomes[1]);
    });

    it("judges a mapped mount by the IDs that it shows", async () => {
      const path = coldVolume();
      await new Opener().withRoot(path, {}, (root) =>
        startsAddon().mapMount(root.handle, { group: { onDisk: group, shown: 4000 } }),
      );
      expect(await always(path, newGroup)).toMatchObject({ strategy: "scanned", state: "done" });
      expect(notPreparedFor(path, 3000)).toEqual([]);
    });

    // Changed inodes stay in memory until XFS has written its log. Under a very low limit they leave no room to scan.
    const limits = [
      { mebibytes: 192, thousands: sized(160, 600), strategy: /scanned/ },
      ...sized([], [{ mebibytes: 80, thousands: 60, strategy: /scanned|walked/ }]),
    ];
    it.each(limits)(
      "mends more inodes than fit in $mebibytes MiB",
      async ({ mebibytes, thousands, strategy }) => {
        const path = mountDisk(scratch(), "xfs", { megabytes: 2048 });
        fillTree(path, thousands, 1000);
        remountDisk(path);
        const { json } = await cliUnder(underMemoryLimit(scratch(), mebibytes)).prepare(
          path,
          "--group",
          3000,
        );
        expect([json.strategy, json.changed, notPreparedFor(path, 3000)], json.whyNotScanned).toEqual([
          expect.stringMatching(strategy),
          thousands * 1001 + 1,
          [],
        ]);
      },
    );
  });

  describe("on xfs alone", () => {
    it.each(["big", "empty", "link", "fifo"])(
      "counts as du does, with large extended attributes on %s",
      async (name) => {
        const path = volume(
          "xfs",
          `${everyKind}; setfattr -h -n trusted.large -v ${"x".repeat(9000)} ${name}`,
        );
        expect(await usage({ path, method: "walk" })).toMatchObject(du(path));
      },
    );

    it("walks without CAP_SYS_ADMIN", async () => {
      const path = volume("xfs", everyKind);
      expect(await alwaysUnder(["setpriv", "--bounding-set=-sys_admin"], path)).toMatchObject({
        state: "done",
        whyNotScanned: "no-permission",
        scanned: namesIn(path),
      });
    });

    it("scans more inodes than fit under its memory limit, also beside a walk", async () => {
      // Each inode takes 1 KB in the kernel, and Node itself takes some 15 MiB of the limit.
      const files = sized(70_000, 500_000);
      const [scanned, walked] = [1, 2].map(() => volume("xfs", `seq ${files} | xargs touch`));
      for (const path of [scanned, walked]) remountDisk(path);
      const script = `
        const { check } = require("${projectRoot}/dist/index.cjs");
        const requests = [{ path: "${scanned}" }, { path: "${walked}", exclude: ["none"] }];
        Promise.all(requests.map((each) => check({ ...each, group: ${group} }, ${JSON.stringify(options())})))
          .then((results) => console.log(JSON.stringify(results)));`;
      const output = run("env", ...underMemoryLimit(scratch(), 80), process.execPath, "-e", script);
      expect(JSON.parse(output).map((result) => [result.scanned, result.whyNotScanned])).toEqual([
        [files + 1, undefined],
        [files + 1, "excludes"],
      ]);
    });
  });

  describe("on ext4 alone", () => {
    it("needs few reads, also where it has to walk", async () => {
      const path = volume("ext4", "mkdir -p {1..4}/{1..250}; touch {1..4}/{1..250}/{1..4}");
      async function readsOf(work: () => Promise<unknown>) {
        remount(path, "ext4");
        const before = readsOfDevice(path);
        await work();
        return readsOfDevice(path) - before;
      }
      expect(await readsOf(async () => du(path))).toBeGreaterThan(1000);
      expect(await readsOf(() => always(path))).toBeLessThan(30);
      expect(await readsOf(() => usage({ path, method: "walk" }))).toBeLessThan(150);
      expect(await readsOf(() => always(path, { group: 3000 }))).toBeLessThan(150);
    });

    it("takes nothing that an earlier filesystem left in the tables for an inode", async () => {
      const path = volume("ext4", "seq 3000 | xargs touch; chgrp 7 *");
      unmount(path);
      const lazily = ["-E", "nodiscard,lazy_itable_init=1,lazy_journal_init=1"];
      run("mkfs.ext4", "-qF", "-i", "4096", ...lazily, imageOf(path));
      run("mount", "-o", "noinit_itable", imageOf(path), path);
      shell(path, `touch {1..20}; ${asKubelet}`);
      expect(await always(path, { group })).toMatchObject({ strategy: "scanned", scanned: 22, changed: 0 });
    });

    it("leaves an inode with a wrong checksum to the walk, which names it", async () => {
      const path = volume("ext4", everyKind);
      unmount(path);
      run("debugfs", "-w", "-R", "set_inode_field big checksum 1", imageOf(path));
      run("mount", "-o", "errors=continue", imageOf(path), path);
      expect(await always(path)).toMatchObject({ whyNotScanned: "unreadable", failures: [{ path: "big" }] });
    });

    it("walks with a feature that it does not know, without the device, and without the library", async () => {
      expect(await always(volume("ext4", everyKind, ["-O", "ea_inode"]))).toMatchObject({
        state: "done",
        whyNotScanned: "unknown-feature",
      });
      const path = volume("ext4", everyKind);
      const library = /libext2fs\.so\.2 .*=> (\S+)/.exec(run("ldconfig", "-p"))[1];
      for (const [hidden, whyNotScanned] of [
        [deviceOf(path), "no-device"],
        [library, "no-library"],
      ]) {
        shell(path, "chgrp 7 big");
        const without = [
          "unshare",
          "--mount",
          "sh",
          "-c",
          'mount --bind /dev/null "$0" && exec "$@"',
          hidden,
        ];
        expect(await alwaysUnder(without, path)).toMatchObject({ whyNotScanned, changed: 1 });
      }
    });
  });
});
