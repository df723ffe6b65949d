import { expect, it } from "vitest";
import { daemonIn, resourcesOf } from "../daemon/setup.ts";
import { labelA } from "../support/engine.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountTmpfs, unmount } from "../support/mounts.ts";
import { describeWith, fuse, program, useScratch } from "../support/needs.ts";
import { notPreparedFor } from "../support/oracle.ts";
import { run, shell } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";

describeWith([fuse, program("prlimit")], "the daemon under faults", () => {
  const scratch = useScratch();

  async function setUp({ config = {}, xattrs = true } = {}) {
    const daemon = await daemonIn(scratch(), config);
    const mount = await mountFuse(scratch(), { cacheSeconds: 0, xattrs });
    fillTree(mount.backing, 3, 5);
    const prepare = (path, query = "") =>
      daemon.call("POST", `/v1/prepare${query}`, { path, group: 2000, label: labelA });

    async function expectServing() {
      expect((await daemon.call("GET", "/healthz")).status).toBe(200);
      const tree = scratch().dir();
      const names = fillTree(tree, 2, 20);
      expect((await prepare(tree)).body).toMatchObject({ state: "done", changed: names });
    }
    return { daemon, mount, prepare, expectServing };
  }

  it("fails the one job with its errno, and keeps serving", async () => {
    const { mount, prepare, expectServing } = await setUp();
    for (const error of ["EIO", "ESTALE", "ENOSPC", "EDQUOT", "EROFS"]) {
      await mount.inject({ ops: ["chown", "setxattr"], error, path: "d1/*" });
      const { body } = await prepare(mount.path);
      expect(body.state).toBe("failed");
      expect(body.failures[0].code).toBe(error);
      await mount.clear();
      await expectServing();
    }
    expect((await prepare(mount.path)).body.state).toBe("done");
    expect(notPreparedFor(mount.backing, 2000)).toEqual([]);
  });

  it.each(["getattr", "statfs", "getxattr", "fsync", "readdir", "chown", "removexattr"])(
    "keeps serving while %s hangs",
    async (op) => {
      const { mount, prepare, expectServing } = await setUp();
      await mount.inject({ ops: [op], error: "hang" });
      const stuck = prepare(mount.path);
      await mount.untilHanging();
      await expectServing().finally(mount.clear);
      expect((await stuck).body.state).toBe("done");
      unmount(mount.path);
    },
  );

  it("refuses a job that has nowhere to keep its mark, and keeps serving", async () => {
    const stateDir = mountTmpfs(scratch(), undefined, "size=64k");
    const { mount, prepare, expectServing } = await setUp({ config: { stateDir }, xattrs: false });
    shell(stateDir, "cat /dev/zero > filler 2>/dev/null || true");
    expect(JSON.stringify((await prepare(mount.path)).body)).toMatch(/ENOSPC|no space/i);
    expect(shell(mount.backing, "find . -gid 2000")).toBe("");
    await expectServing();
    shell(stateDir, "rm filler");
    expect((await prepare(mount.path)).body).toMatchObject({ state: "done", mark: "state-dir" });
  });

  it("answers clearly with too few descriptors, and recovers with no leak", async () => {
    const { daemon, mount, prepare, expectServing } = await setUp();
    const limit = (soft) => run("prlimit", `--pid=${daemon.pid}`, `--nofile=${soft}:`);
    const descriptors = () => resourcesOf(daemon.pid).descriptors;
    const idle = descriptors();
    // A connection closes a moment after its answer.
    const untilIdle = () => expect.poll(descriptors, { timeout: 10_000 }).toBeLessThanOrEqual(idle);
    await expectServing();
    let refused = 0;
    for (let spare = 2; spare < 10; spare++) {
      await untilIdle();
      limit(idle + spare);
      const { status, body } = await prepare(mount.path);
      if (["done", "skipped"].includes(body.state)) {
        expect(notPreparedFor(mount.backing, 2000)).toEqual([]);
      } else {
        refused++;
        expect([200, 429]).toContain(status);
        expect(JSON.stringify(body)).toMatch(/EMFILE|open files|descriptors/i);
      }
    }
    expect(refused).toBeGreaterThan(0);
    limit(1024);
    await expectServing();
    await untilIdle();
    unmount(mount.path);
  });
});
