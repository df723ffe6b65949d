import { once } from "node:events";
import {
  chmodSync,
  chownSync,
  existsSync,
  readdirSync,
  rmSync,
  statSync,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import { connect } from "node:net";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { describe, it } from "vitest";
import { startApiServer } from "../kubernetes/api-server.ts";
import { metricValue } from "../support/daemon.ts";
import { describeWith, program, root, useScratch } from "../support/needs.ts";
import { until } from "../support/run.ts";
import { driverName, MiniNode, startedBy } from "./node.ts";

const attached = async ({ daemon }) =>
  metricValue(await daemon.metrics(), "volready_csi_attached", { driver: driverName });
const readiness = ({ daemon }) => daemon.call("GET", "/readyz");

// Most of these wait for a lease to run out, so they run side by side.
describeWith([root, program("openssl")], "attaching to a driver by name", () => {
  const scratch = useScratch();

  describe.concurrent("with a daemon that works", () => {
    it("serves the named driver, touches no other, and leaves no trace after an orderly stop", async ({
      expect,
    }) => {
      const node = new MiniNode(scratch());
      const other = join(scratch().dir(), "csi.sock");
      await node.startDriver(other);
      await node.register("other.example.com", other);
      await node.start();
      expect(await node.startPod()).toMatchObject(startedBy("volready"));
      expect(await node.startPod({ socket: other })).toMatchObject(startedBy("kubelet"));
      expect([await attached(node), (await readiness(node)).status]).toEqual([1, 200]);
      expect(node.daemon.stderr()).not.toContain("not attached");

      // kubelet hears the capability just before the stop, and is slow to publish.
      const asked = node.driver.callsOf("capabilities").length;
      const slow = node.startPod({ pauseMs: 3000 });
      await until("kubelet has asked", () => node.driver.callsOf("capabilities").length > asked);
      const stopped = node.daemon.kill("SIGTERM");
      const outcomes = new Set<string>();
      while (node.isLinked) outcomes.add((await node.startPod({ pauseMs: 200 })).outcome);
      expect(await slow).toMatchObject(startedBy("volready"));
      expect([...outcomes].filter((outcome) => outcome !== "volready")).toEqual(["kubelet"]);
      expect((await stopped).code).toBe(0);
      expect(await node.startPod()).toMatchObject(startedBy("kubelet"));
      expect(readdirSync(node.pluginDir)).toEqual(["csi.sock"]);
      expect(readdirSync(node.kubeletDir).sort()).toEqual(["plugins", "plugins_registry", "pods"]);
    });

    it("waits for a driver, and follows it through restarts and the loss of any socket", async ({
      expect,
    }) => {
      const node = new MiniNode(scratch());
      await node.startDaemon();
      expect([await attached(node), (await readiness(node)).status]).toEqual([0, 200]);
      await node.startDriver();
      chownSync(node.endpoint, 1000, 1000);
      chmodSync(node.endpoint, 0o660);
      await node.register();
      await node.untilAttached();
      expect(statSync(node.endpoint)).toMatchObject({ uid: 1000, gid: 1000, mode: 0o140660 });

      const mishaps = [
        () => rmSync(`${node.endpoint}.volready`),
        () => rmSync(node.endpoint),
        () => node.startDriver(),
        async () => {
          node.driver.stop();
          rmSync(node.pluginDir, { recursive: true });
          await until("it says so", async () => (await readiness(node)).status === 503);
          expect(existsSync(node.pluginDir)).toBe(false);
          await node.startDriver();
        },
      ];
      for (const mishap of mishaps) {
        await mishap();
        await node.untilAttached();
        const published = node.driver.callsOf("publish").length;
        expect(await node.startPod()).toMatchObject(startedBy("volready"));
        expect(node.driver.callsOf("publish")).toHaveLength(published + 1);
      }
    });

    it("stays detached until a reload", async ({ expect }) => {
      const node = await new MiniNode(scratch()).start();
      expect((await node.command("detach", "--json")).json).toEqual({ detached: [node.endpoint] });
      await until("the proxy's socket is gone", () => readdirSync(node.pluginDir).length === 1);
      expect((await node.command("detach")).stdout).toBe("no driver was attached\n");
      expect(await node.startPod()).toMatchObject(startedBy("kubelet"));
      expect(await attached(node)).toBe(0);
      expect(await readiness(node)).toMatchObject({
        status: 503,
        body: {
          causes: [
            { cause: "not-attached", socket: node.endpoint, message: expect.stringContaining("detach") },
          ],
        },
      });
      expect((await node.command("reload")).status).toBe(0);
      await node.untilAttached();
    });

    it("leaves alone an endpoint that is another program's symlink, and says why", async ({ expect }) => {
      const node = new MiniNode(scratch());
      await node.startDriver(join(node.pluginDir, "real.sock"));
      symlinkSync("real.sock", node.endpoint);
      await node.register();
      await node.startDaemon();
      await expect
        .poll(async () => (await readiness(node)).body.causes[0]?.message, { timeout: 30_000 })
        .toBe("that path is no socket");
      expect(await node.startPod()).toMatchObject(startedBy("kubelet"));
    });

    it("does not attach while it cannot learn the driver's fsGroupPolicy", async ({ expect }) => {
      const node = new MiniNode(scratch());
      await node.startDriver();
      await node.register();
      const kubernetes = { kubeconfig: join(node.kubeletDir, "absent") };
      await node.startDaemon({ kubernetes, csi: [{ driver: driverName, policy: "always" }] });
      await expect
        .poll(async () => (await readiness(node)).body.causes[0]?.message, { timeout: 30_000 })
        .toMatch(/fsGroupPolicy is not known \((?!no answer yet)/);
      expect(await node.startPod()).toMatchObject(startedBy("kubelet"));
    });

    it("follows the fsGroupPolicy of the CSIDriver object", async ({ expect }) => {
      const api = await startApiServer(scratch());
      const declare = (fsGroupPolicy) =>
        api.objects.set(`/apis/storage.k8s.io/v1/csidrivers/${driverName}`, { spec: { fsGroupPolicy } });
      declare("None");
      const node = await new MiniNode(scratch()).start({
        kubernetes: { kubeconfig: api.kubeconfig(), nodeName: "node-one" },
        csi: [{ driver: driverName, policy: "always" }],
      });
      expect((await node.startPod()).groups).toEqual([0, 0]);
      expect(node.daemon.stderr()).not.toContain("fsGroupPolicy is not known");
      declare("File");
      await node.daemon.call("POST", "/v1/reload");
      await expect.poll(() => node.startPod(), { timeout: 30_000 }).toMatchObject(startedBy("volready"));
    });

    it("has doctor tell an attached driver from a misspelt one and from one that is elsewhere", async ({
      expect,
    }) => {
      const node = new MiniNode(scratch());
      await node.start({
        csi: [driverName, "disk.exampel.com", "files.vendor.io"].map((driver) => ({ ...node.entry, driver })),
      });
      const { checks } = (await node.command("doctor", "--json")).json;
      expect(checks.filter(({ name }) => ["proxy", "allowed-paths"].includes(name))).toMatchObject([
        { status: "ok", detail: expect.stringContaining(node.endpoint) },
        { status: "warn", detail: expect.stringContaining(`did you mean ${driverName}?`) },
        { status: "note" },
      ]);
    });

    it("does not call a driver unregistered while its registrar is slow to answer", async ({ expect }) => {
      const node = new MiniNode(scratch());
      await node.startDriver();
      const { handlers } = await node.register();
      const { pluginInfo } = handlers;
      handlers.pluginInfo = (request) => sleep(1200).then(() => pluginInfo(request));
      await node.startDaemon();
      await node.untilAttached();
      expect(node.daemon.stderr()).not.toContain("no such driver");
    });

    it("has doctor warn of a sidecar that keeps its connection", async ({ expect }) => {
      const node = await new MiniNode(scratch()).start();
      const sidecars = async () =>
        (await node.command("doctor", "--json")).json.checks.filter(({ name }) => name === "sidecars");
      expect(await sidecars()).toEqual([]);
      const sidecar = connect(node.endpoint).resume();
      await until("it is counted", async () =>
        metricValue(await node.daemon.metrics(), "volready_csi_lasting_connections"),
      );
      expect(await sidecars()).toMatchObject([
        { status: "warn", detail: expect.stringContaining("keep a connection") },
      ]);
      await once(sidecar.end(), "close");
    });

    it("keeps a second daemon away from an attached driver", async ({ expect }) => {
      const node = await new MiniNode(scratch()).start();
      const second = new MiniNode(scratch());
      await second.startDaemon({ kubeletDir: node.kubeletDir });
      await expect
        .poll(async () => (await readiness(second)).body.causes[0]?.message, { timeout: 30_000 })
        .toMatch(/another process/);
      await second.daemon.kill("SIGTERM");
      expect(await node.startPod()).toMatchObject(startedBy("volready"));
    });
  });

  describe.concurrent("with a daemon that fails", () => {
    it("the guard lets kubelet past a dead daemon, and a new one attaches again", async ({ expect }) => {
      const node = await new MiniNode(scratch()).start();
      await node.startGuard();
      await node.daemon.kill("SIGKILL");
      expect(await node.startPod()).toEqual({ outcome: "UNAVAILABLE" });
      await node.untilDirect();
      expect(await node.startPod()).toMatchObject(startedBy("kubelet"));
      await node.startDaemon();
      await node.untilAttached();
      expect(await node.startPod()).toMatchObject(startedBy("volready"));
    });

    it("the guard lets kubelet past a hung daemon, which then does not send the answer that it owed", async ({
      expect,
    }) => {
      const node = await new MiniNode(scratch()).start();
      await node.startGuard();
      const { capabilities } = node.driver.handlers;
      node.driver.handlers.capabilities = (request) => {
        node.driver.handlers.capabilities = capabilities;
        process.kill(node.daemon.pid, "SIGSTOP");
        return capabilities?.(request);
      };
      const owed = node.hearsCapability();
      await node.untilDirect();
      expect(await node.startPod()).toMatchObject(startedBy("kubelet"));
      // A daemon that has attached again may rightly send it.
      await node.command("detach");
      process.kill(node.daemon.pid, "SIGCONT");
      expect(await owed).toBe("UNAVAILABLE");
      const cuts = metricValue(await node.daemon.metrics(), "volready_csi_connections_cut_total");
      expect([cuts, node.daemon.stderr().includes("a connection was cut")]).toEqual([1, true]);
      await node.command("reload");
      await node.untilAttached();
    });

    it("a daemon that stalls and keeps the socket drops no call", async ({ expect }) => {
      const node = await new MiniNode(scratch()).start();
      const { publish } = node.driver.handlers;
      node.driver.handlers.publish = async (request) => {
        process.kill(node.daemon.pid, "SIGSTOP");
        await sleep(6000);
        process.kill(node.daemon.pid, "SIGCONT");
        return publish?.(request);
      };
      expect(await node.startPod()).toMatchObject(startedBy("volready"));
    });

    it("a forced deletion hands the socket back, though kubelet has just heard the capability", async ({
      expect,
    }) => {
      const node = await new MiniNode(scratch()).start();
      await node.startGuard();
      expect(await node.hearsCapability()).toBe(true);
      await node.forceDelete();
      expect(node.guard.output.stderr).toContain("kubelet now reaches the driver directly");
      expect(await node.startPod()).toMatchObject(startedBy("kubelet"));
    });

    it("a daemon that follows several crashes waits before it attaches, unless it is reloaded", async ({
      expect,
    }) => {
      const node = await new MiniNode(scratch()).start();
      const restart = () => node.daemon.kill("SIGKILL").then(() => node.startDaemon());
      for (let crashes = 1; crashes < 3; crashes++) await restart().then(() => node.untilAttached());
      expect(node.daemon.stderr()).not.toContain("crashed");
      await restart();
      await until("it says why it waits", () => node.daemon.stderr().includes("the last 3 daemons crashed"));
      await node.untilAttached();

      writeFileSync(join(node.daemon.stateDir, "crashes.json"), '{"version":1,"crashes":20}');
      await restart();
      await node.untilDirect();
      expect(await node.startPod()).toMatchObject(startedBy("kubelet"));
      await node.command("reload");
      await node.untilAttached();
      await restart();
      await node.untilAttached();
      expect(node.daemon.stderr()).not.toContain("crashed");
    });

    it("a guard that is told to stop first hands back what a dead daemon left", async ({ expect }) => {
      const node = await new MiniNode(scratch()).start();
      await node.startGuard();
      await node.daemon.kill("SIGKILL");
      node.guard.child.kill("SIGTERM");
      expect((await node.guard.finished).status).toBe(0);
      expect(await node.startPod()).toMatchObject(startedBy("kubelet"));
      expect(readdirSync(node.pluginDir)).toEqual(["csi.sock"]);
      expect(existsSync(join(node.kubeletDir, "volready"))).toBe(false);
    });

    it("a guard that is told to stop leaves a working daemon attached", async ({ expect }) => {
      const node = await new MiniNode(scratch()).start();
      await node.startGuard();
      node.guard.child.kill("SIGTERM");
      expect((await node.guard.finished).status).toBe(0);
      expect(await node.startPod()).toMatchObject(startedBy("volready"));
    });

    it("detach needs neither daemon nor guard", async ({ expect }) => {
      const node = await new MiniNode(scratch()).start();
      await node.daemon.kill("SIGKILL");
      expect((await node.command("detach")).stdout).toBe(`handed back ${node.endpoint}\n`);
      expect(await node.startPod()).toMatchObject(startedBy("kubelet"));
      await node.startDaemon();
      await node.untilAttached();
    });
  });
});
