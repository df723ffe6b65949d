// A daemon that is alive, and cannot help. Most of these wait 30 s for it to stand aside, so they run side by side.
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { describe, it, vi } from "vitest";
import { describeWith, mounts, program, useScratch } from "../support/needs.ts";
import { until } from "../support/run.ts";
import { driverName, MiniNode, startedBy } from "./node.ts";

vi.setConfig({ maxConcurrency: 12 });

const causesOf = async ({ daemon }) =>
  (await daemon.call("GET", "/readyz")).body.causes.map(({ cause }) => cause);
const isMounted = ({ target }) => readFileSync("/proc/self/mountinfo", "utf8").includes(` ${target} `);
const slowly = (what, probe) => until(what, () => sleep(500).then(probe), 150_000);
const runningJobs = async ({ daemon }) =>
  (await daemon.call("GET", "/v1/jobs")).body.jobs.filter(({ state }) =>
    ["queued", "running"].includes(state),
  );

describeWith([mounts, program("openssl", "g++")], "a daemon that cannot help", () => {
  const scratch = useScratch();

  async function startNode(entry = {}, config = {}) {
    const node = new MiniNode(scratch());
    node.config = { ...(await node.withApiServer(entry)), ...config };
    await node.start(node.config);
    await until("it watches", () => node.api.watchCount() > 0);
    return node;
  }

  /** Leaves kubelet between two tries, with the volume mounted and its walk under way. */
  async function holdPod(node: MiniNode) {
    const pod = await node.newSlowPod();
    await until("its walk runs", async () => {
      await node.tryToStart(pod, { timeoutMs: 3000 });
      return (await pod.storage.stats()).calls.chown > 0;
    });
    return pod;
  }

  describe.concurrent("gets out of the way", () => {
    it.for([
      ["refuses", 403, (api) => api.dropWatches()],
      ["hangs", 0, (api) => api.silenceWatches()],
    ] as const)(
      "while the API server %s, says so, and comes back by itself",
      async ([, status, cut], { expect }) => {
        // The label needs the pod too, also for a publish that carries no group.
        const node = await startNode({ label: "pod" });
        const held = await holdPod(node);
        expect(await node.serving()).toBe(1);
        node.api.fault = () => status;
        cut(node.api);
        expect(await node.keepTrying(node.newPod())).toMatchObject(startedBy("kubelet"));
        expect([await node.serving(), await causesOf(node)]).toEqual([
          0,
          ["unreadable-pods", "standing-aside"],
        ]);
        const said = (text) =>
          node.daemon.logs().filter(({ msg, driver }) => msg.includes(text) && driver === driverName);

        // kubelet now walks the held volume itself, so volready's walk must not go on behind it.
        expect(await node.tryToStart(held)).toMatchObject(startedBy("kubelet"));
        expect(await runningJobs(node)).toEqual([]);
        if (status === 403) {
          const { checks } = (await node.command("doctor", "--json")).json;
          expect(checks.map(({ detail }) => detail).join("\n")).toMatch(
            /standing-aside.*kubelet walks.*answered 403/,
          );
        }

        node.api.fault = () => undefined;
        await slowly("it serves again", () => node.serving());
        expect(await node.startPod()).toMatchObject(startedBy("volready"));
        expect([await causesOf(node), said("standing aside").length, said("serving again").length]).toEqual([
          [],
          1,
          1,
        ]);
        await node.endPod(held);
      },
    );

    it("but not with onFailure: fail", async ({ expect }) => {
      const node = await startNode({ onFailure: "fail" });
      node.api.fault = () => 403;
      node.api.dropWatches();
      await slowly("it gives up serving", async () => (await node.serving()) === 0);
      const pod = node.newPod();
      expect([await node.hearsCapability(), await node.tryToStart(pod)]).toEqual([
        true,
        { outcome: "UNAVAILABLE" },
      ]);
      node.api.fault = () => undefined;
      expect(await node.keepTrying(pod)).toMatchObject(startedBy("volready"));
    });

    it.for([
      ["its node's name is wrong", {}, { nodeName: "node-two" }],
      ["allowedPaths leaves the target out", { allowedPaths: [] }, {}],
    ] as const)("of a pod that it refuses because %s", async ([, config, spec], { expect }) => {
      const node = await startNode({}, config);
      const pod = node.newPod({ spec });
      expect(await node.tryToStart(pod)).not.toHaveProperty("groups");
      await until("it says so", () =>
        node.tryToStart(pod).then(async () => (await causesOf(node)).includes("refused-publish")),
      );
      expect(await node.keepTrying(pod)).toMatchObject(startedBy("kubelet"));
      await slowly("it serves again", () => node.serving());
    });

    it("of a pod with a bad attribute, and goes on serving the others", async ({ expect }) => {
      const node = await startNode({ allowAttributes: ["modes"] });
      const pod = node.newPod({ attributes: { "volready/modes": "keep-privat" } });
      expect(await node.tryToStart(pod)).toEqual({ outcome: "ABORTED" });
      expect(await node.keepTrying(pod)).toEqual({ ...startedBy("volready"), mode: 0o660 });
      await until("the pod is told", () =>
        node.api.events.some(({ message }) => /keep-private/.test(message)),
      );
      expect(node.daemon.stderr()).not.toContain("standing aside");
    });

    it("when it is detached during a held publish", async ({ expect }) => {
      const node = await startNode();
      const pod = await holdPod(node);
      await node.command("detach");
      expect(await runningJobs(node)).toEqual([]);
      expect(await node.tryToStart(pod)).toMatchObject(startedBy("kubelet"));
      await node.endPod(pod);
      expect(isMounted(pod)).toBe(false);
    });

    it.for([
      ["is gone", (api, metadata) => api.deletePod(metadata)],
      [
        "is still terminating",
        (api, metadata) =>
          api.changePod(metadata, { metadata: { ...metadata, deletionTimestamp: new Date() } }),
      ],
    ] as const)(
      "of a held volume whose pod was deleted while it was dead, and %s",
      async ([, remove], { expect }) => {
        const node = await startNode();
        const [dropped, started] = [await holdPod(node), await holdPod(node)];
        await node.daemon.kill("SIGKILL");
        remove(node.api, dropped.metadata);
        // kubelet started the other pod while the daemon was away, and its container is still shutting down.
        node.api.changePod(started.metadata, {
          metadata: { ...started.metadata, deletionTimestamp: new Date() },
          status: { containerStatuses: [{ state: { running: {} } }] },
        });
        await node.startDaemon(node.config);
        await slowly("the driver has unpublished it", () => !node.published.has(dropped.target));
        expect([isMounted(dropped), isMounted(started)]).toEqual([false, true]);
        await node.endPod(started);
      },
    );
  });
});
