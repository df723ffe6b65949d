// kubelet publishes a target that is mounted already. Whether its pod runs decides what may be done to its files.
import { mkdirSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import { type ApiServer, startApiServer } from "../kubernetes/api-server.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountBind } from "../support/mounts.ts";
import { describeWith, fuse, mounts, program, useScratch } from "../support/needs.ts";
import { shell } from "../support/run.ts";
import { type Rig, startRig } from "./rig.ts";

const pending = { phase: "Pending", containerStatuses: [{ state: { waiting: {} } }] };
const running = (startedAt = new Date()) => ({
  phase: "Running",
  containerStatuses: [{ state: { running: { startedAt } } }],
});
const initCrashed = {
  ...pending,
  initContainerStatuses: [{ state: { waiting: {} }, lastState: { terminated: { startedAt: new Date() } } }],
};
const [widened, spared] = ["2770", "700"];

describeWith([mounts, fuse, program("openssl")], "a database's directory on a mounted target", () => {
  const scratch = useScratch();
  let api: ApiServer;
  let rig: Rig;
  beforeAll(async () => {
    api = await startApiServer(scratch());
    const kubernetes = { kubeconfig: api.kubeconfig(), nodeName: "node-one" };
    rig = await startRig(scratch(), { policy: "pod" }, { kubernetes });
  });

  const addPod = (status) => api.addPod({ securityContext: { runAsUser: 70 } }, "default", status);
  const modeIn = (root) => shell(root, "stat -c %a db").trim();
  function tree(group) {
    const root = scratch().dir();
    shell(root, `mkdir -m 700 db; touch other; chown 70:2000 db; chgrp ${group} .; chmod 2775 .`);
    return root;
  }

  it.each([
    ["is widened for a pod that is pending", pending, 2000, widened],
    ["is spared once an init container has run", initCrashed, 3000, spared],
    ["is spared behind a running pod, whatever the root's group", running(), 3000, spared],
    ["is widened for a pod that last ran before a reboot", running(new Date(1000)), 3000, widened],
    ["is spared if there is no status and the root has the pod's group", {}, 2000, spared],
    ["is widened if there is no status and the root has another group", {}, 3000, widened],
    ["is spared if the status lags behind kubelet", pending, 2000, spared, "containers"],
  ])("%s", async (_, status, group, mode, kubeletMade = ".") => {
    const root = tree(group);
    const { uid } = addPod(status);
    const volume = rig.volume(root, { podUid: uid });
    for (const path of [volume.target, join(rig.home, "pods", uid, kubeletMade)])
      mkdirSync(path, { recursive: true });
    mountBind(root, volume.target);
    expect([(await volume.publish()).code, modeIn(root)]).toEqual(["OK", mode]);
  });

  it("is spared behind a held pod that kubelet started while the daemon was dead", async () => {
    const storage = await mountFuse(scratch(), { backing: tree(0), cacheSeconds: 0 });
    await storage.inject({ ops: ["chown"], error: "hang", path: "other" });
    scratch().defer(() => storage.clear());
    const pod = addPod(pending);
    const volume = rig.volume(storage.path, { podUid: pod.uid });
    const held = volume.publish();
    await storage.untilHanging();
    await Promise.all([rig.daemon.kill("SIGKILL"), storage.clear(), held]);

    shell(storage.backing, "chgrp -R 2000 .; chmod 2775 .; chmod 00700 db");
    api.changePod(pod, { status: running() });
    await rig.restart();
    expect([(await volume.publish()).code, modeIn(storage.backing)]).toEqual(["OK", spared]);
  });
});
