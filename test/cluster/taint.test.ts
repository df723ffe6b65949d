// The startup taint against a real API server, with the rights that the chart grants. No kubelet is needed.
import { execFileSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { CoreV1Api, KubeConfig, type V1Taint } from "@kubernetes/client-node";
import { pino } from "pino";
import { beforeAll, describe, it } from "vitest";
import { parse, stringify } from "yaml";
import { StartupTaint } from "../../src/daemon/startup-taint.ts";
import { connectCluster } from "../../src/platform/kubernetes/cluster.ts";
import { driverName, MiniNode, startedBy } from "../attach/node.ts";
import { type ControlPlane, startControlPlane } from "../kubelet/control-plane.ts";
import { kubernetesPrograms } from "../kubelet/node.ts";
import { render } from "../packages/helm.ts";
import { startCli } from "../support/cli.ts";
import { describeWith, program, root, useScratch } from "../support/needs.ts";
import { stress, until } from "../support/run.ts";

const key = "volready/not-ready";
const namespace = "default";
const other = { key: "example.com/other", effect: "NoSchedule" };
const tainted = [{ key, effect: "NoSchedule" }, other, { key, value: "true", effect: "NoExecute" }];
const patiently = { timeout: 60_000, interval: 250 };

describeWith([root, program("micromamba", "openssl")], "the startup taint", () => {
  const scratch = useScratch();
  let api: ControlPlane;

  /** A tainted node, and the credentials that volready's pod has there. */
  async function newNode() {
    const name = `node-${randomUUID()}`;
    await api.core.createNode({
      body: { metadata: { name, labels: { pool: "one" } }, spec: { taints: tainted } },
    });
    const spec = {
      nodeName: name,
      serviceAccountName: "volready",
      containers: [{ name: "daemon", image: "none" }],
    };
    await api.core.createNamespacedPod({ namespace, body: { metadata: { name }, spec } });
    const { status } = await api.core.createNamespacedServiceAccountToken({
      namespace,
      name: "volready",
      body: { spec: { audiences: [], boundObjectRef: { apiVersion: "v1", kind: "Pod", name } } },
    });
    const config = parse(readFileSync(api.adminKubeconfig, "utf8"));
    config.users[0].user = { token: status.token };
    const kubeconfig = join(scratch().dir(), "kubeconfig");
    writeFileSync(kubeconfig, stringify(config));
    const asPod = new KubeConfig();
    asPod.loadFromFile(kubeconfig);
    return {
      name,
      kubernetes: { kubeconfig, nodeName: name, startupTaint: key },
      taints: async (): Promise<V1Taint[]> => (await api.core.readNode({ name })).spec.taints ?? [],
      /** As the pod. Gives the API server's refusal, or "done". */
      patch: (op: string, path: string, value?: unknown, node = name) =>
        asPod
          .makeApiClient(CoreV1Api)
          .patchNode({ name: node, body: [{ op, path, value }] })
          .then(
            () => "done",
            (error) => error.body,
          ),
    };
  }

  beforeAll(async () => {
    const programs = await kubernetesPrograms();
    api = await startControlPlane(scratch(), programs);
    const [{ objects }] = await Promise.all([
      render({ drivers: [driverName], startupTaint: true }),
      api.ready,
    ]);
    const items = [
      ...Object.values(objects),
      {
        apiVersion: "storage.k8s.io/v1",
        kind: "CSIDriver",
        metadata: { name: driverName },
        spec: { fsGroupPolicy: "File" },
      },
    ];
    execFileSync(
      join(programs, "bin/kubectl"),
      [`--kubeconfig=${api.adminKubeconfig}`, `--cache-dir=${scratch().dir()}`, "create", "-f", "-"],
      { input: JSON.stringify({ apiVersion: "v1", kind: "List", items }) },
    );
    const { patch } = await newNode();
    await until(
      "the policy is in force",
      async () =>
        /ValidatingAdmissionPolicy/.test(await patch("add", "/metadata/labels/probe", randomUUID())) ||
        sleep(250),
      120_000,
    );
  });

  describe.concurrent("with the chart's rights", () => {
    it("is all that the pod can change, and only on its own node", async ({ expect }) => {
      const [{ patch, taints }, neighbour] = await Promise.all([newNode(), newNode()]);
      const owner = { apiVersion: "v1", kind: "Node", name: "gone", uid: randomUUID() };
      expect(await patch("replace", "/spec/taints", [other], neighbour.name)).toContain(
        "only the node on which",
      );
      expect(await patch("replace", "/spec/taints", [])).toContain("only remove the taint");
      for (const [op, path, value] of [
        ["add", "/spec/unschedulable", true],
        ["add", "/metadata/labels/new", "label"],
        ["remove", "/metadata/labels"],
        ["add", "/metadata/annotations", { new: "annotation" }],
        ["add", "/metadata/ownerReferences", [owner]],
      ]) {
        expect(await patch(op, path, value), path).toContain("denied request");
      }
      expect(await patch("replace", "/spec/taints", [other])).toBe("done");
      expect(await patch("add", "/spec/taints/-", { key, effect: "NoExecute" })).toContain(
        "only remove the taint",
      );
      expect(await patch("add", "/spec/unschedulable", true)).toContain("nothing of a node but its taints");
      expect(await taints()).toEqual([other]);
    });

    it("stays until a registered driver is served, and goes again if an autoscaler puts it back", async ({
      expect,
    }) => {
      const { name, kubernetes, taints } = await newNode();
      const node = new MiniNode(scratch());
      await node.register();
      await node.startDaemon({ kubernetes, csi: [{ driver: driverName, policy: "always" }] });
      await sleep(3000);
      expect(await taints()).toHaveLength(3);
      await node.startDriver();
      await expect.poll(taints, patiently).toEqual([other]);
      expect(node.isLinked).toBe(true);

      await api.core.patchNode({
        name,
        body: [{ op: "replace", path: "/spec/taints", value: [tainted[0]] }],
      });
      await expect.poll(taints, patiently).toEqual([]);
    });

    it("does not wait for a driver that has yet to register, which is attached when it does", async ({
      expect,
    }) => {
      const { kubernetes, taints } = await newNode();
      const node = new MiniNode(scratch());
      await node.startDaemon({ kubernetes, csi: [{ driver: driverName, policy: "always" }] });
      await expect.poll(taints, patiently).toEqual([other]);
      await node.startDriver();
      await node.register();
      await node.untilAttached();
      expect(await node.startPod()).toMatchObject(startedBy("volready"));
    });

    it("goes once the patience is over, with the cause, but stays under onFailure: fail", async ({
      expect,
    }) => {
      const { kubernetes, taints } = await newNode();
      const lines: string[] = [];
      const log = pino({}, { write: (line) => lines.push(line) });
      const cluster = connectCluster({ kubeletDir: scratch().dir(), kubernetes }, log);
      const obstacle = { cause: "the driver does not answer", isBinding: true };
      const taint = new StartupTaint({ cluster, log }, async () => [obstacle], 500);
      scratch().defer(() => {
        taint.lift(undefined);
        cluster.close();
      });
      taint.lift(key);
      await until("it says why the taint stays", () => lines.join().includes("(onFailure: fail)"));
      expect(await taints()).toHaveLength(3);
      obstacle.isBinding = false;
      await until("it says why it gave up", () => lines.join().includes("though volready cannot serve"));
      expect([await taints(), JSON.parse(lines.at(-1)).cause]).toEqual([[other], obstacle.cause]);
    });

    if (stress) {
      it("is removed after two minutes by a daemon that cannot serve, or by the guard of one that never ran", async ({
        expect,
      }) => {
        const [stuck, closed, dead, deadAndClosed] = await Promise.all([1, 2, 3, 4].map(newNode));
        const csi = (onFailure: string) => [{ driver: driverName, policy: "always", onFailure }];
        for (const [{ kubernetes }, onFailure] of [
          [stuck, "continue"],
          [closed, "fail"],
        ]) {
          const node = new MiniNode(scratch());
          await node.register();
          await node.startDaemon({ kubernetes, csi: csi(onFailure) });
        }
        for (const [{ kubernetes }, onFailure] of [
          [deadAndClosed, "fail"],
          [dead, "continue"],
        ]) {
          const file = join(scratch().dir(), "config.yaml");
          const kubeletDir = scratch().dir();
          writeFileSync(
            file,
            stringify({ kubeletDir, socket: join(kubeletDir, "none.sock"), kubernetes, csi: csi(onFailure) }),
          );
          const guard = startCli(["guard", "--config", file]);
          scratch().defer(() => guard.child.kill("SIGKILL") && guard.finished);
        }
        const counts = () =>
          Promise.all(
            [stuck, closed, dead, deadAndClosed].map(async ({ taints }) => (await taints()).length),
          );
        expect(await counts()).toEqual([3, 3, 3, 3]);
        await expect.poll(counts, { timeout: 300_000, interval: 2000 }).toEqual([1, 3, 1, 3]);
        await sleep(10_000);
        expect(await counts()).toEqual([1, 3, 1, 3]);
      });
    }
  });
});
