import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import fc from "fast-check";
import { expect, it } from "vitest";
import { type Daemon, type Json, metricValue } from "../support/daemon.ts";
import { mountTmpfs, unmount } from "../support/mounts.ts";
import { describeWith, mounts, program, useScratch } from "../support/needs.ts";
import { du, markOf, notPreparedFor } from "../support/oracle.ts";
import { sized, until } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";
import { daemonIn, postText, rawConnection, resourcesOf, smallTree } from "./setup.ts";

const clients = 64;
const volumeCount = sized(40, 200);
const requests = sized(1000, 10_000);
const groups = [2000, 3000];

const stepArbitrary = fc.record({
  action: fc.constantFrom("prepare", "prepare", "prepare", "check", "usage", "cancel", "drop"),
  volume: fc.nat(volumeCount - 1),
  group: fc.constantFrom(...groups),
});

interface Volume {
  path: string;
  entries: number;
  usage: { bytes: number; inodes: number };
}

/** Takes one step, checks its answer, and says how it ended. */
async function take(
  daemon: Daemon,
  { action, group }: Json,
  { path, entries, usage }: Volume,
): Promise<string> {
  if (action === "usage") {
    expect((await daemon.call("GET", `/v1/usage?path=${path}&method=walk`)).body).toMatchObject({
      path,
      ...usage,
    });
    return "measured";
  }
  if (action === "check") {
    // Neither group is this one, whatever other clients do meanwhile.
    const { body } = await daemon.call("POST", "/v1/check", { path, group: 4000 });
    expect(body).toMatchObject({ path, scanned: entries, differing: entries, changed: 0 });
    return "checked";
  }
  if (action === "drop") {
    const { socket } = rawConnection(daemon.socket, postText("/v1/prepare", { path, group }));
    await once(socket, "connect");
    await sleep(1);
    socket.destroy();
    return "dropped";
  }
  let answer = await daemon.call("POST", `/v1/prepare${action === "cancel" ? "?wait=0" : ""}`, {
    path,
    group,
  });
  if (answer.status === 202) answer = await daemon.call("DELETE", `/v1/jobs/${answer.body.id}?wait=120`);
  const { status, body } = answer;
  if (status === 409 || body.refusal === "conflict") return "conflict";
  expect(answer).toMatchObject({ status: 200, body: { path, failed: 0 } });
  const expected: Json = { done: { scanned: entries }, skipped: { changed: 0 }, cancelled: {} };
  expect(Object.keys(expected)).toContain(body.state);
  expect(body).toMatchObject(expected[body.state]);
  return body.state;
}

