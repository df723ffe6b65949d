// What the daemon costs: a skip beside /healthz, /healthz during a walk, and its memory at rest.
//
//   npx tsx bench/daemon.ts [--smoke]
import assert from "node:assert/strict";
import { Agent, request } from "node:http";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { type Daemon, startDaemon } from "../test/support/daemon.ts";
import { mountDisk } from "../test/support/mounts.ts";
import { notPreparedFor } from "../test/support/oracle.ts";
import { withScratch } from "../test/support/scratch.ts";
import { fillTree } from "../test/support/trees.ts";
import { median, megabytesOf, percentile, report, smoke } from "./support/figures.ts";

const filesEach = smoke ? 50 : 1000;
const directories = smoke ? 20 : 1000;
const rounds = smoke ? 20 : 5000;
const isRoot = process.getuid?.() === 0;
const group = isRoot ? 2000 : (process.getgid?.() ?? 0);

/** One kept connection, so that the cost of connecting does not flatter the ratios. */
const agent = new Agent({ keepAlive: true, maxSockets: 1 });

/** Milliseconds for one call, whose answer must hold `expected`. */
async function timed({ socket }: Daemon, expected: string, path: string, body?: string): Promise<number> {
  const started = performance.now();
  const answer = await new Promise<string>((resolve, reject) => {
    const options = { socketPath: socket, agent, path, method: body ? "POST" : "GET" };
    request(options, (response) => resolve(text(response)))
      .on("error", reject)
      .end(body);
  });
  const elapsed = performance.now() - started;
  assert(answer.includes(expected), answer);
  return elapsed;
}

const health = (daemon: Daemon): Promise<number> => timed(daemon, '"ok"', "/healthz");
const skip = (daemon: Daemon, path: string): Promise<number> =>
  timed(daemon, '"state":"skipped"', "/v1/prepare", JSON.stringify({ path, group }));

async function healthDuringWalk(daemon: Daemon, path: string): Promise<number[]> {
  let walking = true;
  const walk = daemon.call("POST", "/v1/prepare", { path, group }).finally(() => {
    walking = false;
  });
  const samples: number[] = [];
  while (walking) {
    samples.push(await health(daemon));
    await sleep(5);
  }
  assert.equal((await walk).body.state, "done");
  assert.deepEqual(notPreparedFor(path, group), []);
  return samples;
}

await withScratch(async (scratch) => {
  const disk = isRoot ? mountDisk(scratch, "xfs", { megabytes: 8192 }) : scratch.path;
  const [small, large] = [scratch.dir(disk), scratch.dir(disk)];
  fillTree(small, 1, filesEach);
  fillTree(large, directories, filesEach);
  const [few, many] = [filesEach, filesEach * directories].map(
    (files) => `${files.toLocaleString("en")} files`,
  );

  const daemon = await startDaemon({ allowedPaths: [`${disk}/*`] });
  scratch.defer(() => daemon.stop());
  scratch.defer(() => agent.destroy());
  await sleep(smoke ? 0 : 3000);
  report("idle daemon, resident", megabytesOf(daemon.pid), "MB", 100);

  await daemon.call("POST", "/v1/prepare", { path: small, group });
  const during = await healthDuringWalk(daemon, large);
  report(`/healthz during a walk, 99th percentile of ${during.length}`, percentile(during, 0.99), "ms", 50);

  const samples = { health: [] as number[], small: [] as number[], large: [] as number[] };
  for (let round = 0; round < rounds; round++) {
    samples.health.push(await health(daemon));
    samples.small.push(await skip(daemon, small));
    samples.large.push(await skip(daemon, large));
  }
  report("/healthz, median", median(samples.health), "ms");
  report(`skip on ${few}, to /healthz`, median(samples.small) / median(samples.health), "x", 5);
  report(`skip on ${many}, to /healthz`, median(samples.large) / median(samples.health), "x", 5);
  report(`skip on ${many}, to a skip on ${few}`, median(samples.large) / median(samples.small), "x", 1.1);

  // V8 shrinks its heap after about a minute of idleness.
  await sleep(smoke ? 0 : 75_000);
  report("idle daemon after all that, resident", megabytesOf(daemon.pid), "MB", 100);
});
