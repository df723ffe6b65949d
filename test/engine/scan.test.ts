// XFS's bulk scan, against the walk and against find and du.
import { closeSync, openSync, readFileSync, renameSync, unlinkSync, writeSync } from "node:fs";
import { basename } from "node:path";
import { describe, expect, it } from "vitest";
import { check, prepare, usage } from "../../src/index.ts";
import type { Walk } from "../../src/native/engine.ts";
import { Opener } from "../../src/tree/opener.ts";
import { runWalk } from "../../src/tree/walk.ts";
import { startRig } from "../csi/rig.ts";
import { endedJobAt } from "../starts/setup.ts";
import { commands, labelA, libraryUnder, stateDirOf } from "../support/engine.ts";
import { mountFuse } from "../support/fuse.ts";
import { imageOf, mountBind, mountDisk, mountTmpfs, remountDisk, unmount } from "../support/mounts.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { du, labelOf, markOf, notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { run, shell, sized, until } from "../support/run.ts";

const group = 2000;
const everyKind = `
  mkdir -p a/b empty; echo data > a/file; ln a/file a/b/second; ln a/file third; ln -s a/file link; ln -P link a/link
  ln -s $(printf 'x%.0s' {1..900}) long-link; mkfifo fifo; mknod null c 1 3
  truncate -s 1G sparse; fallocate -l 1M reserved; head -c 70000 /dev/zero > big; cp --reflink big clone`;
const asKubelet = `chgrp -hR ${group} .; chmod -R ug+rw .; find . -type d -exec chmod ug+x,g+s {} +`;

/** Fills several allocation groups with many ranges of inodes, then leaves holes in them. */
const manyFiles = (seed: number) => `
  RANDOM=${seed}
  for d in {1..6}; do mkdir d$d; (cd d$d; seq $((RANDOM % ${sized(5000, 30_000)} + 100)) | xargs touch); done
  for d in {1..6}; do rm -f d$d/$((RANDOM % 4 + 1))?? d$d/*$((RANDOM % 10)); done
  cp -al d$((RANDOM % 6 + 1)) linked`;

const namesIn = (root: string) => Number(shell(root, "find . -printf x | wc -c"));

