import { mkdirSync, statSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import type { Daemon } from "../support/daemon.ts";
import { describeWith, program, root, useScratch } from "../support/needs.ts";
import { du, labelOf, notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { until } from "../support/run.ts";
import { curl, daemonIn, finishedLine, labelA, rawConnection, smallTree } from "./setup.ts";

describeWith([root, program("curl", "getfattr")], "the API, through curl", () => {
  const scratch = useScratch();
  let daemon: Daemon;
  const post = (route: string, body: unknown) => curl(daemon, route, "-d", JSON.stringify(body));
  beforeAll(async () => {
    daemon = await daemonIn(scratch());
  });

  it("prepares a tree, then skips it", async () => {
    const { path, entries } = smallTree(scratch());
    const first = await post("/v1/prepare", { path, group: 2000, label: labelA });
    expect(first).toMatchObject({
      status: 200,
      body: { path, state: "done", scanned: entries, changed: entries },
    });
    expect(notPreparedFor(path, 2000)).toEqual([]);
    expect(labelOf(join(path, "d1/f1"))).toBe(`${labelA}\0`);

    const second = await post("/v1/prepare", { path, group: 2000, label: labelA });
    expect(second.body).toMatchObject({ state: "skipped", changed: 0, label: { reason: "root-matches" } });
    const read = await curl(daemon, `/v1/jobs/${first.body.id}`);
    expect(read).toMatchObject({ status: 200, body: { ...first.body, kind: "prepare" } });
  });

  it("checks and measures without writing", async () => {
    const { path, entries } = smallTree(scratch());
    writeFileSync(join(path, "data"), Buffer.alloc(100_000, 1));
    const before = snapshot(path);
    expect((await post("/v1/check", { path, group: 2000 })).body.differing).toBe(entries + 1);
    expect((await curl(daemon, `/v1/usage?path=${path}&method=walk`)).body).toMatchObject(du(path));
    expect(touchedBetween(before, snapshot(path))).toEqual([]);
  });

  it("tracks in the same request", async () => {
    const { path } = smallTree(scratch());
    expect((await post("/v1/prepare", { path, group: 2000, track: true })).body.state).toBe("done");
    expect(notPreparedFor(path, 2000)).toEqual([]);
    expect((await curl(daemon, "/v1/volumes")).body.volumes).toMatchObject([{ path }]);
  });

  it("logs one line a job, with who asked, and keeps a hostile name to that line", async () => {
    const path = join(scratch().dir(), 'a\n{"msg":"forged"}\u009b31m');
    mkdirSync(path);
    const { body } = await daemon.call("POST", "/v1/prepare", { path, group: 2000 });
    const line = await finishedLine(daemon, body.id);
    expect(line).toMatchObject({
      caller: { pid: process.pid, uid: 0 },
      wishes: { group: 2000 },
      outcome: "done",
    });
    expect(line.path).toContain("a\\x0a{");
    expect(daemon.stderr()).not.toContain("\u009b");
    expect(daemon.logs().filter(({ id }) => id === body.id)).toHaveLength(1);
  });

  it.each([
    [{}, "path"],
    [{ path: "TREE" }, "group"],
    [{ path: "TREE", group: 1, recursive: true }, "recursive"],
    [{ path: "TREE", group: -1 }, "group"],
    [{ path: "TREE", label: "nonsense" }, "label"],
    [{ path: "TREE", group: 1, exclude: ["../x"] }, "exclude"],
    [{ path: "relative", group: 1 }, "absolute"],
    [[], "object"],
  ])("refuses the body %j", async (body, cause) => {
    const { path } = smallTree(scratch());
    const answer = await curl(daemon, "/v1/prepare", "-d", JSON.stringify(body).replace("TREE", path));
    expect(answer).toMatchObject({ status: 400, body: { error: { code: "invalid-request" } } });
    expect(answer.body.error.message).toContain(cause);
    expect(statSync(path).gid).toBe(0);
  });

  it.each([
    ["/v1/prepare", ["-d", "{"], 400, "not JSON"],
    ["/v1/prepare", ["-X", "POST"], 400, "must be an object"],
    ["/v1/jobs?verbose=1", [], 400, "verbose"],
    ["/v1/jobs/x?wait=soon", [], 400, "wait"],
    ["/v1/jobs/x?wait=-1", [], 400, "wait"],
    ["/v1/jobs/%zz", [], 400, "url"],
    ["/v1/jobs", ["-H", "volready-inode: x"], 400, "DEV:INO"],
    ["/v1/usage", [], 400, "path"],
    ["/v1/jobs/x", [], 404, "no job"],
    ["/v1/jobs/x", ["-X", "DELETE", "-H", "content-type: application/json"], 404, "no job"],
    ["/v2/prepare", [], 404, "no route"],
  ])("refuses %s %j", async (route, args, status, cause) => {
    const answer = await curl(daemon, route, ...args);
    expect(answer.status).toBe(status);
    expect(answer.body.error.message).toContain(cause);
  });

  it("keeps to allowedPaths, whose fixed prefix alone may hold symlinks", async () => {
    const [real, outside] = [scratch().dir(), smallTree(scratch()).path];
    const link = `${real}.link`;
    symlinkSync(real, link);
    mkdirSync(join(real, "pod/volume"), { recursive: true });
    symlinkSync(outside, join(real, "escape"));
    symlinkSync(outside, join(real, "pod/last"));
    const strict = await daemonIn(scratch(), { allowedPaths: [`${link}/*/*`] });
    const before = snapshot(outside);
    const statusOf = async (path: string) =>
      (await strict.call("POST", "/v1/prepare", { path, group: 2000 })).status;

    expect(await statusOf(`${link}/pod/volume`)).toBe(200);
    expect(await statusOf(`${link}/pod/missing`)).toBe(404);
    expect([400, 403]).toContain(await statusOf(`${link}/pod/last`));
    for (const path of [
      outside,
      `${link}/pod`,
      `${link}/escape/d0`,
      `${link}/pod/last/d0`,
      `${link}/pod/..`,
    ]) {
      expect([path, await statusOf(path)]).toEqual([path, 403]);
      expect((await strict.call("GET", `/v1/usage?path=${path}`)).status).toBe(403);
    }
    expect(touchedBetween(before, snapshot(outside))).toEqual([]);
  });

  it("refuses a path that is itself a symlink, even where a pattern names it in full", async () => {
    const { path: target } = smallTree(scratch());
    const link = `${target}.link`;
    symlinkSync(target, link);
    const exact = await daemonIn(scratch(), { allowedPaths: [link] });
    const before = snapshot(target);
    const answer = await exact.call("POST", "/v1/prepare", { path: link, group: 2000 });
    expect(answer.status).toBe(400);
    expect(answer.body.error.message).toContain(`a symlink to "${target}"`);
    expect(touchedBetween(before, snapshot(target))).toEqual([]);
  });

  it("describes every route, with the schemas that check it", async () => {
    const { openapi, paths } = (await curl(daemon, "/openapi.json")).body;
    expect(openapi).toBe("3.1.0");
    expect(
      Object.entries(paths)
        .map(([path, item]) => `${Object.keys(item as object).sort()} ${path}`)
        .sort(),
    ).toEqual([
      "delete,get /v1/jobs/{id}",
      "delete,get,post /v1/volumes",
      "get /healthz",
      "get /metrics",
      "get /openapi.json",
      "get /readyz",
      "get /v1/events",
      "get /v1/idmap",
      "get /v1/jobs",
      "get /v1/usage",
      "post /v1/check",
      "post /v1/hook-problems",
      "post /v1/prepare",
      "post /v1/reload",
    ]);
    const { requestBody, parameters } = paths["/v1/prepare"].post;
    expect(requestBody.content["application/json"].schema).toMatchObject({
      required: ["path"],
      additionalProperties: false,
      properties: { modes: { enum: ["kubelet", "kubelet-read-only", "keep-private", "keep"] } },
    });
    expect(parameters).toMatchObject([
      { name: "wait", in: "query", required: false, schema: { type: "number" } },
    ]);
  });

  it("refuses connections past the limit, and serves again once some close", async () => {
    const tight = await daemonIn(scratch(), { limits: { connections: 2 } });
    const held = [1, 2].map(() => rawConnection(tight.socket, "GET /v1/events HTTP/1.1\r\nhost: x\r\n\r\n"));
    await until("both are served", () => held.every(({ received }) => received().includes("connected")));
    expect(await curl(tight, "/v1/jobs")).toMatchObject({ status: 429, body: { error: { code: "busy" } } });
    held[0].socket.destroy();
    await until("there is room", async () => (await curl(tight, "/v1/jobs")).status === 200);
    held[1].socket.destroy();
  });
});
