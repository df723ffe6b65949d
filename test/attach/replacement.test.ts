// A driver's pod is replaced, and its sidecars start before the driver does.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdirSync } from "node:fs";
import { connect, createServer } from "node:net";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { describe, it } from "vitest";
import { behaveAs } from "../csi/profiles.ts";
import { Sidecar, startRegistrar } from "../csi/sidecars.ts";
import { describeWith, fuse, useScratch } from "../support/needs.ts";
import { projectRoot, until } from "../support/run.ts";
import { driverName, MiniNode, startedBy } from "./node.ts";

/** "connected", or the errno. */
async function dial(path: string): Promise<string> {
  const socket = connect(path);
  return once(socket, "connect")
    .then(
      () => "connected",
      (error) => error.code,
    )
    .finally(() => socket.destroy());
}

describeWith([fuse], "while a driver is gone", () => {
  const scratch = useScratch();

  /** A node whose driver is a process of its own, so that a kill leaves its socket behind. */
  async function nodeWithDriverProcess() {
    const node = new MiniNode(scratch());
    mkdirSync(node.pluginDir, { recursive: true });
    const script = `const { Driver } = await import("./test/csi/driver.ts");
      await new Driver().listen(process.argv[1]);
      console.log("listening");`;
    const args = ["--import", "tsx", "--input-type=module", "-e", script, node.endpoint];
    const child = spawn(process.execPath, args, { cwd: projectRoot });
    const exited = once(child, "exit");
    const kill = () => child.kill("SIGKILL") && exited;
    scratch().defer(kill);
    await once(child.stdout, "data");
    const registrar = await node.register();
    await node.startDaemon();
    await node.untilAttached();
    return { node, registrar, kill };
  }

  describe.concurrent("its sidecars wait, and then start", () => {
    it.for(["is killed", "stops", "wipes its socket directory"])(
      "after a driver that %s",
      async (end, { expect }) => {
        const killed = end === "is killed" ? await nodeWithDriverProcess() : undefined;
        const node = killed?.node ?? (await new MiniNode(scratch()).start());
        if (end === "wipes its socket directory") behaveAs(node.driver, end);
        killed?.registrar.stop();
        await (killed ? killed.kill() : node.driver.stop());
        await until("the endpoint no longer leads to the proxy", () => !node.isLinked);
        expect(await dial(node.endpoint)).toBe(killed ? "ECONNREFUSED" : "ENOENT");

        const liveness = new Sidecar(node.endpoint);
        const registrar = startRegistrar(
          driverName,
          node.endpoint,
          join(node.kubeletDir, "plugins_registry/new.sock"),
        );
        scratch().defer(async () => (await registrar).stop());
        // Long enough for the daemon to put back a link that was deleted.
        await Promise.race([liveness.started, until("it has waited", () => liveness.refusals > 80)]);
        await node.startDriver();
        await Promise.all([liveness.started, registrar]);
        await node.untilAttached();
        expect(await node.startPod()).toMatchObject(startedBy("volready"));
      },
    );

    it("after a daemon that died with the driver is followed by another", async ({ expect }) => {
      const { node, kill } = await nodeWithDriverProcess();
      await node.daemon.kill("SIGKILL");
      await kill();
      await node.startDaemon();
      await until("the endpoint no longer leads to the proxy", () => !node.isLinked);
      expect(await dial(node.endpoint)).toBe("ECONNREFUSED");
      expect((await node.daemon.call("GET", "/readyz")).body.causes).toMatchObject([
        { cause: "silent-driver" },
      ]);
    });

    it("with a driver that listens long before it serves", async ({ expect }) => {
      const node = await new MiniNode(scratch()).start();
      node.driver.stop();
      await until("the endpoint is gone", () => !existsSync(node.endpoint));
      const mute = createServer((socket) => scratch().defer(() => socket.destroy()));
      await once(mute.listen(node.endpoint), "listening");
      await once(mute, "connection");
      await sleep(4000);
      expect(node.isLinked).toBe(false);
      mute.close();
      await node.startDriver();
      await node.untilAttached();
    });
  });

  it("a walk goes on, since kubelet reaches nobody", async ({ expect }) => {
    const { node, kill } = await nodeWithDriverProcess();
    const pod = await node.newSlowPod();
    expect(await node.tryToStart(pod, { timeoutMs: 3000 })).not.toHaveProperty("groups");
    const states = async () =>
      (await node.daemon.call("GET", "/v1/jobs")).body.jobs.map(({ state }) => state);
    await until("it walks", async () => (await states()).includes("running"));
    await kill();
    await until("the endpoint no longer leads to the proxy", () => !node.isLinked);
    await sleep(2500);
    expect(await states()).toEqual(["running"]);
    await node.startDriver();
    await node.untilAttached();
    await node.endPod(pod);
  });
});
