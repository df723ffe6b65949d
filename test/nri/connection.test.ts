// The NRI plugin's connection, against a runtime that is absent, or sends what it should not.

import { statSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { beforeAll, describe, expect, it } from "vitest";
import { FrameReader } from "../../src/adapters/nri/frames.ts";
import { runCli } from "../support/cli.ts";
import { metricValue, startDaemon } from "../support/daemon.ts";
import { underMemoryLimit } from "../support/memory-limit.ts";
import { describeWith, root, useScratch } from "../support/needs.ts";
import { until } from "../support/run.ts";
import { type Rig, startRig } from "./rig.ts";
import { outerFrame, Runtime, requestBody, ttrpcFrame, words } from "./runtime.ts";

const scratch = useScratch();
const call = (method: string, payload: Buffer) =>
  outerFrame(1, ttrpcFrame(1, 1, requestBody(method, payload)));

it("reads the same frames however the two layers are cut", () => {
  const cut = (bytes: Buffer, size: number) =>
    Array.from({ length: Math.ceil(bytes.length / size) }, (_, at) =>
      bytes.subarray(at * size, (at + 1) * size),
    );
  const size = fc.integer({ min: 1, max: 40 });
  const property = fc.property(
    fc.array(fc.uint8Array({ maxLength: 50 })),
    size,
    size,
    (bodies, inner, outer) => {
      const stream = Buffer.concat(bodies.map((body, at) => ttrpcFrame(at, 1, Buffer.from(body))));
      const wire = Buffer.concat(cut(stream, inner).map((piece) => outerFrame(1, piece)));
      const reader = new FrameReader();
      expect(cut(wire, outer).flatMap((chunk) => [...reader.push(chunk)])).toEqual(
        bodies.map((body, stream) => ({ connection: 1, stream, type: 1, body: Buffer.from(body) })),
      );
    },
  );
  fc.assert(property, { seed: 22 });
});

it("works without the socket, has doctor say how to turn NRI on, and connects once it is there", async () => {
  const runtime = new Runtime(join(scratch().dir(), "nri.sock"));
  const kubernetes = { kubeconfig: join(scratch().path, "none") };
  const daemon = await startDaemon({ nri: { socket: runtime.path, emptyDir: true }, kubernetes });
  scratch().defer(() => daemon.stop());
  scratch().defer(() => runtime.close());
  const finding = async () =>
    (await runCli(["doctor", "--json", "--config", daemon.configFile])).json.checks.find(
      ({ name }) => name === "nri",
    );
  const connected = async () => metricValue(await daemon.metrics(), "volready_nri_connected");

  expect((await daemon.call("GET", "/readyz")).status).toBe(200);
  expect(await finding()).toMatchObject({
    status: "warn",
    remedy: expect.stringContaining("disable = false"),
  });
  expect(await connected()).toBe(0);
  await runtime.listen();
  await runtime.connected();
  expect([await connected(), (await finding()).status]).toEqual([1, "ok"]);
  expect(daemon.logs().filter(({ cause }) => cause?.includes("does not exist"))).toHaveLength(1);
});

describeWith([root], "a runtime with an enormous list", () => {
  it("costs the daemon under 512 MiB for 1,100 pods with 250 KB of annotations each", async () => {
    const rig = await startRig(scratch(), {}, { wrapper: underMemoryLimit(scratch(), 512) });
    const large = { large: "x".repeat(250_000) };
    const many = Object.fromEntries(Array.from({ length: 50_000 }, (_, at) => [at.toString(36), ""]));
    const podsOf = (part: number) =>
      Array.from({ length: 10 }, (_, at) => ({
        id: `${part}-${at}`,
        uid: `${part}-${at}`,
        annotations: part === 0 && at < 5 ? many : large,
      }));
    rig.runtime.listing = () =>
      Array.from({ length: 110 }, (_, part) => ({ pods: podsOf(part), containers: [] }));
    rig.runtime.pieceBytes = 4 << 20;
    rig.runtime.close();
    await rig.runtime.listen();
    await rig.runtime.connected(2);
    const claim = rig.claim();
    await rig.pod([claim]).start();
    expect(statSync(claim.path).gid).toBe(2000);
    expect(rig.daemon.logs().filter(({ pods }) => pods === 1100)).toHaveLength(1);
    await rig.daemon.stop();
  });
});

describe("a connected plugin", () => {
  let rig: Rig;
  beforeAll(async () => {
    rig = await startRig(scratch());
  });

  it.each([
    ["an oversized outer frame", words(1, 2 ** 32 - 1), /exceeds the limit of 4 MiB/],
    ["an oversized message", outerFrame(1, Buffer.concat([words(5 << 20, 1), Buffer.from([1, 0])])), /4 MiB/],
    ["an unknown connection", outerFrame(9, Buffer.alloc(4)), /unknown connection 9/],
    ["an unknown type of frame", outerFrame(1, ttrpcFrame(1, 7, Buffer.alloc(0))), /unexpected type 7/],
    [
      "a request that is no protobuf",
      outerFrame(1, ttrpcFrame(1, 1, Buffer.alloc(9, 255))),
      /no valid Request/,
    ],
    [
      "a pod's event that is cut short",
      call("StateChange", Buffer.from([18, 50, 10])),
      /no valid StateChange/,
    ],
    [
      "two million empty pods",
      call("Synchronize", Buffer.alloc(4e6, Buffer.from([10, 0]))),
      /too many fields/,
    ],
    ["groups nested without end", call("CreateContainer", Buffer.alloc(1e6, 123)), /no valid PodCall/],
  ])("logs %s, and connects anew", async (_, bytes, cause) => {
    const [before, lines] = [rig.runtime.registrations, rig.daemon.logs().length];
    rig.runtime.write(bytes);
    await rig.runtime.connected(before + 1);
    const warning = await until("it is logged", () =>
      rig.daemon
        .logs()
        .slice(lines)
        .find((line) => line.cause),
    );
    expect(warning).toMatchObject({ level: "warn", cause: expect.stringMatching(cause) });
    expect(await rig.pod([]).create()).toEqual({ code: 0 });
  });

  it("answers no pod's event with an error, even one without a pod, and logs no environment", async () => {
    for (const event of [0, 1, 2, 3, 99])
      expect(await rig.runtime.call("StateChange", { event })).toEqual({ code: 0 });
    for (const method of [
      "RunPodSandbox",
      "StopPodSandbox",
      "RemovePodSandbox",
      "CreateContainer",
      "Shutdown",
    ]) {
      expect(await rig.runtime.call(method, {})).toEqual({ code: 0 });
    }
    expect(await rig.runtime.call("UpdateContainer", {})).toMatchObject({ code: 12 });
    expect(rig.daemon.stderr()).not.toContain("hunter2");
  });
});
