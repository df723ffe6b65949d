import { once } from "node:events";
import { createServer } from "node:http";
import { expect, it, onTestFinished } from "vitest";
import { ApiClient } from "../../src/platform/kubernetes/client.ts";

/** The events of a watch whose server sends this line. */
async function watch(line: string): Promise<unknown[]> {
  const server = createServer((_, response) => response.end(`${line}\n`));
  await once(server.listen(0, "127.0.0.1"), "listening");
  const access = { server: `http://127.0.0.1:${server.address().port}`, credential: {} };
  const client = new ApiClient(async () => access, {});
  onTestFinished(() => {
    client.close();
    server.close();
  });
  const events = [];
  await client.watch({ path: "/", what: "pods" }, (event) => events.push(event), AbortSignal.timeout(60_000));
  return events;
}

it.each([
  ["nested arrays", () => "[".repeat(7e6) + "]".repeat(7e6)],
  ["nested objects", () => `${'{"a":'.repeat(2.3e6)}1${"}".repeat(2.3e6)}`],
  ["empty objects side by side", () => `[${"{},".repeat(4.6e6)}1]`],
  ["brackets after a string that ends in a backslash", () => `["\\\\",${"[".repeat(14e6)}`],
])("refuses a watch event with 14 MB of %s before it is parsed", async (_, line) => {
  await expect(watch(line())).rejects.toThrow("the answer for pods has over a million values");
});

it("takes an event whose strings are full of brackets and quotes, as a pod's author may make them", async () => {
  const event = { args: ['"[{,'.repeat(1e6)] };
  expect(await watch(JSON.stringify(event))).toEqual([event]);
});
