// Pods that kubelet starts while volready is away.
import { mkdirSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { expect, it } from "vitest";
import { metricValue } from "../support/daemon.ts";
import { describeWith, mounts, program, useScratch } from "../support/needs.ts";
import { until } from "../support/run.ts";
import { driverName, group, MiniNode } from "./node.ts";

describeWith([mounts, program("openssl")], "a mount that volready missed", () => {
  const scratch = useScratch();
  const secondsAgo = (seconds: number) => new Date(Date.now() - seconds * 1000).toISOString();

  async function setUp() {
    const node = new MiniNode(scratch());
    const config = await node.withApiServer({ modes: "keep-private" });
    await node.startDriver();
    await node.register();

    /** As kubelet does, with no daemon in between. */
    async function startUnseen(securityContext: object, startedAt: string, driver = driverName) {
      const volumeId = scratch().dir();
      const pod = node.newPod({ volumeId, spec: { securityContext } });
      mkdirSync(dirname(pod.target), { recursive: true });
      writeFileSync(
        join(dirname(pod.target), "vol_data.json"),
        JSON.stringify({ driverName: driver, volumeHandle: volumeId }),
      );
      await node.driver.handlers.publish({ volumeId, targetPath: pod.target });
      node.api.changePod(pod.metadata, {
        status: { phase: "Running", containerStatuses: [{ state: { running: { startedAt } } }] },
      });
      return pod.metadata.uid;
    }
    const count = async () =>
      metricValue(await node.daemon.metrics(), "volready_csi_missed_mounts_total", { driver: driverName });
    const told = () => node.api.events.filter(({ reason }) => reason === "StartedWithoutVolready");
    return { node, config, startUnseen, count, told };
  }

  it("is counted once, and told if a setting would have applied, but not for a pod from before the install", async () => {
    const { node, config, startUnseen, count, told } = await setUp();
    await startUnseen({ fsGroup: group }, secondsAgo(5));
    await node.startDaemon(config);
    await node.untilAttached();
    await node.daemon.kill("SIGTERM");

    const withGroup = await startUnseen({ fsGroup: group }, secondsAgo(-1));
    await startUnseen({}, secondsAgo(-1));
    await startUnseen({ fsGroup: group }, secondsAgo(-1), "other.example.com");
    await node.startDaemon(config);
    await until("both are counted", async () => (await count()) === 2);
    await until("one is told", () => told().length > 0);
    expect(told()).toMatchObject([
      { involvedObject: { uid: withGroup }, message: expect.stringContaining("settings: modes") },
    ]);

    await node.daemon.kill("SIGTERM");
    await startUnseen({}, secondsAgo(-1));
    await node.startDaemon(config);
    await until("the new one is counted", count);
    expect([await count(), told().length]).toEqual([1, 1]);
  });

  it("is told on a new node, where the pod was quicker than volready's image", async () => {
    const { node, config, startUnseen, count, told } = await setUp();
    const own = node.api.addPod({}, "kube-system", { phase: "Running", startTime: secondsAgo(20) });
    await startUnseen({ fsGroup: group }, secondsAgo(10));
    await node.startDaemon(config, { env: { POD_UID: own.uid } });
    await until("it is told", () => told().length === 1);
    expect(await count()).toBe(1);
  });
});
