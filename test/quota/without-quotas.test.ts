// The real daemon on filesystems that have no project quotas, where volumes are walked.
import { mkdirSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { expect, it, onTestFinished } from "vitest";
import { runCli } from "../support/cli.ts";
import { metricValue, startDaemon } from "../support/daemon.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountBind, mountDisk, mountTmpfs, unmount } from "../support/mounts.ts";
import { describeWith, disk, fuse, mounts, useScratch } from "../support/needs.ts";
import { du, notPreparedFor } from "../support/oracle.ts";
import { run, shell, sized, until } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";

const scratch = useScratch();
const eager = { scanIntervalSeconds: 0.1, walkIntervalSeconds: 0.2, walkSharePercent: 50 };

async function start({ quota = {}, ...config } = {}, home = scratch().dir()) {
  const daemon = await startDaemon(
    { allowedPaths: [scratch().path], quota: { ...eager, ...quota }, ...config },
    { home },
  );
  onTestFinished(() => daemon.stop());
  const list = async () => (await daemon.call("GET", "/v1/volumes")).body.volumes;
  return {
    ...daemon,
    list,
    cli: (...args) => runCli([...args, "--socket", daemon.socket]),
    track: (path, more = {}) => daemon.call("POST", "/v1/volumes", { path, ...more }),
    untrack: (path) => daemon.call("DELETE", `/v1/volumes?${new URLSearchParams({ path })}`),
    volumeWhere: (path, test) =>
      until(`${path} is as wanted`, async () =>
        (await list()).find((each) => each.path === path && test(each)),
      ),
  };
}
const volumeOn = (filesystem = mountTmpfs(scratch())) => scratch().dir(filesystem);

describeWith([mounts], "tracking without project quotas", () => {
  it("walks, says why, follows changes, and agrees with du", async () => {
    const daemon = await start();
    const path = volumeOn();
    fillTree(path, 3, 5);
    const tracked = await daemon.cli("track", path, "--name", "db");
    expect(tracked).toMatchObject({
      status: 0,
      stdout: expect.stringMatching(/by walking.*tmpfs has no project quotas/),
    });
    expect(await daemon.volumeWhere(path, (each) => each.inodes)).toMatchObject({
      ...du(path),
      name: "db",
      method: "walk",
    });

    writeFileSync(join(path, "more"), Buffer.alloc(1 << 20));
    await daemon.volumeWhere(path, ({ bytes }) => bytes === du(path).bytes);
    const metrics = await daemon.metrics();
    expect(metricValue(metrics, "volready_volume_used_bytes", { path, name: "db" })).toBe(du(path).bytes);
    expect(metricValue(metrics, "volready_volume_used_inodes", { path })).toBe(du(path).inodes);
    expect(metrics).toMatch(/^volready_volume_usage_age_seconds\{.*method="walk"/m);
    expect((await daemon.cli("volumes")).stdout).toMatch(/^db +active +walk +1.0 MiB +20 /m);

    expect((await daemon.cli("untrack", path)).status).toBe(0);
    expect(await daemon.metrics()).not.toContain(path);
    expect((await daemon.untrack(path)).status).toBe(404);
  });

  it("refuses bad requests, and records none of them", async () => {
    const daemon = await start({ quota: { maxVolumes: 2 } });
    const parent = volumeOn();
    shell(parent, "mkdir -p volume/inner volume2 other alias; touch file; ln -s other link");
    mountBind(join(parent, "volume/inner"), join(parent, "alias"));
    await daemon.track(join(parent, "volume"));
    const refusalOf = async (name, more = {}) => {
      const { status, body } = await daemon.track(join(parent, name), more);
      return `${status} ${body.error?.message}`;
    };
    expect(await refusalOf("volume/inner")).toMatch(/^400 .*is inside the tracked volume/);
    expect(await refusalOf("alias")).toMatch(/^400 .*is inside the tracked volume/);
    expect(await refusalOf(".")).toMatch(/^400 .*holds the tracked volume/);
    expect(await refusalOf("other", { limitBytes: "1Gi" })).toMatch(/^422 cannot enforce a limit/);
    expect(await refusalOf("volume", { limitInodes: 5 })).toMatch(/^422 cannot enforce a limit/);
    expect(await refusalOf("other", { limitBytes: "10GB" })).toMatch(/^400 .*not a size/);
    expect(await refusalOf("other", { limitInodes: -1 })).toMatch(/^400 .*limitInodes/);
    expect(await refusalOf("file")).toMatch(/^400 .*not a directory/);
    expect(await refusalOf("link")).toMatch(/^400 .*symlink/);
    expect(await refusalOf("missing")).toMatch(/^404/);
    expect((await daemon.cli("track", parent, "--limit-inodes", "1e3")).status).toBe(2);
    expect((await daemon.track(join(parent, "volume2"))).status).toBe(200);
    expect(await refusalOf("other")).toMatch(/^429 .*maxVolumes/);
    expect((await daemon.list()).map(({ path }) => path)).toEqual([
      join(parent, "volume"),
      join(parent, "volume2"),
    ]);
  });

  it("knows one directory under two paths as one volume, even when asked at once", async () => {
    const daemon = await start();
    const path = volumeOn();
    const alias = mountBind(path, scratch().dir());
    const answers = await Promise.all([path, alias, path, `${path}/`].map((each) => daemon.track(each)));
    expect(answers.map(({ status }) => status)).toEqual([200, 200, 200, 200]);
    expect(await daemon.list()).toHaveLength(1);
  });

  it("tracks in a prepare, but not in one that is refused", async () => {
    const daemon = await start();
    const path = volumeOn();
    fillTree(path, 2, 2);
    expect((await daemon.cli("prepare", path, "--label", "nonsense", "--track")).status).toBe(2);
    expect(await daemon.list()).toEqual([]);
    const { json } = await daemon.cli("prepare", path, "--group", 2000, "--track", "--json");
    expect(json).toMatchObject({ state: "done", warnings: [expect.stringContaining("tracked by walking")] });
    expect(notPreparedFor(path, 2000)).toEqual([]);
    expect(await daemon.list()).toMatchObject([{ path, state: "active" }]);
  });

  it("discovers emptyDirs as they come, and releases them as they go", async () => {
    const pods = join(mountTmpfs(scratch()), "pods");
    const daemon = await start({ discover: [`${pods}/*/volumes/kubernetes.io~empty-dir/*`] });
    const emptyDirs = join(pods, "uid-1/volumes/kubernetes.io~empty-dir");
    const [cache, memory] = [join(emptyDirs, "cache"), join(emptyDirs, "memory")];
    for (const path of [cache, memory]) mkdirSync(path, { recursive: true });
    symlinkSync(scratch().dir(), join(emptyDirs, "link"));
    await daemon.volumeWhere(cache, ({ inodes }) => inodes === 1);
    await daemon.volumeWhere(memory, ({ inodes }) => inodes === 1);

    // kubelet mounts a memory-backed emptyDir over the directory that it has just made.
    mountTmpfs(scratch(), memory);
    writeFileSync(join(memory, "file"), "x");
    await daemon.volumeWhere(memory, ({ inodes }) => inodes === 2);
    const labels = { pod_uid: "uid-1", name: "memory" };
    expect(metricValue(await daemon.metrics(), "volready_volume_used_inodes", labels)).toBe(2);
    expect((await daemon.list()).map(({ name }) => name)).not.toContain("link");

    run("umount", "--lazy", memory);
    rmSync(join(pods, "uid-1"), { recursive: true });
    await until("both are released", async () => (await daemon.list()).length === 0);
  });

  it("keeps a hostile name as text in metrics and listings", async () => {
    const daemon = await start();
    const path = join(volumeOn(), 'a\n"b":\x1b[2J');
    mkdirSync(path);
    await daemon.track(path, { name: "x\ny" });
    await until("it is measured", async () => (await daemon.list())[0].inodes);
    expect(await daemon.metrics()).toContain(String.raw`a\\x0a\"b\":\\x1b[2J",name="x\\x0ay"`);
    expect((await daemon.cli("volumes")).stdout.trimEnd().split("\n")).toHaveLength(2);
    expect((await daemon.untrack(path)).status).toBe(200);
  });

  it("with 200 volumes, a scrape starts no walk and walks keep to their share", async () => {
    const first = await start({ quota: { walkIntervalSeconds: 3600, walkSharePercent: 100 } });
    const filesystem = mountTmpfs(scratch());
    for (let count = 0; count < 200; count++) {
      const path = volumeOn(filesystem);
      fillTree(path, 1, 20);
      await first.track(path);
    }
    const walksOf = async (daemon) => metricValue(await daemon.metrics(), "volready_volume_walks_total");
    await until("all are walked", async () => (await walksOf(first)) === 200);
    for (let scrape = 0; scrape < 30; scrape++) expect(await walksOf(first)).toBe(200);
    expect(metricValue(await first.metrics(), "volready_volume_used_inodes")).toBe(200 * 22);
    await first.stop();

    const startedAt = performance.now();
    const second = await start({ quota: { walkIntervalSeconds: 0.1, walkSharePercent: 5 } }, first.home);
    await until("the walks are under way", async () => (await walksOf(second)) >= 5);
    await sleep(2000);
    const spent = metricValue(await second.metrics(), "volready_volume_walk_seconds_total");
    // The last walk's rest is still to come. Once another has ended, it is over.
    const walks = await walksOf(second);
    await until("one more has ended", async () => (await walksOf(second)) > walks);
    expect(spent / ((performance.now() - startedAt) / 1000)).toBeLessThanOrEqual(0.05);
  });

  it("names quota.mode: off as the reason for a walk and for a refusal", async () => {
    const daemon = await start({ quota: { mode: "off" } });
    const path = volumeOn();
    expect((await daemon.track(path)).body.reason).toContain("quota.mode is off");
    const refused = await daemon.cli("usage", path, "--method", "quota");
    expect(refused).toMatchObject({ status: 2, stderr: expect.stringContaining("quota.mode is off") });
  });

  it("lets a retry join a prepare that tracks, which then outlives its first caller", async () => {
    const daemon = await start({ maxCallsPerSecond: 20 });
    const path = volumeOn();
    fillTree(path, 10, 100);
    const ask = async () =>
      (await daemon.call("POST", "/v1/prepare?wait=0", { path, group: 2000, track: true })).body.id;
    const id = await ask();
    expect(await ask()).toBe(id);
    const leave = async () => (await daemon.call("DELETE", `/v1/jobs/${id}?unlessJoined=true`)).body.state;
    expect([await leave(), await leave()]).toEqual(["running", "cancelled"]);
  });

  it("refuses to start with quota.mode: require", async () => {
    const allowedPaths = [`${mountTmpfs(scratch())}/not/yet/*`];
    await expect(start({ allowedPaths, quota: { mode: "require" } })).rejects.toThrow(
      /exited with 2:.*require.*tmpfs has no/s,
    );
  });
});

describeWith([mounts], "the record of volumes", () => {
  it.each([
    ["cut short", '{"version":1,"volumes":[{"pa', /damaged/],
    ["empty", "", /damaged/],
    ["of the wrong shape", '{"version":1,"volumes":[{"paths":[]}]}', /volumes\.0\.paths/],
    ["from a newer release", '{"version":4}', /newer volready/],
  ])("is refused and left alone when %s", async (_, text, cause) => {
    const stateDir = scratch().dir();
    writeFileSync(join(stateDir, "volumes.json"), text);
    const failure = await start({ stateDir }).catch((error) => error.message);
    expect(failure).toMatch(/exited with 2:.*volumes\.json/s);
    expect(failure).toMatch(cause);
    expect(readFileSync(join(stateDir, "volumes.json"), "utf8")).toBe(text);
  });

  it("survives a full state directory, and the daemon keeps serving", async () => {
    const stateDir = mountTmpfs(scratch(), undefined, "size=64k");
    const daemon = await start({ stateDir });
    const [kept, late] = [volumeOn(), volumeOn()];
    await daemon.track(kept);
    const record = readFileSync(join(stateDir, "volumes.json"), "utf8");
    shell(stateDir, "cat /dev/zero > filler || true");

    for (const { status, body } of [await daemon.track(late), await daemon.untrack(kept)]) {
      expect([status, body.error.message]).toEqual([503, expect.stringMatching(/ENOSPC.*make room/)]);
    }
    expect(readFileSync(join(stateDir, "volumes.json"), "utf8")).toBe(record);
    expect(await daemon.list()).toMatchObject([{ path: kept }]);
    expect((await daemon.call("POST", "/v1/prepare", { path: late, group: 2000 })).body.state).toBe("done");

    await daemon.kill("SIGKILL");
    const again = await start({ stateDir }, daemon.home);
    expect(await again.list()).toMatchObject([{ path: kept, state: "active" }]);
    rmSync(join(stateDir, "filler"));
    expect((await again.track(late)).status).toBe(200);
  });
});

for (const type of ["xfs", "ext4"] as const) {
  describeWith([disk(type)], `the record and a disk of ${type}`, () => {
    it("keeps an unmounted volume, and lets go of one that was deleted or made anew", async () => {
      const point = mountDisk(scratch(), type);
      const [kept, deleted, remade] = [volumeOn(point), volumeOn(point), volumeOn(point)];
      const first = await start();
      for (const path of [kept, deleted, remade]) await first.track(path);
      await first.kill("SIGKILL");
      shell(point, `rmdir ${deleted} ${remade}; mkdir ${remade}`);
      unmount(point);
      // This takes the loop device, so the disk returns with another device number.
      mountDisk(scratch(), "ext4");

      const second = await start({}, first.home);
      expect((await second.list()).map(({ state }) => state)).toEqual([
        "unmounted",
        "unmounted",
        "unmounted",
      ]);
      run("mount", "-o", "loop", `${point}.img`, point);
      await until("two are released", async () => (await second.list()).length === 1);
      expect(await second.volumeWhere(kept, ({ inodes }) => inodes)).toMatchObject({
        state: "active",
        ...du(kept),
      });
      expect((await second.untrack(deleted)).body.state).toBe("released");
    });
  });
}

describeWith([disk("xfs")], "a whole filesystem", () => {
  it("is tracked by its own counters, so that reflinks count once", async () => {
    const path = mountDisk(scratch(), "xfs");
    shell(path, "head -c 16M /dev/zero > 0; for copy in {1..15}; do cp --reflink 0 $copy; done; sync -f .");
    const used = Number(shell(path, "df -B1 --output=used . | tail -1"));
    expect(du(path).bytes).toBeGreaterThan(used);
    const daemon = await start();
    expect((await daemon.track(path)).body).toMatchObject({ method: "statfs", bytes: used });
    expect((await daemon.cli("usage", path, "--json")).json).toMatchObject({ method: "statfs", bytes: used });
  });
});

describeWith([fuse], "many tracked volumes", () => {
  it("cost writes in proportion, are not opened by a scan, and all outlast a kill", async () => {
    const count = sized(300, 1000);
    const mount = await mountFuse(scratch(), { cacheSeconds: 3600 });
    const config = { quota: { walkIntervalSeconds: 3600, walkSharePercent: 100 } };
    const daemon = await start(config, volumeOn());
    const written = () => Number(/^wchar: (\d+)/m.exec(readFileSync(`/proc/${daemon.pid}/io`, "utf8"))[1]);
    const paths = Array.from({ length: count }, () => volumeOn(mount.path));
    for (const path of paths) await daemon.track(path);
    // With a rewrite of the record for each, the average would be 50 kB or more.
    expect(written() / count).toBeLessThan(5000);

    await until("all are measured", async () => (await daemon.list()).every(({ inodes }) => inodes));
    const scanFindsOneGone = async () => {
      const path = paths.pop();
      rmSync(path, { recursive: true });
      await until("it is released", async () => !(await daemon.list()).some((each) => each.path === path));
    };
    for (let scan = 0; scan < 2; scan++) await scanFindsOneGone();
    await mount.resetStats();
    for (let scan = 0; scan < 2; scan++) await scanFindsOneGone();
    expect((await mount.stats()).calls.all).toBeLessThan(count);

    await daemon.kill("SIGKILL");
    expect((await (await start(config, daemon.home)).list()).map(({ path }) => path)).toEqual(paths);
  });
});

describeWith([fuse], "a tracked volume whose mount hangs", () => {
  it("holds up neither scrapes nor the tracking of others", async () => {
    const hung = await mountFuse(scratch(), { backing: scratch().dir() });
    const daemon = await start();
    await daemon.track(hung.path);
    await daemon.volumeWhere(hung.path, ({ inodes }) => inodes);
    await hung.inject({ ops: ["statfs", "getattr", "readdir"], error: "hang" });
    try {
      await hung.untilHanging();
      const path = volumeOn();
      expect((await daemon.track(path)).status).toBe(200);
      await daemon.volumeWhere(path, ({ inodes }) => inodes);
      expect(await daemon.metrics()).toContain(path);
      rmSync(path, { recursive: true });
      await until("the other is released", async () => (await daemon.list()).length === 1);
    } finally {
      await hung.clear();
    }
  });
});
