// What a caller, or a reader of the log, must not be able to do to the daemon.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { connect } from "node:net";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { beforeAll, describe, expect, it } from "vitest";
import { stringify } from "yaml";
import { callSocket, cliFile, metricValue } from "../support/daemon.ts";
import { useScratch } from "../support/needs.ts";
import { until } from "../support/run.ts";
import { encode, methods } from "./protocol.ts";
import { callRaw, type Rig, startRig } from "./rig.ts";

const scratch = useScratch();
const MiB = 1 << 20;

describe("a proxy's limits", () => {
  let rig: Rig;
  beforeAll(async () => {
    rig = await startRig(scratch());
    rig.driver.handlers.publish = () => ({});
  });
  const peakMiB = () =>
    Number(/VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${rig.daemon.pid}/status`, "utf8"))[1]) / 1024;
  /** A field that holds `body`, with its length spelt in four bytes. */
  function within(field: number, body: Buffer): Buffer {
    const length = [0, 7, 14, 21].map((shift) => ((body.length >> shift) & 127) | (shift < 21 ? 128 : 0));
    return Buffer.concat([Buffer.from([(field << 3) | 2, ...length]), body]);
  }
  const emptyFields = (field: number) => Buffer.alloc(15 * MiB, Buffer.from([(field << 3) | 2, 0]));

  it.each([
    ["attributes", "publish", () => emptyFields(8)],
    ["unknown fields", "publish", () => emptyFields(15)],
    ["mount flags", "publish", () => within(5, within(2, emptyFields(2)))],
    ["mount flags", "stage", () => within(4, within(2, emptyFields(2)))],
    ["unknown fields", "unpublish", () => emptyFields(15)],
  ])("refuse 15 MiB of two-byte %s in a %s", async (_, name, request) => {
    expect(await callRaw(rig.listen, methods[name].path, request())).toMatchObject({
      code: "RESOURCE_EXHAUSTED",
      details: "volready: the request is refused: it has over 20000 fields",
    });
    expect(rig.driver.callsOf(name)).toEqual([]);
    expect(peakMiB()).toBeLessThan(256);
  });

  it("let a publish with 5,000 attributes and a secret of 1 MiB through", async () => {
    const attributes = Object.fromEntries(Array.from({ length: 5000 }, (_, at) => [`key${at}`, "value"]));
    const volume = rig.volume("/none", { group: "", attributes, secrets: { key: "x".repeat(MiB) } });
    expect((await volume.publish()).code).toBe("OK");
  });

  it("hold only so many large requests at once, and small ones still pass", async () => {
    const { capabilities } = rig.driver.handlers;
    const gate = new EventTarget();
    const opened = once(gate, "open");
    rig.driver.handlers.capabilities = (request) => opened.then(() => capabilities(request));
    const request = encode(
      "Publish",
      rig.volume("/none", { group: "", secrets: { key: "x".repeat(3 * MiB) } }).request,
    );
    const refused = [];
    const calls = Array.from({ length: 30 }, async () => {
      const { code } = await callRaw(rig.listen, methods.publish.path, request);
      if (code !== "OK") refused.push(code);
    });
    await until("all but ten are refused", () => refused.length === 20);
    const small = rig.volume("/none", { group: "" }).publish();
    gate.dispatchEvent(new Event("open"));
    await Promise.all(calls);
    expect([refused, (await small).code]).toEqual([Array(20).fill("RESOURCE_EXHAUSTED"), "OK"]);
    expect(peakMiB()).toBeLessThan(384);
  });

  it("count and log the connections that are one too many", async () => {
    const sockets = [];
    const cuts = () => rig.metric("volready_csi_connections_cut_total", { reason: "too-many-connections" });
    while (sockets.length < 1030) {
      sockets.push(connect(rig.listen).on("error", () => {}));
      await once(sockets.at(-1), "connect");
    }
    await until("they are counted", async () => (await cuts()) >= 6);
    for (const socket of sockets) socket.destroy();
    await until("calls pass again", async () => (await rig.call("info")).code === "OK");
    expect(rig.daemon.logs().filter(({ reason }) => reason === "too-many-connections")).not.toEqual([]);
  });
});

it("goes on while nobody reads its log, and counts the lost lines", async () => {
  const home = scratch().dir();
  const [socket, configFile] = ["socket", "config.yaml"].map((name) => join(home, name));
  const path = scratch().dir();
  const quota = { projectsFile: join(home, "projects"), projidFile: join(home, "projid") };
  writeFileSync(
    configFile,
    stringify({ socket, stateDir: join(home, "state"), allowedPaths: [path], quota }),
  );
  const daemon = spawn(process.execPath, [cliFile, "serve", "--config", configFile], {
    stdio: ["ignore", "ignore", "pipe"],
  });
  const exited = once(daemon, "exit");
  scratch().defer(() => daemon.kill("SIGKILL") && exited);
  await until("it listens", () => existsSync(socket));

  const lost = async () =>
    metricValue((await callSocket(socket, "GET", "/metrics")).body, "volready_log_lines_lost_total");
  const request = { path, group: process.getgid() };
  while ((await lost()) === 0) {
    for (let count = 0; count < 200; count++) {
      expect((await callSocket(socket, "POST", "/v1/prepare", request)).status).toBe(200);
    }
  }
  const said = text(daemon.stderr);
  await until("it has caught up", async () => {
    const before = await lost();
    await callSocket(socket, "POST", "/v1/prepare", request);
    return (await lost()) === before;
  });
  daemon.kill("SIGTERM");
  expect((await exited)[0]).toBe(0);
  expect(await said).toMatch(/"lines":\d+,"msg":"log lines were lost/);
});
