// How long kubelet is cut off when the daemon fails, how soon volready stands aside and is back, and what
// the guard and the cache of pods cost.
//
//   npm run bench -- attach [--smoke]
//   npx tsx bench/attach.ts [--smoke] [hand-back] [standing-aside] [crowded]
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { call, MiniNode } from "../test/attach/node.ts";
import { until } from "../test/support/run.ts";
import { type Scratch, withScratch } from "../test/support/scratch.ts";
import { megabytesOf, report, smoke } from "./support/figures.ts";

const rounds = smoke ? 1 : 2;
const [runningPods, finishedPods] = smoke ? [5, 50] : [110, 5000];

async function secondsFor(work: () => Promise<unknown>): Promise<number> {
  const started = performance.now();
  await work();
  return (performance.now() - started) / 1000;
}

async function benchHandBack(scratch: Scratch): Promise<void> {
  const node = await new MiniNode(scratch).start();
  await node.startGuard();

  /** Seconds from the start of `event` until a pod has started with its group set by `whom`. */
  async function secondsUntil(whom: "kubelet" | "volready", event: () => unknown): Promise<number> {
    const started = performance.now();
    await event();
    // As the liveness sidecar does, it dials anew for each probe.
    const probe = async () => (await call(node.endpoint, "info", {}, 250)).code === "OK";
    await (whom === "kubelet"
      ? until("a probe succeeds", probe)
      : until("it is attached", () => node.isLinked));
    await until(`${whom} sets the group`, async () => {
      const { outcome, groups = [2000] } = await node.startPod();
      assert(groups.every((group) => group === 2000));
      return outcome === whom;
    });
    return (performance.now() - started) / 1000;
  }

  const events = [
    ["probes fail, daemon killed", "kubelet", () => node.daemon.kill("SIGKILL")],
    ["attach again, daemon started", "volready", () => node.startDaemon()],
    ["probes fail, daemon frozen", "kubelet", () => process.kill(node.daemon.pid, "SIGSTOP")],
    ["attach again, daemon woken", "volready", () => process.kill(node.daemon.pid, "SIGCONT")],
    ["attach again, driver restarted", "volready", () => node.startDriver()],
  ] as const;
  const worst = new Map<string, number>();
  for (let round = 0; round < rounds; round++) {
    for (const [what, whom, event] of events) {
      worst.set(what, Math.max(worst.get(what) ?? 0, await secondsUntil(whom, event)));
    }
  }
  for (const [what, seconds] of worst) report(`${what}, worst of ${rounds}`, seconds, "s", 10);
  const { pid = 0 } = node.guard.child;
  report("guard, resident", megabytesOf(pid), "MB");
  report("guard, without the pages of its program", megabytesOf(pid, "RssAnon"), "MB");

  assert.equal(await node.hearsCapability(), true);
  for (const each of [node.daemon.pid, pid]) process.kill(each, "SIGTERM");
  report("handed back after SIGTERM to daemon and guard", await secondsFor(() => node.untilDirect()), "s", 2);
}

async function benchStandingAside(scratch: Scratch): Promise<void> {
  const node = new MiniNode(scratch);
  await node.start(await node.withApiServer());
  const { api } = node;
  assert(api);
  await until("it watches", () => api.watchCount() > 0);
  api.fault = () => 403;
  api.dropWatches();
  const untilOffer = (offers: boolean) =>
    until("kubelet hears of the change", () =>
      sleep(100).then(async () => (await node.hearsCapability()) === offers),
    );
  report("stands aside once pods cannot be read", await secondsFor(() => untilOffer(false)), "s", 35);
  assert.equal((await node.startPod()).outcome, "kubelet");
  api.fault = () => undefined;
  report("serves again once they can", await secondsFor(() => untilOffer(true)), "s", 15);
}

async function benchCrowdedNode(scratch: Scratch): Promise<void> {
  const node = new MiniNode(scratch);
  const config = await node.withApiServer();
  const { api } = node;
  assert(api);
  const env = Array.from({ length: 400 }, (_, at) => ({ name: `NAME_${at}`, value: "x".repeat(70) }));
  const spec = { containers: [{ name: "main", env }] };
  assert(JSON.stringify(spec).length > 39_000);
  for (let made = 0; made < finishedPods; made++) api.addPod(spec, "ci", { phase: "Succeeded" });
  const pods = Array.from({ length: runningPods }, () => node.newPod({ spec }));
  await node.start(config);
  await until("it watches", () => api.watchCount() > 0);

  const forPods = () => api.requests.filter(({ url }) => /\/pods\b/.test(url)).length;
  const before = forPods();
  for (const { outcome } of await Promise.all(pods.map((pod) => node.tryToStart(pod))))
    assert.equal(outcome, "volready");
  report(`requests for pods during ${runningPods} publishes`, forPods() - before, "", 0);
  const crowd = `${runningPods} running and ${finishedPods} finished pods of 40 KB`;
  report(`${crowd}, peak resident`, megabytesOf(node.daemon.pid, "VmHWM"), "MB", 160);
}

const parts = { "hand-back": benchHandBack, "standing-aside": benchStandingAside, crowded: benchCrowdedNode };
const chosen = Object.entries(parts).filter(([name]) => process.argv.includes(name));
for (const [, part] of chosen.length > 0 ? chosen : Object.entries(parts)) await withScratch(part);
