// The daemon's gRPC client, against servers that grpc-js would not let a test write.
import { once } from "node:events";
import http2 from "node:http2";
import { expect, it, onTestFinished } from "vitest";
import { metadataOf, status } from "../../src/adapters/csi/grpc.ts";
import { askDriver, callsAtDrivers, ownCall } from "../../src/adapters/csi/upstream.ts";
import { useScratch } from "../support/needs.ts";

const scratch = useScratch();
const call = (patienceMs = 60_000) => ownCall("/csi.v1.Node/NodeGetInfo", Buffer.from([7]), patienceMs);
const message = [0, 0, 0, 0, 1, 42];

async function serve(handle): Promise<string> {
  const socket = `${scratch().dir()}/s`;
  const server = http2.createServer().on("stream", (stream, _headers, _flags, rawHeaders) => {
    stream.on("error", () => {}).resume();
    handle(stream, rawHeaders);
  });
  onTestFinished(() => void server.close());
  await once(server.listen(socket), "listening");
  return socket;
}

const sends =
  (bytes: number[], trailers: object = { "grpc-status": 0 }) =>
  (stream) => {
    stream.respond({ ":status": 200 }, { waitForTrailers: true });
    stream.on("wantTrailers", () => stream.sendTrailers(trailers)).end(Buffer.from(bytes));
  };

it.each([
  ["OK with no message", sends([]), "UNAVAILABLE"],
  ["half a message", sends(message.slice(0, -1)), "UNAVAILABLE"],
  ["two messages", sends([...message, ...message]), "UNAVAILABLE"],
  ["a compressed message", sends([1, ...message.slice(1)]), "UNAVAILABLE"],
  ["a message of 2 GiB", sends([0, 128, 0, 0, 0]), "RESOURCE_EXHAUSTED"],
  ["a message and then an error", sends(message, { "grpc-status": 5, "grpc-message": "9%" }), "NOT_FOUND"],
  ["a status that is no number", sends(message, { "grpc-status": "fine" }), "UNKNOWN"],
  ["a reset", (stream) => stream.close(http2.constants.NGHTTP2_INTERNAL_ERROR), "UNAVAILABLE"],
  ["a cut connection", (stream) => stream.session.destroy(), "UNAVAILABLE"],
])("takes %s for no response", async (_, handle, code) => {
  const answer = await askDriver(await serve(handle), call());
  expect([status[answer.status.code], answer.response, callsAtDrivers.size]).toEqual([code, undefined, 0]);
});

it("passes on the deadline, and each binary value of one name by itself", async () => {
  let sent: string[];
  const socket = await serve((stream, rawHeaders) => {
    sent = rawHeaders;
    sends(message)(stream);
  });
  const metadata = metadataOf({ "trace-bin": "AA, AQ", "grpc-timeout": "1H" });
  expect((await askDriver(socket, { ...call(), metadata })).response).toEqual(Buffer.from([42]));
  const valuesOf = (name: string) => sent.filter((_, at) => sent[at - 1] === name);
  expect(valuesOf("trace-bin")).toEqual(["AA", "AQ"]);
  expect(valuesOf("grpc-timeout")).toEqual([expect.stringMatching(/^\d{1,5}m$/)]);
});

it("gives up on a silent driver at the deadline", async () => {
  const answer = await askDriver(await serve(() => {}), call(50));
  expect([status[answer.status.code], callsAtDrivers.size]).toEqual(["DEADLINE_EXCEEDED", 0]);
});

it("hangs up on the driver when the caller has gone", async () => {
  const caller = new AbortController();
  let closed: Promise<unknown>;
  const socket = await serve((stream) => {
    closed = new Promise((resolve) => stream.on("close", resolve));
    caller.abort();
  });
  const answer = await askDriver(socket, { ...call(), signal: caller.signal });
  expect(status[answer.status.code]).toBe("CANCELLED");
  await closed;
});
