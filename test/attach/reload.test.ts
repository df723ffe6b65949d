import { readdirSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, it } from "vitest";
import { describeWith, root, useScratch } from "../support/needs.ts";
import { until } from "../support/run.ts";
import { group, MiniNode, type Start, startedBy } from "./node.ts";

/** Starts pods until the returned function is called. */
function keepStarting(node: MiniNode): () => Promise<Start[]> {
  const starts: Start[] = [];
  let running = true;
  const workers = [50, 200, 1000].map(async (pauseMs) => {
    do starts.push(await node.startPod({ pauseMs }));
    while (running);
  });
  return async () => {
    running = false;
    await Promise.all(workers);
    return starts;
  };
}

const spoilt = (starts: Start[]) => starts.filter(({ groups }) => `${groups}` !== `${group},${group}`);

describeWith([root], "reload", () => {
  const scratch = useScratch();

  describe.concurrent("with kubelet at work", () => {
    it("applies new settings, and drops no call", async ({ expect }) => {
      const node = await new MiniNode(scratch()).start();
      const finish = keepStarting(node);
      for (const [modes, mode] of [
        ["keep", 0o600],
        ["kubelet", 0o660],
      ]) {
        node.editConfig({ csi: [{ ...node.entry, modes }] });
        expect(await node.daemon.call("POST", "/v1/reload")).toEqual({
          status: 200,
          body: { changed: ["csi"] },
        });
        expect(await node.startPod()).toEqual({ ...startedBy("volready"), mode });
      }
      expect(spoilt(await finish())).toEqual([]);
    });

    it.for([
      ["a driver is removed", () => []],
      ["passthrough is turned on", (entry) => [{ ...entry, passthrough: true }]],
    ] as const)("still serves whoever heard the capability when %s", async ([, entries], { expect }) => {
      const node = await new MiniNode(scratch()).start();
      const finish = keepStarting(node);
      await until("a pod has started", () => node.driver.callsOf("publish").length);
      const csi = entries(node.entry);
      node.editConfig({ csi });
      expect((await node.command("reload")).stdout).toBe("reloaded; changed: csi\n");
      expect(await node.startPod({ pauseMs: 1500 })).toMatchObject(startedBy("kubelet"));
      if (csi.length === 0) await until("no trace is left", () => readdirSync(node.pluginDir).length === 1);
      expect(spoilt(await finish())).toEqual([]);

      node.editConfig({ csi: [node.entry] });
      await node.command("reload");
      await node.untilAttached();
      expect(await node.startPod()).toMatchObject(startedBy("volready"));
    });

    it("refuses a bad config as a whole, and the old one stays", async ({ expect }) => {
      const node = await new MiniNode(scratch()).start();
      const { socket } = node.daemon;
      const [free, occupied] = ["free.sock", "occupied"].map((name) => join(scratch().dir(), name));
      writeFileSync(occupied, "");
      const keep = { ...node.entry, modes: "keep" };
      const fixed = (listen) => ({
        listen,
        upstream: node.endpoint,
        fsGroupPolicy: "File",
        policy: "always",
      });
      for (const [change, message] of [
        [{ csi: [{ ...keep, polcy: "pod" }] }, /line \d+: csi\[0\].polcy/],
        [{ csi: [keep, fixed(free), fixed(occupied)] }, /occupied.* is no socket/],
        [
          { csi: [keep], socketGroup: 0, limits: { history: 1 } },
          /limits.history, socketGroup cannot change without a restart/,
        ],
      ] as const) {
        node.editConfig(change);
        const { status, stderr } = await node.command("reload", "--socket", socket);
        expect({ status, stderr }).toEqual({ status: 2, stderr: expect.stringMatching(message) });
        expect(await node.startPod()).toEqual({ ...startedBy("volready"), mode: 0o660 });
      }
      expect(statSync(free, { throwIfNoEntry: false })).toBeUndefined();
    });

    it("gives a daemon its first proxy, new allowed paths and another log level", async ({ expect }) => {
      const node = new MiniNode(scratch());
      await node.startDriver();
      const daemon = await node.startDaemon({ csi: undefined, allowedPaths: [] });
      const path = scratch().dir();
      const prepare = async () => (await daemon.call("POST", "/v1/prepare", { path, group })).status;
      expect(await prepare()).toBe(403);

      const listen = join(node.pluginDir, "volready.sock");
      const csi = [{ listen, upstream: node.endpoint, fsGroupPolicy: "File", policy: "always" }];
      node.editConfig({
        csi,
        allowedPaths: [path, `${node.kubeletDir}/pods/*/volumes/*/*`],
        logLevel: "debug",
      });
      expect((await node.command("reload", "--json")).json.changed.sort()).toEqual([
        "allowedPaths",
        "csi",
        "logLevel",
      ]);
      expect([await prepare(), statSync(path).gid]).toEqual([200, group]);
      expect(await node.startPod({ socket: listen })).toMatchObject(startedBy("volready"));
      await until("it logs calls", () => daemon.logs().some(({ msg }) => msg === "CSI call"));
      expect(await daemon.kill("SIGHUP")).toEqual({ code: 0, signal: null });
    });
  });
});
