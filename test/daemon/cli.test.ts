import { mkdirSync, statSync, symlinkSync, writeFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import { callDaemon } from "../../src/platform/client/http.ts";
import { runCli, startCli } from "../support/cli.ts";
import type { Daemon, Json } from "../support/daemon.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountTmpfs, unmount } from "../support/mounts.ts";
import { describeWith, fuse, program, useScratch } from "../support/needs.ts";
import { notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { until } from "../support/run.ts";
import { daemonIn, heldTree, labelA, slowTree, smallTree, untilWorking } from "./setup.ts";

describeWith([fuse, program("unshare", "setpriv")], "the CLI with a daemon", () => {
  const scratch = useScratch();
  let daemon: Daemon;
  const remote = (...args: (string | number)[]) => [...args, "--socket", daemon.socket];
  const jobOn = (path: string, isReady = (_: Json) => true) =>
    until("the job is listed", async () =>
      (await daemon.call("GET", "/v1/jobs")).body.jobs.find((job: Json) => job.path === path && isReady(job)),
    );
  const doctor = async (args: string[], prefix?: string[]) => {
    const { status, json } = await runCli(["doctor", "--json", ...args], {
      stateDir: daemon.stateDir,
      prefix,
    });
    return { status, ...Object.fromEntries(json.checks.map((check: Json) => [check.name, check])) };
  };
  beforeAll(async () => {
    daemon = await daemonIn(scratch(), { threads: 2 });
  });

  it("prints the same results by either route", async () => {
    const [here, there] = [smallTree(scratch()).path, smallTree(scratch()).path];
    const wishes = ["--group", 2000, "--label", labelA];
    const essence = ({ status, json: { id, path, seconds, differences, ...rest } }: Json) => ({
      status,
      ...rest,
    });
    for (const [command, ...flags] of [
      ["check", ...wishes],
      ["prepare", ...wishes],
      ["prepare", ...wishes],
      ["usage"],
    ]) {
      const local = await runCli([command, here, ...flags, "--json"]);
      expect(essence(await runCli(remote(command, there, ...flags, "--json")))).toEqual(essence(local));
    }
    expect(notPreparedFor(there, 2000)).toEqual([]);
  });

  it("prints a long job's result in the same form as a short one's", async () => {
    const tree = await heldTree(scratch());
    const long = startCli(remote("prepare", tree.path, "--group", 2000, "--json"));
    await jobOn(tree.path, ({ seconds }) => seconds > 1);
    await tree.clear();
    const short = await runCli(remote("prepare", smallTree(scratch()).path, "--group", 2000, "--json"));
    expect(Object.keys((await long.finished).json)).toEqual(Object.keys(short.json));
  });

  it("resolves a relative path as the kernel does, also .. after a symlink", async () => {
    const { path } = smallTree(scratch());
    expect(
      (await runCli(remote("prepare", basename(path), "--group", 1), { cwd: dirname(path) })).status,
    ).toBe(0);
    expect(notPreparedFor(path, 1)).toEqual([]);

    const cwd = scratch().dir();
    mkdirSync(join(cwd, "d1"));
    symlinkSync(join(path, "d0"), join(cwd, "link"));
    await runCli(remote("prepare", "link/../d1", "--group", 2), { cwd });
    expect([statSync(join(path, "d1")).gid, statSync(join(cwd, "d1")).gid]).toEqual([2, 0]);
  });

  it.each([
    ["prepare", "", "--group=2000"],
    ["prepare", "/d0", "--group=2000"],
    ["usage", "", "--method=walk"],
  ])("refuses %s of PATH%s from a mount namespace that sees something else", async (command, below, flag) => {
    const { path } = smallTree(scratch());
    const before = snapshot(path);
    const prefix = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', path];
    const { status, stderr } = await runCli(remote(command, path + below, flag), { prefix });
    expect({ status, stderr }).toEqual({ status: 2, stderr: expect.stringContaining("mount namespace") });
    expect(touchedBetween(before, snapshot(path))).toEqual([]);
  });

  it("lists and cancels jobs", async () => {
    const tree = await slowTree(scratch());
    const waiting = startCli(remote("prepare", tree.path, "--group", 2000, "--json"));
    const { id } = await jobOn(tree.path, ({ changed }) => changed > 0);
    expect((await runCli(remote("jobs"))).stdout).toMatch(
      new RegExp(`^${id} +prepare +running .* ${tree.path}$`, "m"),
    );
    expect(await runCli(remote("cancel", id))).toMatchObject({
      status: 0,
      stdout: expect.stringContaining("Cancelled"),
    });
    unmount(tree.path);
    expect((await doctor([tree.backing, "--config", daemon.configFile])).mark.status).toBe("warn");
    const { status, json } = await waiting.finished;
    expect([status, json.state]).toEqual([75, "cancelled"]);
    expect((await runCli(remote("cancel", "nonesuch"))).status).toBe(2);
  });

  it("cancels on SIGINT only when the last caller leaves", async () => {
    const tree = await slowTree(scratch());
    const [first, second] = [1, 2].map(() => startCli(remote("prepare", tree.path, "--group", 2000)));
    const { id } = await jobOn(tree.path, ({ joins }) => joins === 1);
    await untilWorking(daemon, id);
    first.child.kill("SIGINT");
    expect((await first.finished).status).toBe(130);
    // A cancelled walk would end after the calls that each thread has in flight.
    const { changed, threads } = (await daemon.call("GET", `/v1/jobs/${id}`)).body;
    await jobOn(tree.path, (job) => job.state === "running" && job.changed > changed + threads);
    second.child.kill("SIGINT");
    expect((await second.finished).status).toBe(130);
    expect((await daemon.call("GET", `/v1/jobs/${id}`)).body.state).toBe("cancelled");
  });

  it("exits 75 when the daemon is away or dies", async () => {
    const doomed = await daemonIn(scratch(), { threads: 1 });
    const tree = await slowTree(scratch());
    const waiting = startCli(["prepare", tree.path, "--group", 1, "--socket", doomed.socket]);
    await until("it walks", async () => (await tree.stats()).calls.chown);
    await doomed.kill("SIGKILL");
    expect((await waiting.finished).status).toBe(75);
    const away = await runCli(["jobs", "--json"], { env: { VOLREADY_SOCKET: doomed.socket } });
    expect([away.status, away.json.error.code]).toEqual([75, "unavailable"]);
  });

  it("gives up on a daemon that is stuck", async () => {
    const stuck = await daemonIn(scratch());
    process.kill(stuck.pid, "SIGSTOP");
    const answer = callDaemon(stuck.socket, "GET", "/healthz", { patienceSeconds: 0.2 });
    await expect(answer.finally(() => process.kill(stuck.pid, "SIGCONT"))).rejects.toMatchObject({
      code: "unavailable",
      message: expect.stringContaining("silent"),
    });
  });

  it("doctor finds the daemon through its config, and reads a volume without changing it", async () => {
    const path = mountTmpfs(scratch());
    const before = snapshot(path);
    expect(await doctor([path, "--config", daemon.configFile])).toMatchObject({
      status: 0,
      kernel: { status: "ok" },
      statx: { status: "ok" },
      privileges: { status: "ok" },
      config: { status: "ok" },
      daemon: { status: "ok" },
      filesystem: { detail: expect.stringContaining("tmpfs") },
      labels: { status: "ok" },
      mark: { status: "ok" },
      quota: { status: "note", remedy: expect.stringContaining("XFS") },
      "allowed-paths": { status: "ok" },
    });
    expect(touchedBetween(before, snapshot(path))).toEqual([]);
  });

  it("doctor gives a remedy for each thing that is wrong", async () => {
    const config = join(scratch().dir(), "bad.yaml");
    writeFileSync(config, "\nthreadz: 1");
    const args = [`${config}.missing`, "--config", config, "--socket", `${config}.sock`];
    const remedy = expect.any(String);
    expect(await doctor(args, ["setpriv", "--bounding-set=-chown"])).toMatchObject({
      status: 1,
      privileges: { status: "warn", detail: expect.stringContaining("CAP_CHOWN"), remedy },
      config: { status: "fail", detail: expect.stringContaining("line 2: threadz"), remedy },
      daemon: { status: "warn", remedy },
      path: { status: "fail", remedy },
    });
  });

  it("doctor sees a read-only volume, and one that holds no labels or mark", async () => {
    const readOnly = mountTmpfs(scratch(), undefined, "ro");
    expect((await doctor([readOnly, "--config", daemon.configFile])).filesystem.status).toBe("warn");
    const bare = await mountFuse(scratch(), { xattrs: false });
    expect(await doctor([bare.path, "--config", daemon.configFile])).toMatchObject({
      labels: { status: "note" },
      mark: { status: "note" },
    });
  });
});
