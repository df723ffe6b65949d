// How long kubelet is cut off when the daemon fails, how soon volready is back, and what the guard costs.
//
//   npm run bench -- attach [--smoke]
import assert from "node:assert/strict";
import { MiniNode } from "../test/attach/node.ts";
import { until } from "../test/support/run.ts";
import { withScratch } from "../test/support/scratch.ts";
import { megabytesOf, report, smoke } from "./support/figures.ts";

const rounds = smoke ? 1 : 3;

await withScratch(async (scratch) => {
  const node = await new MiniNode(scratch).start();
  await node.startGuard();

  /** Seconds from the start of `event` until a pod has started with its group set by `whom`. */
  async function secondsUntil(whom: "kubelet" | "volready", event: () => unknown): Promise<number> {
    const started = performance.now();
    await event();
    await (whom === "kubelet" ? node.untilDirect() : until("it is attached", () => node.isLinked));
    await until(`${whom} sets the group`, async () => {
      const { outcome, groups = [2000] } = await node.startPod();
      assert(groups.every((group) => group === 2000));
      return outcome === whom;
    });
    return (performance.now() - started) / 1000;
  }

  const events = [
    ["fail open, daemon killed", "kubelet", () => node.daemon.kill("SIGKILL")],
    ["attach again, daemon started", "volready", () => node.startDaemon()],
    ["fail open, daemon hung", "kubelet", () => process.kill(node.daemon.pid, "SIGSTOP")],
    ["attach again, daemon woken", "volready", () => process.kill(node.daemon.pid, "SIGCONT")],
    ["attach again, driver restarted", "volready", () => node.startDriver()],
  ] as const;
  const worst = new Map<string, number>();
  for (let round = 0; round < rounds; round++) {
    for (const [what, whom, event] of events) {
      worst.set(what, Math.max(worst.get(what) ?? 0, await secondsUntil(whom, event)));
    }
  }
  for (const [what, whom] of events) {
    report(`${what}, worst of ${rounds}`, worst.get(what) ?? Number.NaN, "s", whom === "kubelet" ? 30 : 10);
  }
  const { pid = 0 } = node.guard.child;
  report("guard, resident", megabytesOf(pid), "MB");
  report("guard, without the pages of its program", megabytesOf(pid, "RssAnon"), "MB");
});
