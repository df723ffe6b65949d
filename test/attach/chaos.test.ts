// kubelet starts pods without pause while every part of volready is killed, frozen and restarted.
import { setTimeout as sleep } from "node:timers/promises";
import fc from "fast-check";
import { expect, it } from "vitest";
import { leaseMs } from "../../src/attach/driver-socket.ts";
import { describeWith, root, useScratch } from "../support/needs.ts";
import { sized, until } from "../support/run.ts";
import { group, MiniNode, type Start } from "./node.ts";

const seed = 20_260_101;
const rounds = sized(1, 10);
const publishesEachRound = 1000;
const kubeletWorkers = 8;

describeWith([root], "kubelet's two dials", () => {
  const scratch = useScratch();

  it("never end in a publish for which nobody set the group", async () => {
    const node = await new MiniNode(scratch()).start();
    await node.startGuard();
    const draws = fc.sample(fc.noBias(fc.nat(999)), { seed, numRuns: 10_000 });
    let drawn = 0;
    const upTo = (most: number) => (draws[drawn++ % draws.length] * most) / 1000;
    const moments = fc.sample(fc.noBias(fc.nat(1000)), { seed: seed + 1, numRuns: 1000 });
    const moment = () => sleep(moments.pop());

    const starts: Start[] = [];
    const attempts = new Set<Promise<Start>>();
    let running = true;
    const kubelet = Array.from({ length: kubeletWorkers }, async (_, worker) => {
      while (running) {
        // One worker is so slow between its dials that it straddles every change of hands.
        const attempt = node.startPod({ pauseMs: worker === 0 ? 1500 + upTo(1500) : upTo(60) });
        attempts.add(attempt);
        const start = await attempt;
        attempts.delete(attempt);
        if (start.groups) starts.push(start);
        else await sleep(250);
      }
    });
    const afterStarts = async (count: number) => {
      for (const wanted = starts.length + count; starts.length < wanted; ) {
        const started = starts.length;
        await until("another pod has started", () => starts.length > started, 120_000);
      }
    };
    const signalDaemon = (signal: NodeJS.Signals) => process.kill(node.daemon.pid, signal);
    const restartDaemon = async (signal: NodeJS.Signals, meanwhile: () => Promise<unknown>) => {
      await node.daemon.kill(signal);
      await meanwhile();
      await node.startDaemon();
    };
    const restartGuard = async (signal: NodeJS.Signals) => {
      node.guard.child.kill(signal);
      await node.guard.finished;
      await node.startGuard();
    };
    const freezeDaemon = async (meanwhile: () => Promise<unknown>) => {
      signalDaemon("SIGSTOP");
      await meanwhile().finally(() => signalDaemon("SIGCONT"));
    };

    const mishaps = [
      () => restartDaemon("SIGKILL", moment),
      () => restartDaemon("SIGTERM", () => afterStarts(20)),
      () => restartDaemon("SIGKILL", () => restartGuard("SIGKILL").then(() => afterStarts(20))),
      () => freezeDaemon(moment),
      () => freezeDaemon(() => node.untilDirect().then(moment)),
      // The guard wakes to an old lease just as a new daemon takes it up.
      async () => {
        await node.daemon.kill("SIGKILL");
        await sleep(2000);
        node.guard.child.kill("SIGSTOP");
        await sleep(leaseMs - 1000);
        await Promise.all([node.startDaemon(), moment().then(() => node.guard.child.kill("SIGCONT"))]);
      },
      () => restartGuard("SIGTERM"),
      // Nothing can keep a new driver from binding, so a restart must outlast kubelet's pause between its dials.
      async () => {
        node.driver.stop();
        await Promise.all(attempts);
        await node.startDriver();
      },
    ];
    const order = fc.shuffledSubarray(mishaps, { minLength: mishaps.length });
    try {
      for (const mishap of fc.sample(order, { seed, numRuns: rounds }).flat()) {
        await moment();
        await mishap();
        await node.untilAttached();
        await afterStarts(publishesEachRound / mishaps.length);
      }
    } finally {
      running = false;
      await Promise.all(kubelet);
    }

    expect(starts.filter(({ groups }) => groups?.some((found) => found !== group))).toEqual([]);
    expect(starts.length).toBeGreaterThanOrEqual(rounds * publishesEachRound);
    expect(new Set(starts.map(({ outcome }) => outcome))).toEqual(new Set(["volready", "kubelet"]));
  });
});
