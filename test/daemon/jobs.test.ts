import { symlinkSync } from "node:fs";
import { join } from "node:path";
import { afterEach, beforeEach, expect, it } from "vitest";
import { type Daemon, type Json, metricValue } from "../support/daemon.ts";
import { mountFuse } from "../support/fuse.ts";
import { unmount } from "../support/mounts.ts";
import { describeWith, fuse } from "../support/needs.ts";
import { labelOf, markOf, notPreparedFor } from "../support/oracle.ts";
import { until } from "../support/run.ts";
import { Scratch } from "../support/scratch.ts";
import {
  daemonIn,
  finishedLine,
  heldTree,
  labelA,
  labelB,
  openFilesOf,
  postText,
  rawConnection,
  resourcesOf,
  slowTree,
  smallTree,
  untilWorking,
} from "./setup.ts";

const prepare = (daemon: Daemon, body: Json, query = "") => daemon.call("POST", `/v1/prepare${query}`, body);

describeWith([fuse], "jobs", () => {
  let scratch: Scratch;
  beforeEach(() => {
    scratch = new Scratch();
  });
  afterEach(() => scratch.dispose());

  it("walks once for a caller that gives up and asks again ten times", async () => {
    const daemon = await daemonIn(scratch);
    const tree = await heldTree(scratch);
    const request = { path: tree.path, group: 2000 };
    const first = await prepare(daemon, request, "?wait=0.05");
    expect(first).toMatchObject({ status: 202, body: { state: "running" } });
    const { id } = first.body;
    for (let retry = 1; retry <= 10; retry++) {
      const { socket } = rawConnection(daemon.socket, postText("/v1/prepare", request));
      await until("it joined", async () => (await daemon.call("GET", `/v1/jobs/${id}`)).body.joins === retry);
      socket.destroy();
    }
    const respelt = { path: `${tree.path}/./`, group: "2000", policy: "OnRootMismatch" };
    expect((await prepare(daemon, respelt, "?wait=0")).body.id).toBe(id);

    await tree.clear();
    expect((await daemon.call("GET", `/v1/jobs/${id}?wait=60`)).body.state).toBe("done");
    expect(notPreparedFor(tree.backing, 2000)).toEqual([]);
    expect((await tree.stats()).calls.chown).toBe(tree.entries);
    expect(metricValue(await daemon.metrics(), "volready_jobs_total")).toBe(1);
  });

  it("refuses a second label for one tree, and a conflicting job on its parent or child", async () => {
    const daemon = await daemonIn(scratch);
    const tree = await heldTree(scratch);
    const { id } = (await prepare(daemon, { path: join(tree.path, "d1"), label: labelA }, "?wait=0")).body;
    await tree.untilHanging();
    for (const below of ["d1", ".", "d1/f2"]) {
      const other = await prepare(daemon, { path: join(tree.path, below), label: labelB });
      expect(other).toMatchObject({ status: 409, body: { error: { code: "conflict" } } });
      expect(other.body.error.message).toContain(id);
    }
    expect((await prepare(daemon, { path: join(tree.path, "d2"), label: labelB })).body.state).toBe("done");

    await tree.clear();
    expect((await daemon.call("GET", `/v1/jobs/${id}?wait=60`)).body.state).toBe("done");
    expect(labelOf(join(tree.backing, "d1/f2"))).toBe(`${labelA}\0`);
  });

  it("frees the mount on cancel, and leaves the root marked", async () => {
    const daemon = await daemonIn(scratch, { threads: 2 });
    const tree = await slowTree(scratch);
    const { id } = (await prepare(daemon, { path: tree.path, group: 2000 }, "?wait=0")).body;
    await untilWorking(daemon, id);
    expect(() => unmount(tree.path)).toThrow("busy");

    const cancelled = await daemon.call("DELETE", `/v1/jobs/${id}?wait=60`);
    expect(cancelled).toMatchObject({
      status: 200,
      body: { state: "cancelled", ownership: { action: "incomplete" } },
    });
    unmount(tree.path);
    expect(markOf(tree.backing)).toBeDefined();
  });

  it("queues a request behind a cancelled job, and does not join it", async () => {
    const daemon = await daemonIn(scratch, { limits: { queue: 1 } });
    const tree = await heldTree(scratch);
    const request = { path: tree.path, group: 2000 };
    const first = (await prepare(daemon, request, "?wait=0")).body;
    await tree.untilHanging();
    expect((await daemon.call("DELETE", `/v1/jobs/${first.id}?wait=0`)).status).toBe(202);

    const second = (await prepare(daemon, request, "?wait=0")).body;
    expect(second.id).not.toBe(first.id);
    await until(
      "it is queued",
      async () => (await daemon.call("GET", `/v1/jobs/${second.id}`)).body.step === "queued",
    );
    expect((await prepare(daemon, { ...request, group: 3000 })).body.error.message).toContain("limits.queue");
    await tree.clear();
    expect((await daemon.call("GET", `/v1/jobs/${second.id}?wait=60`)).body.state).toBe("done");
    expect(notPreparedFor(tree.backing, 2000)).toEqual([]);
  });

  it("serves other volumes beside a hung walk, and refuses only walks past the limit", async () => {
    const daemon = await daemonIn(scratch, { limits: { walks: 2 } });
    const [small, other] = [smallTree(scratch).path, smallTree(scratch).path];
    const hang = async () => {
      const tree = await heldTree(scratch);
      await prepare(daemon, { path: tree.path, group: 2000 }, "?wait=0");
      await tree.untilHanging();
    };
    await hang();
    expect((await prepare(daemon, { path: small, group: 2000 })).body.state).toBe("done");
    await hang();
    expect((await prepare(daemon, { path: small, group: 2000 })).body.state).toBe("skipped");
    expect(await prepare(daemon, { path: other, group: 2000 })).toMatchObject({ status: 429 });
    expect(markOf(other)).toBeUndefined();
    expect(metricValue(await daemon.metrics(), "volready_jobs_in_flight")).toBe(2);
  });

  it("bounds the opens stuck on a dead mount, and recovers with it", async () => {
    // As where kubelet's directory is a symlink, so that no spelling names the mount.
    const link = join(scratch.dir(), "link");
    symlinkSync(scratch.path, link);
    const linked = (path: string) => path.replace(scratch.path, link);
    const daemon = await daemonIn(scratch, { allowedPaths: [`${link}/*`] });
    const dead = await mountFuse(scratch, { cacheSeconds: 0 });
    const healthy = linked(smallTree(scratch).path);
    await dead.inject({ ops: ["lookup", "getattr", "statfs"], error: "hang" });
    scratch.defer(() => dead.clear());
    const before = resourcesOf(daemon.pid);

    const stuck = Array.from({ length: 100 }, (_, n) =>
      n % 2
        ? prepare(daemon, { path: `${linked(dead.path)}/v${n}`, group: 1 })
        : daemon.call("GET", `/v1/usage?path=${linked(dead.path)}/v${n}`),
    );
    await dead.untilHanging();
    expect((await prepare(daemon, { path: healthy, group: 2000 })).body.state).toBe("done");
    for (const { body } of await Promise.all(stuck)) expect(body.error.message).toContain("hung");
    expect(metricValue(await daemon.metrics(), "volready_stuck_opens")).toBe(8);
    expect(resourcesOf(daemon.pid).threads).toBeLessThan(before.threads + 20);
    expect((await prepare(daemon, { path: healthy, group: 2000 })).body.state).toBe("skipped");

    await dead.clear();
    await until(
      "no open is stuck",
      async () => metricValue(await daemon.metrics(), "volready_stuck_opens") === 0,
    );
    expect((await prepare(daemon, { path: linked(dead.path), group: 2000 })).body.state).toBe("done");
  });

  it("stops a usage walk whose caller has gone", async () => {
    const daemon = await daemonIn(scratch, { threads: 1 });
    const tree = await slowTree(scratch);
    const { socket } = rawConnection(
      daemon.socket,
      `GET /v1/usage?path=${tree.path} HTTP/1.1\r\nhost: x\r\n\r\n`,
    );
    await until("it walks", async () => (await tree.stats()).calls.readdir);
    socket.destroy();
    await until(
      "it lets go",
      () => !openFilesOf(daemon.pid).some((file) => file.startsWith(tree.path)),
      20_000,
    );
    unmount(tree.path);
  });

  it("streams a job's start, progress and end", async () => {
    const daemon = await daemonIn(scratch);
    const tree = await heldTree(scratch);
    const stream = rawConnection(daemon.socket, "GET /v1/events HTTP/1.0\r\n\r\n");
    await until("it is subscribed", () => stream.received().includes("text/event-stream"));
    const events = () =>
      [...stream.received().matchAll(/event: (.*)\ndata: (.*)\n\n/g)].map(([, type, data]) => ({
        type,
        ...JSON.parse(data),
      }));

    const { id } = (await prepare(daemon, { path: tree.path, group: 2000 }, "?wait=0")).body;
    await until("progress comes", () =>
      events().some(({ type, changed }) => type === "job-progress" && changed > 0),
    );
    await tree.clear();
    await until("the end comes", () => events().at(-1).type === "job-finished");
    expect(events()[0]).toMatchObject({ type: "job-started", id });
    expect(events().at(-1)).toMatchObject({ id, state: "done", changed: tree.entries });
    expect(metricValue(await daemon.metrics(), "volready_entries_changed_total")).toBe(tree.entries);
  });

  it("keeps a bounded history, in which skips evict no walk", async () => {
    const daemon = await daemonIn(scratch, { limits: { history: 2 } });
    const { path } = smallTree(scratch);
    const ids: string[] = [];
    for (let n = 0; n < 6; n++) ids.push((await prepare(daemon, { path, group: 2000 })).body.id);
    const { jobs } = (await daemon.call("GET", "/v1/jobs")).body;
    expect(jobs.map(({ id }: Json) => id)).toEqual([ids[0], ids[4], ids[5]]);
    expect((await daemon.call("GET", `/v1/jobs/${ids[1]}`)).status).toBe(404);
  });

  it("answers waiting callers on SIGTERM, and the next daemon finishes the tree", async () => {
    const daemon = await daemonIn(scratch, { threads: 2 });
    const tree = await slowTree(scratch);
    const request = { path: tree.path, group: 2000 };
    const waiting = prepare(daemon, request);
    const { id } = await until(
      "it is listed",
      async () => (await daemon.call("GET", "/v1/jobs")).body.jobs[0],
    );
    await untilWorking(daemon, id);

    expect(await daemon.kill("SIGTERM")).toEqual({ code: 0, signal: null });
    expect((await waiting).body).toMatchObject({
      state: "cancelled",
      cause: expect.stringContaining("stopping"),
    });
    expect((await finishedLine(daemon, id)).outcome).toBe("cancelled");
    expect(markOf(tree.backing)).toBeDefined();

    const next = await daemonIn(scratch);
    expect((await prepare(next, { ...request, path: tree.backing })).body.state).toBe("done");
    expect(notPreparedFor(tree.backing, 2000)).toEqual([]);
    expect(markOf(tree.backing)).toBeUndefined();
  });
});
