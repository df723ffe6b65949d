// What each release leaves on a node and on its volumes, opened by this checkout.
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, describe, expect, it, onTestFinished } from "vitest";
import { hasHistory, type ReleasedCommit, releasedBuild, releasedCommits } from "../packages/released.ts";
import { runCli, startCli } from "../support/cli.ts";
import { startDaemon } from "../support/daemon.ts";
import { labelA } from "../support/engine.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountBind, mountDisk, remountDisk } from "../support/mounts.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { du, markOf, notPreparedFor } from "../support/oracle.ts";
import { run, shell, until } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";

const needs = [hasHistory, disk("xfs"), disk("ext4"), fuse, program("getfattr", "setpriv")];

for (const commit of releasedCommits)
  describeWith(needs, `state that ${commit} wrote`, () => stateOf(commit));

function stateOf(commit: ReleasedCommit): void {
  const scratch = useScratch();
  let released: string;
  beforeAll(async () => {
    released = join(await releasedBuild(commit), "dist/cli.cjs");
  });

  /** The release is killed on its way from group 2000 to 3000. The root still matches 2000, so only a mark tells. */
  async function interrupt(path, stateDir, prefix = []) {
    const options = { program: released, stateDir, prefix };
    fillTree(path, 2, 200);
    expect((await runCli(["prepare", path, "--group", 2000], options)).status).toBe(0);
    const flags = ["--group", 3000, "--modes", "keep", "--max-calls-per-second", 50];
    const walk = startCli(["prepare", path, ...flags], options);
    await until("an entry has the new group", () => shell(path, "find . -gid 3000 -print -quit"));
    walk.child.kill("SIGKILL");
    await walk.finished;
    expect(shell(path, "stat -c %g:%a .")).toBe("2000:2775\n");
  }

  async function expectMended(path, stateDir) {
    const prepare = async () =>
      (await runCli(["prepare", path, "--group", 2000, "--json"], { stateDir })).json;
    expect((await prepare()).state).toBe("done");
    expect(notPreparedFor(path, 2000)).toEqual([]);
    expect((await prepare()).state).toBe("skipped");
  }

  describe.each(["xfs", "ext4"])("on %s", (type) => {
    it("a mark on the root prevents a skip, until a walk removes it", async () => {
      const [root, stateDir] = [mountDisk(scratch(), type), scratch().dir()];
      await interrupt(root, stateDir);
      expect(markOf(root)).toMatch(/^v[13]:ownership,group/);
      await expectMended(root, stateDir);
      expect(markOf(root)).toBeUndefined();
    });

    it("a record in pending/ prevents a skip after a remount, until a walk removes it", async () => {
      const [root, stateDir] = [mountDisk(scratch(), type), scratch().dir()];
      await interrupt(root, stateDir, ["setpriv", "--bounding-set=-sys_admin"]);
      const [record, ...others] = readdirSync(join(stateDir, "pending"));
      expect([markOf(root), record, others]).toEqual([undefined, expect.stringMatching(/\.json$/), []]);
      remountDisk(root);
      await expectMended(root, stateDir);
      expect(readdirSync(join(stateDir, "pending"))).not.toContain(record);
    });
  });

  it("a record in pending/ of a network filesystem prevents a skip through a bind mount", async () => {
    const [{ path }, stateDir] = [await mountFuse(scratch(), { xattrs: false }), scratch().dir()];
    await interrupt(path, stateDir);
    expect(readdirSync(join(stateDir, "pending"))).toHaveLength(1);
    await expectMended(mountBind(path, scratch().dir()), stateDir);
  });

  it("a finished tree is skipped", async () => {
    const [root, stateDir] = [mountDisk(scratch(), "xfs"), scratch().dir()];
    fillTree(root, 1, 1);
    const args = ["prepare", root, "--group", 2000, "--label", labelA, "--json"];
    expect((await runCli(args, { program: released, stateDir })).json.state).toBe("done");
    expect((await runCli(args, { stateDir })).json.state).toBe("skipped");
  });

  it("volumes.json gives the same volumes, with their names and every path", async () => {
    const [filesystem, home] = [mountDisk(scratch(), "xfs"), scratch().dir()];
    const [named, shared] = [scratch().dir(filesystem), scratch().dir(filesystem)];
    const alias = mountBind(shared, scratch().dir(filesystem));
    fillTree(named, 2, 3);
    const config = { allowedPaths: [`${filesystem}/*`], quota: { scanIntervalSeconds: 0.1 } };
    const measured = (daemon) =>
      until("both volumes are measured", async () => {
        const { volumes } = (await daemon.call("GET", "/v1/volumes")).body;
        if (!volumes.every(({ inodes }) => inodes)) return undefined;
        return volumes.map(({ measuredAt, ageSeconds, reason, ...lasting }) => lasting);
      });

    const before = await startDaemon(config, { home, program: released });
    onTestFinished(() => before.stop());
    for (const body of [{ path: named, name: "db" }, { path: alias }, { path: shared }]) {
      expect((await before.call("POST", "/v1/volumes", body)).status).toBe(200);
    }
    await before.kill("SIGKILL");
    const again = await startDaemon(config, { home, program: released });
    onTestFinished(() => again.stop());
    const volumes = await measured(again);
    expect(volumes).toMatchObject([{ path: named, name: "db", ...du(named) }, { path: alias }]);
    await again.kill("SIGKILL");

    const after = await startDaemon(config, { home });
    onTestFinished(() => after.stop());
    expect(await measured(after)).toMatchObject(volumes);
    run("umount", "--lazy", alias);
    const paths = async () => (await measured(after)).map(({ path }) => path);
    await expect.poll(paths, { timeout: 60_000 }).toEqual([named, shared]);
  });

  it("a volumes.json of many volumes gives them all, after the release was killed", async () => {
    const [filesystem, home] = [mountDisk(scratch(), "xfs"), scratch().dir()];
    const config = { allowedPaths: [`${filesystem}/*`] };
    const paths = Array.from({ length: 40 }, () => scratch().dir(filesystem));
    const before = await startDaemon(config, { home, program: released });
    onTestFinished(() => before.stop());
    for (const path of paths) await before.call("POST", "/v1/volumes", { path });
    await before.call("DELETE", `/v1/volumes?path=${paths.shift()}`);
    await before.kill("SIGKILL");

    const after = await startDaemon(config, { home });
    onTestFinished(() => after.stop());
    const { volumes } = (await after.call("GET", "/v1/volumes")).body;
    expect(volumes.map(({ path }) => path).sort()).toEqual(paths.sort());
  });
}