describeWith([mounts, program("prlimit")], "under load", () => {
  const scratch = useScratch();

  it(`answers ${requests} requests from ${clients} clients rightly, and gives back what it took`, async () => {
    const disk = mountTmpfs(scratch());
    const volumes: Volume[] = Array.from({ length: volumeCount }, (_, n) => {
      const path = scratch().dir(disk);
      return { path, entries: fillTree(path, 1 + (n % 5), n % 10 === 0 ? 400 : 10), usage: du(path) };
    });
    // Paced, so that the larger walks last long enough to be cancelled and joined.
    const daemon = await daemonIn(scratch(), { maxCallsPerSecond: 3000 });
    const outcomes = new Set<string>();
    const storm = async () => {
      const steps = fc.sample(stepArbitrary, { seed: 6, numRuns: requests, unbiased: true }).values();
      const client = async () => {
        for (const step of steps) outcomes.add(await take(daemon, step, volumes[step.volume]));
      };
      // On a busy machine every cancel above may come too late, so one more client tries until its own lands.
      let tries = 0;
      const cancel = () => take(daemon, { action: "cancel", group: groups[tries++ % 2] }, volumes[0]);
      const canceller = until("a cancel lands", async () => (await cancel()) === "cancelled", 240_000);
      await Promise.all([canceller, ...Array.from({ length: clients }, client)]);
      await until(
        "all jobs end",
        async () => metricValue(await daemon.metrics(), "volready_jobs_in_flight") === 0,
      );
    };

    // libuv opens its spare descriptor and starts its threads at first use.
    await daemon.call("POST", "/v1/prepare", { path: smallTree(scratch()).path, group: 1 });
    const fresh = resourcesOf(daemon.pid);
    await storm();
    expect([...outcomes]).toEqual(
      expect.arrayContaining(["checked", "done", "dropped", "measured", "skipped"]),
    );

    // A tree that was left half-changed must not skip now.
    for (const { path } of volumes) {
      const { body } = await daemon.call("POST", "/v1/prepare", { path, group: groups[0] });
      expect(body.state).toMatch(/done|skipped/);
      expect([notPreparedFor(path, groups[0]), markOf(path)]).toEqual([[], undefined]);
    }
    await expect
      .poll(() => resourcesOf(daemon.pid).descriptors, { timeout: 60_000 })
      .toBeLessThanOrEqual(fresh.descriptors);
    await expect
      .poll(() => resourcesOf(daemon.pid).threads, { timeout: 60_000 })
      .toBeLessThanOrEqual(fresh.threads);
    await expect
      .poll(() => resourcesOf(daemon.pid).megabytes, { timeout: 120_000 })
      .toBeLessThan(fresh.megabytes + 20);
    expect(daemon.logs().filter(({ level }) => level === "error")).toEqual([]);
    unmount(disk);
  });

  it("refuses oversized, deeply nested and slow requests under a memory cap", async () => {
    const daemon = await daemonIn(scratch(), {}, { env: { NODE_OPTIONS: "--max-old-space-size=64" } });
    const head = (headers: string) =>
      `POST /v1/prepare HTTP/1.1\r\nhost: x\r\nconnection: close\r\n${headers}\r\n\r\n`;
    const whole = (body: string) => head(`content-length: ${body.length}`) + body;
    const nested = "[".repeat(100_000) + "]".repeat(100_000);
    const cases: [string, string, RegExp][] = [
      ["declared huge", head("content-length: 10000000000"), /^HTTP\/1.1 413.*too-large/s],
      [
        "chunked past the limit",
        `${head("transfer-encoding: chunked")}fffffff\r\n${"x".repeat(262_200)}`,
        /^HTTP\/1.1 413/,
      ],
      ["huge headers", head(`x: ${"x".repeat(20_000)}`), /^HTTP\/1.1 413/],
      ["nested", whole(`{"path":"/x","exclude":${nested}}`), /^HTTP\/1.1 400.*exclude/s],
      ["wide", whole(`{"path":"/x","exclude":[${"0,".repeat(120_000)}0]}`), /^HTTP\/1.1 400/],
      ["silent", "", /within 5 s/],
      ["slow headers", "POST /v1/prepare HTTP/1.1\r\nho", /within 5 s/],
      ["slow body", `${head("content-length: 100")}{`, /within 5 s/],
      ["not HTTP", "\x16\x03\x01 hello\r\n\r\n", /^HTTP\/1.1 400/],
    ];
    const sent = cases.flatMap(([name, text, expected]) =>
      Array.from({ length: sized(6, 40) }, async () => {
        expect({ name, answer: await rawConnection(daemon.socket, text).closed }).toEqual({
          name,
          answer: expect.stringMatching(expected),
        });
      }),
    );
    await Promise.all(sent);
    const { path } = smallTree(scratch());
    expect((await daemon.call("POST", "/v1/prepare", { path, group: 2000 })).body.state).toBe("done");
    expect(resourcesOf(daemon.pid).peakMegabytes).toBeLessThan(200);
  });

  it("keeps serving after it ran out of descriptors", async () => {
    const daemon = await daemonIn(scratch(), {}, { wrapper: ["prlimit", "--nofile=64"] });
    const hogs = Array.from({ length: 80 }, () =>
      rawConnection(daemon.socket, "GET /v1/events HTTP/1.0\r\n\r\n"),
    );
    await Promise.race(hogs.map(({ closed }) => closed));
    for (const { socket } of hogs) socket.destroy();
    await until("they are gone", () => resourcesOf(daemon.pid).descriptors < 32);
    const { path } = smallTree(scratch());
    expect((await daemon.call("POST", "/v1/prepare", { path, group: 2000 })).body.state).toBe("done");
  });
});
