// What /readyz and doctor say about a proxy, and how it meets the loss of its socket and an orderly stop.
import { mkdirSync, rmSync } from "node:fs";
import { dirname } from "node:path";
import { beforeAll, beforeEach, expect, it } from "vitest";
import { type ApiServer, startApiServer } from "../kubernetes/api-server.ts";
import { runCli } from "../support/cli.ts";
import { describeWith, mounts, program, useScratch } from "../support/needs.ts";
import { until } from "../support/run.ts";
import { Driver } from "./driver.ts";
import { type Rig, startRig } from "./rig.ts";

const scratch = useScratch();

const readiness = ({ daemon }: Rig) => daemon.call("GET", "/readyz");
const notReady = (cause: string, socket: string) => ({ status: 503, body: { causes: [{ cause, socket }] } });

async function doctor({ daemon }: Rig) {
  const { status, json } = await runCli(["doctor", "--json", "--config", daemon.configFile], {
    stateDir: daemon.stateDir,
  });
  return {
    status,
    ...Object.fromEntries(json.checks.map(({ name, status, detail }) => [name, `${status}: ${detail}`])),
  };
}

describeWith([mounts, program("openssl")], "a proxy's health", () => {
  let api: ApiServer;
  let rig: Rig;
  beforeAll(async () => {
    api = await startApiServer(scratch());
    rig = await startRig(
      scratch(),
      { policy: "pod", fsGroupPolicy: "ReadWriteOnceWithFSType", allowAttributes: ["modes"] },
      {
        kubernetes: { kubeconfig: api.kubeconfig(), nodeName: "node-one" },
        metrics: { listen: "127.0.0.1:0" },
      },
    );
  });
  beforeEach(() => {
    api.reset();
    api.addPod({ volumes: [{ name: "data", persistentVolumeClaim: { claimName: "data" } }] });
    api.addClaim("data", { volumeName: "pv" });
    api.objects.set("/api/v1/persistentvolumes/pv", { spec: {} });
  });

  it("is good when a call reaches the driver and a pod is read", async () => {
    expect(await readiness(rig)).toEqual({ status: 200, body: { status: "ok", causes: [] } });
    const proxied = () =>
      rig.metric("volready_csi_calls_total", { method: "NodeGetCapabilities", code: "OK" });
    expect(await proxied()).toBeFalsy();
    expect(await doctor(rig)).toMatchObject({
      status: 0,
      proxy: expect.stringMatching(/^ok: .*offers VOLUME_MOUNT_GROUP/),
      pods: 'ok: read 1 pod of node "node-one"',
      claims: 'ok: read claim "data"',
      "access-modes": expect.stringMatching(/^ok/),
      // The rig's pods are not in kubeletDir.
      "allowed-paths": expect.stringMatching(/^warn/),
    });
    expect(await proxied()).toBe(1);
  });

  it("has doctor warn where PersistentVolumes may not be read", async () => {
    api.fault = (url) => (url.includes("/persistentvolumes/") ? 403 : undefined);
    expect(await doctor(rig)).toMatchObject({
      status: 0,
      "access-modes": expect.stringMatching(/^warn: .*gets no group.*403/),
    });
  });

  it("names unreadable pods, also on the metrics port, while the daemon stays live", async () => {
    api.fault = () => 403;
    expect(await readiness(rig)).toMatchObject(notReady("unreadable-pods", rig.listen));
    const { metrics: address } = rig.daemon.logs().find(({ msg }) => msg === "ready");
    const statusOf = async (route) => (await fetch(`http://${address}${route}`)).status;
    expect([await statusOf("/readyz"), await statusOf("/healthz")]).toEqual([503, 200]);
    expect(await doctor(rig)).toMatchObject({ status: 1, pods: expect.stringMatching(/^fail: .*403/) });
  });

  it("names a lost socket, and listens again when it can", async () => {
    // The daemon would have to delete a directory to listen here.
    process.kill(rig.daemon.pid, "SIGSTOP");
    rmSync(rig.listen);
    mkdirSync(rig.listen);
    process.kill(rig.daemon.pid, "SIGCONT");
    expect(await readiness(rig)).toMatchObject(notReady("lost-listener", rig.listen));
    expect(await doctor(rig)).toMatchObject({
      status: 1,
      proxy: expect.stringMatching(/^fail: .*UNAVAILABLE/),
      readiness: expect.stringMatching(/^fail: lost-listener/),
    });
    rmSync(dirname(rig.listen), { recursive: true });
    await until("it listens again", async () => (await rig.call("info")).code === "OK");
    expect((await readiness(rig)).status).toBe(200);
  });

  it("names a silent driver", async () => {
    rig.driver.stop();
    expect(await readiness(rig)).toMatchObject(notReady("silent-driver", rig.upstream));
    expect(await doctor(rig)).toMatchObject({
      status: 1,
      readiness: expect.stringMatching(/^fail: silent-driver/),
    });
    const driver = await new Driver().listen(rig.upstream);
    scratch().defer(() => driver.stop());
    expect((await readiness(rig)).status).toBe(200);
  });

  it("finishes a publish that the driver is working on when the daemon is told to stop", async () => {
    const own = await startRig(scratch());
    const { publish } = own.driver.handlers;
    let stopped: Promise<unknown>;
    own.driver.handlers.publish = async (request) => {
      stopped = own.daemon.kill("SIGTERM");
      await until("it is stopping", async () => (await readiness(own)).body.causes[0]?.cause === "stopping");
      return publish(request);
    };
    const volume = own.volume(scratch().dir(), { group: "" });
    expect((await volume.publish()).code).toBe("OK");
    expect(volume.mountOptions()).toHaveLength(1);
    expect(await stopped).toMatchObject({ code: 0 });
  });
});
