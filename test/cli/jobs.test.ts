import { beforeAll, describe, expect, it } from "vitest";
import { describeJob, jobTable } from "../../src/tools/cli/text/jobs.ts";
import { curl, daemonIn, heldTree, slowTree, smallTree } from "../daemon/setup.ts";
import { runCli, startCli } from "../support/cli.ts";
import type { Daemon } from "../support/daemon.ts";
import { describeWith, fuse, program, useScratch } from "../support/needs.ts";
import { run, until } from "../support/run.ts";

describeWith([fuse, program("curl")], "looking at jobs", () => {
  const scratch = useScratch();
  let daemon: Daemon;
  const remote = (...args) => [...args, "--socket", daemon.socket];
  const submit = async (path) =>
    (await daemon.call("POST", "/v1/prepare?wait=0", { path, group: 2000 })).body.id;
  beforeAll(async () => {
    daemon = await daemonIn(scratch(), { threads: 2 });
  });

  it("shows and cancels a job by the start of its ID, if that is unique", async () => {
    const { path } = await slowTree(scratch());
    const id = await submit(path);
    // Of 17 IDs, two start with the same hex digit.
    const others = await Promise.all(Array.from({ length: 17 }, () => submit(smallTree(scratch()).path)));
    const shared = others.map((other) => other[0]).find((digit, at, all) => all.indexOf(digit) < at);
    expect(await runCli(remote("cancel", shared))).toMatchObject({
      status: 2,
      stderr: expect.stringContaining("jobs start with"),
    });
    expect((await runCli(remote("jobs", id.slice(0, 8)))).stdout).toMatch(
      new RegExp(`State: +running.*Path: +${path}`, "s"),
    );
    expect((await runCli(remote("cancel", id.slice(0, 8), "--json"))).json).toMatchObject({
      id,
      state: "cancelled",
    });
  });

  it("says why a job is walking while it still is", async () => {
    const tree = await heldTree(scratch());
    await submit(tree.path);
    await tree.untilHanging();
    expect((await runCli(remote("jobs"))).stdout).toContain(
      `${tree.path}\n    walking, as the root had another group`,
    );
    await tree.clear();
  });

  it("watches one job to its end, with a line for each change", async () => {
    const tree = await heldTree(scratch());
    const id = await submit(tree.path);
    const watcher = startCli(remote("jobs", id, "--watch"));
    await until("it is shown", () => watcher.output.stdout.includes(`${id} prepare running`));
    await tree.clear();
    const { status, stdout } = await watcher.finished;
    expect([status, stdout.trim().split("\n").at(-1)]).toEqual([
      0,
      expect.stringMatching(/prepare done .*: walked, as the root/),
    ]);
  });

  it("stops watching once its reader has gone", async () => {
    const watcher = startCli(remote("jobs", "--watch", "--json"));
    watcher.child.stdout.destroy();
    await submit(smallTree(scratch()).path);
    expect(await watcher.finished).toMatchObject({ status: 0, stderr: "" });
  });

  it.each([
    ["GET", "/v1/prepare", "POST"],
    ["PUT", "/v1/jobs/x?wait=1", "GET, HEAD, DELETE"],
    ["POST", "/healthz", "GET, HEAD"],
  ])("answers %s %s with 405 and Allow", (method, route, allowed) => {
    const answer = run(
      "curl",
      "-si",
      "--noproxy",
      "*",
      "--unix-socket",
      daemon.socket,
      "-X",
      method,
      `http://localhost${route}`,
    );
    expect(answer).toMatch(new RegExp(`^HTTP/1.1 405 .*allow: ${allowed}\r.*"invalid-request"`, "s"));
  });

  it("suggests the near route and the near field", async () => {
    expect((await curl(daemon, "/v1/job")).body.error.message).toContain("did you mean /v1/jobs?");
    const { body } = await daemon.call("POST", "/v1/prepare", { path: "/x", root_only: true });
    expect(body.error.message).toBe("root_only: unknown key; did you mean rootOnly?");
  });
});

describe("a pod's job", () => {
  const job = {
    id: "3f9a1c2e-0000-4000-8000-000000000000",
    kind: "prepare",
    state: "running",
    step: "walking",
    path: "/target",
    caller: { door: "csi" },
    pod: { namespace: "shop", name: "postgres-0", claim: "data-postgres-0" },
    scanned: 1_050_000,
    seconds: 95,
    expected: 2_500_000,
    shareDone: 0.42,
    secondsLeft: 131,
    strategy: "walked",
    whyNotFaster: "interrupted",
    warnings: [],
  };

  it("names the pod, the claim, the cause and the time left, in 80 columns", () => {
    for (const text of [jobTable([job], true), describeJob(job)]) {
      expect(text.split("\n").filter((line) => line.length > 80)).toEqual([]);
      for (const part of [
        "shop/postgres-0",
        "data-postgres-0",
        "42% done, about 2 min left",
        "walk was interrupted",
      ]) {
        expect(text.replace(/\s+/g, " ")).toContain(part);
      }
    }
  });
});
