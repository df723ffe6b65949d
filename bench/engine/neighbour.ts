// What a walk does to another process that appends and syncs on the same filesystem, as a database does.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { closeSync, fsyncSync, openSync, writeSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { run } from "../../test/support/run.ts";
import { percentile } from "../support/figures.ts";
import type { Bench } from "./report.ts";
import { expectPrepared, freshState, growTree, mountFor, narrowModes, type State } from "./tree.ts";

async function syncLatenciesDuring(command: string[], file: string): Promise<number[]> {
  const fd = openSync(file, "w");
  const child = spawn("env", command, { stdio: "ignore" });
  const exited = once(child, "exit");
  const milliseconds: number[] = [];
  while (child.exitCode === null && child.signalCode === null) {
    const start = performance.now();
    writeSync(fd, Buffer.alloc(4096));
    fsyncSync(fd);
    milliseconds.push(performance.now() - start);
    await sleep(5);
  }
  closeSync(fd);
  assert.deepEqual(await exited, [0, null]);
  return milliseconds;
}

export async function benchNeighbour({ scratch, peers, report, filesystem, files }: Bench): Promise<void> {
  const mount = mountFor(scratch, filesystem, files(100_000));
  const root = growTree(`${mount}/volume`, 0, files(100_000));
  const ours =
    (...flags: string[]) =>
    ({ group, label }: State) =>
      peers.volready("prepare", root, "--group", group, "--label", label, ...flags);
  const walks: Record<string, (state: State) => string[]> = {
    nothing: () => ["sleep", "2"],
    "today's stack": ({ group, label }) => [peers.today, root, group, label],
    volready: ours(),
    "--threads 1": ours("--threads", "1"),
    "--io-priority idle": ours("--io-priority", "idle"),
    "100,000 calls a second": ours("--max-calls-per-second", "100000"),
  };
  for (const [name, command] of Object.entries(walks)) {
    const state = freshState();
    narrowModes(root);
    run("sync");
    const start = performance.now();
    const latencies = await syncLatenciesDuring(command(state), `${mount}/log`);
    const seconds = (performance.now() - start) / 1000;
    if (name !== "nothing") expectPrepared(root, state);
    const [median, tail] = [0.5, 0.99].map((share) => percentile(latencies, share).toFixed(1));
    report.note(
      `fsync beside ${name}`,
      filesystem,
      `median ${median} ms, 99th ${tail} ms, for ${seconds.toFixed(1)} s`,
    );
  }
}
