import { once } from "node:events";
import { statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { Metadata, status } from "@grpc/grpc-js";
import fc from "fast-check";
import { beforeAll, describe, expect, it } from "vitest";
import { startDaemon } from "../support/daemon.ts";
import { useScratch } from "../support/needs.ts";
import { sized, until } from "../support/run.ts";
import { Driver } from "./driver.ts";
import { asIs, encode, methods } from "./protocol.ts";
import { callRaw, connect, type Rig, startRig } from "./rig.ts";

const scratch = useScratch();
const unknownField = Buffer.from([0xc2, 0x3e, 3, 1, 2, 3]);
const typesIn = ({ message }) => message.capabilities.map(({ rpc }) => rpc.type);

function metadataOf(values) {
  const metadata = new Metadata();
  for (const [key, value] of Object.entries(values)) metadata.set(key, value);
  return metadata;
}

describe("a proxy", () => {
  let rig: Rig;
  beforeAll(async () => {
    rig = await startRig(scratch());
    rig.driver.handlers.publish = () => ({});
    rig.driver.handlers.unpublish = () => ({});
    rig.driver.handlers.stats = () => ({});
  });
  const serve = (path, handler, type = "unary") =>
    rig.driver.server.register(path, handler, asIs, asIs, type);

  it("listens on a socket that only its owner may use", () => {
    expect(statSync(rig.listen).mode & 0o777).toBe(0o600);
  });

  it("forwards an unknown method with its bytes, metadata, deadline, headers and trailers", async () => {
    const seen = {};
    serve("/future.v9.Node/Novel", (call, done) => {
      Object.assign(seen, { metadata: call.metadata.getMap(), deadline: Number(call.getDeadline()) });
      call.sendMetadata(metadataOf({ early: "header" }));
      done(null, Buffer.from(call.request).reverse(), metadataOf({ late: "trailer" }));
    });
    const sent = { trace: "abc", "blob-bin": Buffer.from([0, 255]) };
    const hour = 3_600_000;
    const options = { metadata: metadataOf(sent), timeoutMs: hour };
    const reply = await callRaw(rig.listen, "/future.v9.Node/Novel", Buffer.from([1, 2, 255]), options);

    expect(reply).toMatchObject({ code: "OK", bytes: Buffer.from([255, 2, 1]) });
    expect(reply.headers.get("early")).toEqual(["header"]);
    expect(reply.trailers.get("late")).toEqual(["trailer"]);
    expect(seen.metadata).toMatchObject(sent);
    expect(Math.round((seen.deadline - Date.now()) / hour)).toBe(1);
    expect(await rig.metric("volready_csi_calls_total", { method: "other", code: "OK" })).toBe(1);
    expect(await rig.daemon.metrics()).not.toContain("Novel");
  });

  it("forwards a stream in both directions, and the error after its last message", async () => {
    serve(
      "/future.v9.Node/Stream",
      (call) => {
        call.on("data", (message) => call.write(message));
        call.on("end", () => call.emit("error", { code: status.OUT_OF_RANGE, details: "the end" }));
      },
      "bidi",
    );
    const client = connect(rig.listen);
    const stream = client.makeBidiStreamRequest("/future.v9.Node/Stream", asIs, asIs);
    const sent = Array.from({ length: 200 }, (_, index) => Buffer.alloc(index * 50, index));
    const received = [];
    stream.on("data", (message) => received.push(message));
    for (const message of sent) stream.write(message);
    const [error] = await once(stream.end(), "error");
    client.close();
    expect(error).toMatchObject({ code: status.OUT_OF_RANGE, details: "the end" });
    expect(Buffer.concat(received).equals(Buffer.concat(sent))).toBe(true);
    expect(received).toHaveLength(sent.length);
  });

  it("passes a cancellation on to the driver", async () => {
    const seen = { started: false, cancelled: false };
    serve("/future.v9.Node/Hang", (call) => {
      seen.started = true;
      call.on("cancelled", () => Object.assign(seen, { cancelled: true }));
    });
    const client = connect(rig.listen);
    const call = client.makeUnaryRequest("/future.v9.Node/Hang", asIs, asIs, Buffer.alloc(0), () => {});
    await until("the driver has the call", () => seen.started);
    call.cancel();
    await expect.poll(() => seen.cancelled, { timeout: 60_000 }).toBe(true);
    client.close();
  });

  it("forwards a publish byte for byte but for the group, unknown fields and metadata included", async () => {
    const { request } = rig.volume("/none", { readonly: true, secrets: { key: "value" } });
    const bytesOf = (message) => Buffer.concat([unknownField, encode("Publish", message), unknownField]);
    const bytes = bytesOf({ ...request, volumeCapability: { ...request.volumeCapability, mount: {} } });
    const reply = await callRaw(rig.listen, methods.publish.path, bytesOf(request), {
      metadata: metadataOf({ trace: "x" }),
    });
    expect(reply.code).toBe("OK");
    const [received] = rig.driver.callsOf("publish").slice(-1);
    expect(received.bytes).toEqual(bytes);
    expect(received.metadata.get("trace")).toEqual(["x"]);
  });

  it.each(["publish", "unpublish", "stats", "info"])(
    "returns the driver's error for %s as it is",
    async (name) => {
      const usual = rig.driver.handlers[name];
      const metadata = metadataOf({ "grpc-status-details-bin": Buffer.from([9, 9]) });
      rig.driver.handlers[name] = () =>
        Promise.reject({ code: status.NOT_FOUND, details: "100% naïve\n", metadata });
      const reply = await rig.call(
        name,
        name === "publish" ? rig.volume("/none").request : { path: "/none" },
      );
      rig.driver.handlers[name] = usual;
      expect(reply).toMatchObject({ code: "NOT_FOUND", details: "100% naïve\n" });
      expect(reply.trailers.get("grpc-status-details-bin")).toEqual([Buffer.from([9, 9])]);
    },
  );

  it("adds VOLUME_MOUNT_GROUP once", async () => {
    for (const [own, expected] of [
      [[], [6]],
      [
        [1, 99],
        [1, 99, 6],
      ],
      [
        [6, 2],
        [6, 2],
      ],
    ]) {
      rig.driver.capabilities = own;
      expect(typesIn(await rig.call("capabilities"))).toEqual(expected);
    }
    rig.driver.capabilities = [2];
  });

  it("forwards or refuses any bytes, and keeps serving", async () => {
    const valid = encode("Publish", rig.volume("/none").request);
    const damaged = fc.nat(valid.length).map((length) => valid.subarray(0, length));
    const bytes = fc.oneof(damaged, fc.uint8Array({ maxLength: 40 }).map(Buffer.from));
    const name = fc.constantFrom("publish", "unpublish", "stats", "capabilities");
    await fc.assert(
      fc.asyncProperty(name, bytes, async (method, request) => {
        const reply = await callRaw(rig.listen, methods[method].path, request);
        const forwarded = rig.driver.callsOf(method).at(-1)?.bytes.equals(request);
        expect(forwarded || reply.code === "INVALID_ARGUMENT").toBe(true);
      }),
      { seed: 5, numRuns: sized(60, 2000) },
    );
    expect((await rig.call("info")).message).toEqual({ nodeId: "guest" });
    expect(rig.daemon.stderr()).not.toContain("inside volready");
  });

  it("refuses a message over its limit", async () => {
    const reply = await callRaw(rig.listen, methods.publish.path, Buffer.alloc(17 << 20));
    expect(reply.code).toBe("RESOURCE_EXHAUSTED");
  });

  it("refuses to take the socket of a live proxy, or a file", async () => {
    await expect(startDaemon(rig.config)).rejects.toThrow(/already running/);
    const listen = join(rig.home, "file");
    writeFileSync(listen, "");
    await expect(startDaemon({ csi: [{ ...rig.config.csi[0], listen }] })).rejects.toThrow(/is no socket/);
    expect((await rig.call("info")).code).toBe("OK");
  });

  it("answers UNAVAILABLE while the driver is away, and reaches it as soon as it is back", async () => {
    rig.driver.stop();
    for (const name of ["info", "capabilities"]) expect((await rig.call(name)).code).toBe("UNAVAILABLE");
    expect((await rig.volume("/none").publish()).code).toBe("UNAVAILABLE");
    const restarted = await new Driver().listen(rig.upstream);
    scratch().defer(() => restarted.stop());
    expect((await rig.call("info")).code).toBe("OK");
  });

  it("replaces the socket of a killed daemon, and starts before its driver", async () => {
    await rig.daemon.kill("SIGKILL");
    const upstream = join(rig.home, "late.sock");
    const daemon = await startDaemon({ csi: [{ ...rig.config.csi[0], upstream }] });
    scratch().defer(() => daemon.stop());
    expect((await rig.call("info")).code).toBe("UNAVAILABLE");
    const late = await new Driver().listen(upstream);
    scratch().defer(() => late.stop());
    expect((await rig.call("info")).code).toBe("OK");
  });
});

it("adds nothing and prepares nothing with passthrough", async () => {
  const rig = await startRig(scratch(), { passthrough: true, policy: "pod" });
  rig.driver.handlers.publish = () => ({});
  expect(typesIn(await rig.call("capabilities"))).toEqual([2]);
  expect((await rig.volume("/none").publish()).code).toBe("OK");
  expect(await rig.jobs()).toEqual([]);
  expect(await rig.publishes("failed-continued")).toBe(0);
});

it.each([
  [{ policy: undefined }, /policy.*no default/],
  [{ fsGroupPolicy: undefined }, /fsGroupPolicy.*CSIDriver/],
  [{ policy: "pod" }, /policy.*kubernetes section/],
  [{ label: "container_file_t" }, /label.*user:role:type:level/],
  [{ allowAttributes: ["label"] }, /allowAttributes/],
])("refuses to start with %o", async (proxy, message) => {
  await expect(startRig(scratch(), proxy)).rejects.toThrow(message);
});
