// Storage that stops answering must harm only its own volumes. Each test has a daemon and a server of its own,
// and they run side by side, because each must sit out the daemon's patience.
import { mkdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { it } from "vitest";
import { startRig } from "../csi/rig.ts";
import { daemonIn, resourcesOf, smallTree } from "../daemon/setup.ts";
import { metricValue } from "../support/daemon.ts";
import { type FuseOp, mountFuse } from "../support/fuse.ts";
import { describeWith, fuse } from "../support/needs.ts";
import { notPreparedFor } from "../support/oracle.ts";
import { until } from "../support/run.ts";
import { withScratch } from "../support/scratch.ts";
import { fillTree } from "../support/trees.ts";

const everyRead: FuseOp[] = ["lookup", "getattr", "statfs", "readdir", "getxattr"];
const eager = { scanIntervalSeconds: 0.1, walkIntervalSeconds: 0.2, walkSharePercent: 50 };
const stuckIn = async (daemon) => metricValue(await daemon.metrics(), "volready_stuck_opens");
const volumesOf = async (daemon) => (await daemon.call("GET", "/v1/volumes")).body.volumes;
const times = (count, make) => Promise.all(Array.from({ length: count }, (_, at) => make(at)));

async function hang(scratch, mount, ops = everyRead) {
  await mount.inject({ ops, error: "hang" });
  scratch.defer(() => mount.clear());
}

async function publishTracked(scratch, quota = {}) {
  const mount = await mountFuse(scratch, { cacheSeconds: 0 });
  fillTree(mount.backing, 2, 2);
  const rig = await startRig(scratch, { track: true }, { quota });
  const volume = rig.volume(mount.path);
  await volume.publish();
  await until("it is measured", async () => (await volumesOf(rig.daemon))[0]?.inodes);
  return { mount, rig, volume };
}

describeWith([fuse], "a mount that hangs", () => {
  it.concurrent("holds only two of many statistics calls, which are counted as stuck", ({ expect }) =>
    withScratch(async (scratch) => {
      const { mount, rig, volume } = await publishTracked(scratch, { scanIntervalSeconds: 3600 });
      // With no figures from the driver, the proxy asks the filesystem for its capacity.
      rig.driver.handlers.stats = undefined;
      await hang(scratch, mount);
      const before = resourcesOf(rig.daemon.pid).threads;

      for (const { code, message } of await times(60, () => volume.stats())) {
        expect([code, message.usage[1].used]).toEqual(["OK", 7]);
      }
      expect(await stuckIn(rig.daemon)).toBe(2);
      expect(resourcesOf(rig.daemon.pid).threads).toBeLessThan(before + 10);
      const healthy = smallTree(scratch).path;
      expect((await rig.volume(healthy).publish()).code).toBe("OK");
      expect(notPreparedFor(healthy, 2000)).toEqual([]);

      await mount.clear();
      await until("none is stuck", async () => (await stuckIn(rig.daemon)) === 0);
    }));

  it.concurrent("holds only eight of many requests to untrack, which are counted as stuck", ({ expect }) =>
    withScratch(async (scratch) => {
      const mount = await mountFuse(scratch, { cacheSeconds: 0 });
      const daemon = await daemonIn(scratch);
      await hang(scratch, mount);
      const before = resourcesOf(daemon.pid).threads;

      const answers = await times(60, (at) => daemon.call("DELETE", `/v1/volumes?path=${mount.path}/v${at}`));
      for (const { body } of answers) expect(body.error.message).toContain("hung");
      expect(await stuckIn(daemon)).toBe(8);
      expect(resourcesOf(daemon.pid).threads).toBeLessThan(before + 20);
      expect((await daemon.call("POST", "/v1/volumes", { path: scratch.dir() })).status).toBe(200);
    }));

  it.concurrent.for([
    ["its root", everyRead],
    ["its walk", ["readdir"]],
  ])("lets the driver unmount a tracked volume while a call on %s hangs", ([, ops], { expect }) =>
    withScratch(async (scratch) => {
      const { mount, rig, volume } = await publishTracked(scratch, eager);
      await hang(scratch, mount, ops);
      await mount.untilHanging();

      expect(await volume.unpublish()).toMatchObject({ code: "OK" });
      expect([volume.mountOptions(), await volumesOf(rig.daemon)]).toEqual([[], []]);
      expect((await mount.stats()).hanging).toBeGreaterThan(0);
    }),
  );

  it("leaves healthy volumes their walks after 128 on it were cancelled", ({ expect }) =>
    withScratch(async (scratch) => {
      const mount = await mountFuse(scratch);
      const daemon = await daemonIn(scratch);
      const prepare = (path, query = "") => daemon.call("POST", `/v1/prepare${query}`, { path, group: 2000 });
      const paths = await times(128, (at) => {
        mkdirSync(join(mount.backing, `v${at}`));
        return join(mount.path, `v${at}`);
      });
      await hang(scratch, mount, ["readdir"]);
      const jobs = await Promise.all(paths.map((path) => prepare(path, "?wait=0")));
      await mount.untilHanging(128);
      const healthy = smallTree(scratch).path;
      expect((await prepare(healthy)).body.error.message).toContain("limits.walks");

      await Promise.all(jobs.map(({ body }) => daemon.call("DELETE", `/v1/jobs/${body.id}?wait=0`)));
      expect((await prepare(healthy)).body.state).toBe("done");
      expect(notPreparedFor(healthy, 2000)).toEqual([]);
      expect((await mount.stats()).hanging).toBe(128);
    }));

  it.concurrent("under a discover pattern stops neither discovery nor SIGTERM", ({ expect }) =>
    withScratch(async (scratch) => {
      const pods = scratch.dir();
      const mount = await mountFuse(scratch, { point: scratch.dir(pods), cacheSeconds: 0 });
      const daemon = await daemonIn(scratch, { discover: [`${pods}/*/volumes/*`], quota: eager });
      await hang(scratch, mount);
      await mount.untilHanging();

      const path = join(pods, "healthy/volumes/cache");
      mkdirSync(path, { recursive: true });
      await until("it is discovered", async () => (await volumesOf(daemon))[0]?.path === path);
      expect([1, 2]).toContain(await stuckIn(daemon));

      // No signal ends a thread whose FUSE call the server has taken, so the process cannot be reaped yet.
      const exit = daemon.kill("SIGTERM");
      await until("it has exited", () =>
        /State:\sZ/.test(readFileSync(`/proc/${daemon.pid}/status`, "utf8")),
      );
      await mount.clear();
      expect(await exit).toEqual({ code: 0, signal: null });
    }));
});