describeWith(
  [disk("xfs"), fuse, program("setfattr", "setpriv", "xfs_io")],
  "the bulk scan of a whole XFS filesystem",
  () => {
    const scratch = useScratch();
    const options = () => ({ stateDir: stateDirOf(scratch()) });
    const always = (path: string, more = {}, pacing = {}) =>
      prepare({ path, group, policy: "always", ...more }, { ...options(), ...pacing });

    function volume(script: string, mkfsArgs: string[] = []) {
      const path = mountDisk(scratch(), "xfs", { mkfsArgs });
      shell(path, `${script}\n${asKubelet}`);
      return path;
    }

    /** XFS counts its calls of readdir, so the kernel itself says whether the tree was walked. */
    async function watch<T>(root: string, work: () => Promise<T>) {
      const device = basename(run("findmnt", "-no", "SOURCE", root).trim());
      const listings = () =>
        /^dir .* (\d+)$/m.exec(readFileSync(`/sys/fs/xfs/${device}/stats/stats`, "utf8"))[1];
      const before = listings();
      const result = await work();
      return { ...result, readDirectories: listings() !== before };
    }

    it.each([
      [1, []],
      [2, ["-b", "size=1024", "-d", "agcount=9"]],
      [3, ["-i", "size=2048,sparse=0", "-d", "agcount=2"]],
    ])(
      "gives the counts of the walk, find and du, and reads no directory (seed %i)",
      async (seed, mkfsArgs) => {
        const path = volume(`${everyKind}\n${manyFiles(seed)}`, mkfsArgs);
        remountDisk(path);
        const scanned = namesIn(path);
        const right = { state: "done", scanned, changed: 0, failed: 0, vanished: 0, mountsSkipped: [] };
        for (const threads of [undefined, 1, 13]) {
          expect(await watch(path, () => always(path, {}, { threads }))).toMatchObject({
            ...right,
            strategy: "scanned",
            readDirectories: false,
          });
        }
        expect(await watch(path, () => check({ path, group }, options()))).toMatchObject({
          ...right,
          differing: 0,
          readDirectories: false,
        });
        const measured = { path, method: "walk", ...du(path) };
        expect(await watch(path, () => usage({ path, method: "walk" }))).toEqual({
          ...measured,
          readDirectories: false,
        });

        const capped = { maxCallsPerSecond: 1_000_000 };
        expect(await watch(path, () => always(path, {}, capped))).toMatchObject({
          ...right,
          strategy: "walked",
          readDirectories: true,
        });
        expect(await watch(path, () => usage({ path, method: "walk" }, capped))).toEqual({
          ...measured,
          readDirectories: true,
        });
      },
    );

    it("leaves one wrong inode to the walk, wherever it lies and whatever its kind", async () => {
      const path = volume(`${everyKind}\n${manyFiles(4)}`);
      const scanned = namesIn(path);
      const byInode = shell(path, "find d? -type f -printf '%i %p\\n' | sort -n | cut -d' ' -f2")
        .trim()
        .split("\n");
      const files = [0, 0.25, 0.5, 0.75, 1].map((share) => byInode[Math.round((byInode.length - 1) * share)]);
      const harms = [...files, "link", "fifo", "null", "empty", "third"].map((name) => `chgrp -h 7 ${name}`);
      for (const harm of [...harms, "chmod g-w big", "chmod g-s a/b"]) {
        shell(path, harm);
        expect(await check({ path, group }, options()), harm).toMatchObject({ scanned, differing: 1 });
        expect(await always(path), harm).toMatchObject({ strategy: "walked", scanned, changed: 1 });
      }
      expect(notPreparedFor(path, group)).toEqual([]);
      shell(path, "chown -hR 5 .; chown 6 a/file");
      expect(await always(path, { owner: 5 })).toMatchObject({ strategy: "walked", changed: 1 });
    });

    it("writes nothing to a right tree, and still reports and mends a wrong root", async () => {
      const path = volume(everyKind);
      const before = snapshot(path);
      expect(await always(path)).toMatchObject({ strategy: "scanned" });
      expect(touchedBetween(before, snapshot(path))).toEqual([]);

      shell(path, "chmod 755 .");
      expect(await check({ path, group }, options())).toMatchObject({
        differing: 1,
        differences: [{ path: "." }],
      });
      expect(await prepare({ path, group }, options())).toMatchObject({ strategy: "scanned", changed: 1 });
      expect([notPreparedFor(path, group), markOf(path)]).toEqual([[], undefined]);
    });

    it("passes over a file that is deleted but open, and counts blocks that are not yet written", async () => {
      const path = volume("touch kept gone");
      const [kept, gone] = [openSync(`${path}/kept`, "w"), openSync(`${path}/gone`, "w")];
      try {
        shell(path, "chgrp 7 gone");
        unlinkSync(`${path}/gone`);
        for (const fd of [kept, gone]) writeSync(fd, Buffer.alloc(20_000));
        expect(await always(path)).toMatchObject({ strategy: "scanned", scanned: 2 });
        expect(await watch(path, () => usage({ path, method: "walk" }))).toMatchObject({
          ...du(path),
          readDirectories: false,
        });
      } finally {
        for (const fd of [kept, gone]) closeSync(fd);
      }
    });

    it.each(["empty", "link", "fifo"])(
      "counts the blocks of large extended attributes on %s",
      async (name) => {
        const path = volume(`${everyKind}; setfattr -h -n trusted.large -v ${"x".repeat(9000)} ${name}`);
        expect(await usage({ path, method: "walk" })).toMatchObject(du(path));
      },
    );

    it("leaves labels, excludes, a part of the filesystem and a tree with a mount in it to the walk", async () => {
      const path = volume(everyKind);
      const scanned = namesIn(path);
      expect(await always(path, { exclude: ["a"] })).toMatchObject({
        scanned: scanned - namesIn(`${path}/a`),
      });
      shell(path, `setfattr -n security.selinux -v ${labelA} .`);
      expect(await always(path, { label: labelA })).toMatchObject({ strategy: "walked" });
      expect(labelOf(`${path}/big`)).toContain(labelA);

      const part = mountBind(`${path}/a`, scratch().dir());
      expect(await always(part)).toMatchObject({ scanned: namesIn(part) });
      expect(await usage({ path: part, method: "walk" })).toMatchObject(du(part));

      const hidden = namesIn(`${path}/a`) - 1;
      mountTmpfs(scratch(), `${path}/a`);
      expect(await always(path)).toMatchObject({ scanned: scanned - hidden, mountsSkipped: ["a"] });
      expect(await usage({ path, method: "walk" })).toMatchObject({ ...du(path), mountsSkipped: ["a"] });
    });

    it("walks where the inodes would not fit under the memory limit, beside those of other scans", async () => {
      // In a process of its own, each volume's 1,500 inodes fit in half of 4 MiB, and both volumes' do not.
      const limit = `data:text/javascript,process.constrainedMemory=()=>${4 * 2 ** 20}`;
      const limited = libraryUnder(scratch(), ["env", `NODE_OPTIONS=--import=${limit}`]);
      const [large, first, second] = [3000, 1500, 1500].map((files) => volume(`seq ${files} | xargs touch`));
      const strategies = [];
      for (const path of [large, first, second]) {
        // Only a fresh mount's count of inodes is exact.
        remountDisk(path);
        strategies.push((await limited({ path, group, policy: "always" })).strategy);
      }
      expect(strategies).toEqual(["walked", "scanned", "walked"]);
    });

    it("walks without CAP_SYS_ADMIN", async () => {
      const path = volume(everyKind);
      const cli = commands(scratch, () => ({ prefix: ["setpriv", "--bounding-set=-sys_admin"] }));
      const { json } = await cli.prepare(path, "--group", group, "--policy", "always");
      expect(json).toMatchObject({ state: "done", strategy: "walked", scanned: namesIn(path) });
    });

    it("sweeps behind a pod without reading a directory, and walks a mapped mount", async () => {
      const path = volume(everyKind);
      const rig = await startRig(scratch(), { policy: "always", backgroundAfterSeconds: 0, idmap: "group" });
      const start = (fsGroup: number) =>
        watch(path, async () => {
          const pod = rig.volume(path, { group: `${fsGroup}` });
          expect((await pod.publish()).code).toBe("OK");
          const job = await endedJobAt(rig, pod.target);
          await pod.unpublish();
          return job;
        });
      const right = { state: "done", scanned: namesIn(path), changed: 0 };
      expect(await start(group)).toMatchObject({ ...right, readDirectories: false });
      expect(await start(3000)).toMatchObject({ ...right, strategy: "mapped", readDirectories: true });
    });

    describe("on a disk that fails", () => {
      /** A cold filesystem whose device reads pass through a FUSE server. */
      async function faultyVolume(script = ":") {
        const filled = volume(`seq 300 | xargs touch; ${manyFiles(5)}`);
        shell(filled, script);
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
        const onProgress = ({ threads }) => threads > 0 && cancel.abort();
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

      it("holds a pod for a wrong group that the walk has yet to reach", async () => {
        const { path, server } = await faultyVolume("chgrp 7 300");
        // The inodes are now cached, and the root's listing is not.
        run("xfs_io", "-rc", "bulkstat", path);
        await server.inject({ ops: ["read"], error: "hang" });
        await new Opener().withRoot(path, {}, async (root) => {
          const order = {
            task: "prepare-below",
            group,
            keptModes: { changedAfter: 0 },
            scanMemoryMiB: 1024,
          } as const;
          let walk: Walk;
          const walking = runWalk(
            root,
            order,
            {},
            async () => false,
            (started) => {
              walk = started;
            },
          );
          await until("the mismatch shows", () => walk.counters().mismatched === 1);
          await server.clear();
          expect(await walking).toMatchObject({ mismatched: 1 });
        });
      });
    });
  },
);
