// kubelet starts pods without pause while every part of volready is killed, frozen, starved and restarted.
import { readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import fc from "fast-check";
import { expect, it, vi } from "vitest";
import { leaseMs } from "../../src/adapters/attach/driver-socket.ts";
import { mountTmpfs } from "../support/mounts.ts";
import { describeWith, mounts, program, useScratch } from "../support/needs.ts";
import { shell, sized, stress, until } from "../support/run.ts";
import { group, MiniNode, type Start } from "./node.ts";

vi.setConfig({ testTimeout: sized(15, 120) * 60_000 });

const seed = 20_260_101;
const rounds = sized(1, 10);
const publishesEachRound = sized(400, 1000);
const kubeletWorkers = 8;

describeWith([mounts, program("openssl", "g++")], "pods on a node in chaos", () => {
  const scratch = useScratch();

  it("all start, each with its group set, and leave no mount", async () => {
    const node = new MiniNode(scratch());
    const stateDir = mountTmpfs(scratch());
    shell(stateDir, "mount -o remount,size=1m .");
    const config = { ...(await node.withApiServer()), stateDir, logLevel: "debug" };
    // The log passes through a process that can be frozen.
    const readerFile = join(scratch().dir(), "reader.pid");
    const wrapper = ["bash", "-c", 'exec "$@" 2> >(echo $BASHPID > "$0"; exec cat >&2)', readerFile];
    const startDaemon = () => node.startDaemon(config, { wrapper });
    await node.startDriver();
    await node.register();
    await startDaemon();
    await node.startGuard();
    const draws = fc.sample(fc.noBias(fc.nat(999)), { seed, numRuns: 10_000 });
    let drawn = 0;
    const upTo = (most: number) => (draws[drawn++ % draws.length] * most) / 1000;
    const moments = fc.sample(fc.noBias(fc.nat(1000)), { seed: seed + 1, numRuns: 1000 });
    const moment = () => sleep(moments.pop());

    const starts: Start[] = [];
    const attempts = new Set<Promise<Start>>();
    let running = true;
    let hasSlowWorker = true;
    const kubelet = Array.from({ length: kubeletWorkers }, async (_, worker) => {
      while (running) {
        const pod = node.newPod();
        const start = await node.keepTrying(pod, () => {
          // One worker is so slow between its dials that it straddles every change of hands.
          const pauseMs = worker === 0 && hasSlowWorker ? 1500 + upTo(1500) : upTo(sized(400, 60));
          const attempt = node.tryToStart(pod, { pauseMs }).finally(() => attempts.delete(attempt));
          attempts.add(attempt);
          return attempt;
        });
        starts.push(start);
        await node.endPod(pod);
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
      await startDaemon();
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

    const withApiAnswer = async (status: number) => {
      node.api.fault = () => status;
      if (status === 0) node.api.silenceWatches();
      else node.api.dropWatches();
      await until("it stands aside", async () => (await node.serving()) === 0 || sleep(250), 120_000);
      await afterStarts(20);
      node.api.fault = () => undefined;
    };
    /** In these the guard leaves kubelet only about a second between its dials. */
    const withoutSlowWorker = async (mishap: () => Promise<unknown>) => {
      hasSlowWorker = false;
      await Promise.all(attempts);
      await mishap();
      hasSlowWorker = true;
    };

    const mishaps = [
      // Each takes 40 s, and standing-aside.test.ts has both.
      ...(stress ? [() => withApiAnswer(403), () => withApiAnswer(0)] : []),
      async () => {
        node.api.fault = () => 500;
        node.api.dropWatches();
        await sleep(2000);
        node.api.expireVersions();
        node.api.fault = () => undefined;
      },
      async () => {
        const reader = Number(readFileSync(readerFile, "utf8"));
        process.kill(reader, "SIGSTOP");
        await afterStarts(sized(100, 500)).finally(() => process.kill(reader, "SIGCONT"));
      },
      async () => {
        shell(stateDir, "cat /dev/zero > filler || true");
        await afterStarts(30);
        rmSync(join(stateDir, "filler"));
      },
      () =>
        withoutSlowWorker(async () => {
          await node.forceDelete();
          await afterStarts(20);
          await Promise.all([node.startGuard(), startDaemon()]);
        }),
      async () => {
        const pod = await node.newSlowPod();
        expect(await node.tryToStart(pod, { timeoutMs: 3000 })).not.toHaveProperty("groups");
        await node.command("detach");
        starts.push(await node.keepTrying(pod));
        await node.endPod(pod);
        await node.command("reload");
      },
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
        await Promise.all([startDaemon(), moment().then(() => node.guard.child.kill("SIGCONT"))]);
      },
      () => withoutSlowWorker(() => restartGuard("SIGTERM")),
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
    expect([...node.published]).toEqual([]);
    expect(readFileSync("/proc/self/mountinfo", "utf8")).not.toContain(`${node.kubeletDir}/`);
  });
});
