// `volready why` against the real API server and its access control. The real daemon posts the events, and the
// test does what kubelet would: it publishes, reports a failed call, and writes the pod's status.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { KubeConfig, RbacAuthorizationV1Api } from "@kubernetes/client-node";
import { beforeAll, expect, it } from "vitest";
import { parse, stringify } from "yaml";
import { type Rig, startRig } from "../csi/rig.ts";
import { heldTree, smallTree } from "../daemon/setup.ts";
import { type ControlPlane, startControlPlane } from "../kubelet/control-plane.ts";
import { kubernetesPrograms } from "../kubelet/node.ts";
import { documented } from "../packages/documented.ts";
import { prepareAsKubelet } from "../starts/setup.ts";
import { runCli } from "../support/cli.ts";
import { describeWith, fuse, program, useScratch } from "../support/needs.ts";
import { shell, until } from "../support/run.ts";

const namespace = "default";

describeWith([fuse, program("micromamba", "openssl")], "volready why", () => {
  const scratch = useScratch();
  let api: ControlPlane;
  let rig: Rig;
  /** A kubeconfig that may read only pods and events, and one that may read only pods. */
  let tenant: string;
  let blind: string;

  async function userWhoMayRead(name: string, resources: string[]): Promise<string> {
    const config = new KubeConfig();
    config.loadFromFile(api.adminKubeconfig);
    const rbac = config.makeApiClient(RbacAuthorizationV1Api);
    const metadata = { name };
    await api.core.createNamespacedServiceAccount({ namespace, body: { metadata } });
    const rules = [{ apiGroups: [""], resources, verbs: ["get", "list"] }];
    await rbac.createNamespacedRole({ namespace, body: { metadata, rules } });
    const roleRef = { apiGroup: "rbac.authorization.k8s.io", kind: "Role", name };
    const subjects = [{ kind: "ServiceAccount", name, namespace }];
    await rbac.createNamespacedRoleBinding({ namespace, body: { metadata, roleRef, subjects } });
    const { status } = await api.core.createNamespacedServiceAccountToken({
      namespace,
      name,
      body: { spec: {} },
    });
    const file = join(scratch().dir(), "kubeconfig");
    const users = [{ name: "admin", user: { token: status.token } }];
    writeFileSync(file, stringify({ ...parse(readFileSync(api.adminKubeconfig, "utf8")), users }));
    return file;
  }

  beforeAll(async () => {
    api = await startControlPlane(scratch(), await kubernetesPrograms());
    await api.ready;
    [tenant, blind] = await Promise.all([
      userWhoMayRead("tenant", ["pods", "events"]),
      userWhoMayRead("blind", ["pods"]),
    ]);
    rig = await startRig(
      scratch(),
      { policy: "pod" },
      { kubernetes: { kubeconfig: api.adminKubeconfig, nodeName: "one" } },
    );
    for (const [name, nodeName] of [
      ["volready-aaa", "three"],
      ["volready-abc", "one"],
    ]) {
      const metadata = { name, labels: { "app.kubernetes.io/name": "volready" } };
      const spec = { nodeName, containers: [{ name: "daemon", image: "none" }] };
      const body = await api.core.createNamespacedPod({ namespace: "kube-system", body: { metadata, spec } });
      body.status.conditions = [{ type: "Ready", status: "True" }];
      await api.core.replaceNamespacedPodStatus({ namespace: "kube-system", name, body });
    }
  });

  async function addClaim(name: string, source: object = { csi: { driver: "test", volumeHandle: name } }) {
    const [accessModes, storage] = [["ReadWriteOnce"], { storage: "1Gi" }];
    const volume = { metadata: { name: `pv-${name}` }, spec: { accessModes, capacity: storage, ...source } };
    await api.core.createPersistentVolume({ body: volume });
    const spec = { accessModes, resources: { requests: storage }, volumeName: `pv-${name}` };
    await api.core.createNamespacedPersistentVolumeClaim({ namespace, body: { metadata: { name }, spec } });
  }

  async function addPod(name: string, claims: string[], more: object = {}) {
    const spec = {
      nodeName: "one",
      securityContext: { runAsUser: 1000, fsGroup: 2000 },
      volumes: claims.map((claimName, at) => ({ name: `v${at}`, persistentVolumeClaim: { claimName } })),
      containers: [{ name: "main", image: "none" }],
      ...more,
    };
    const { uid } = (await api.core.createNamespacedPod({ namespace, body: { metadata: { name }, spec } }))
      .metadata;
    return {
      publish(claim: string, path: string, options = {}) {
        const { request } = rig.volume(path, { podUid: uid });
        return rig.call(
          "publish",
          { ...request, targetPath: request.targetPath.replace("/pv/", `/pv-${claim}/`) },
          options,
        );
      },
      async setStatus(state: object, startTime = new Date()) {
        const body = await api.core.readNamespacedPod({ namespace, name });
        const containerStatuses = [
          { name: "main", image: "none", imageID: "", ready: false, restartCount: 0, state },
        ];
        body.status = { phase: "running" in state ? "Running" : "Pending", startTime, containerStatuses };
        await api.core.replaceNamespacedPodStatus({ namespace, name, body });
      },
      warnAsKubelet(reason: string, message: string) {
        const involvedObject = { kind: "Pod", namespace, name, uid };
        const event = {
          type: "Warning",
          reason,
          message,
          source: { component: "kubelet" },
          lastTimestamp: new Date(),
        };
        const body = { metadata: { generateName: name }, involvedObject, ...event };
        return api.core.createNamespacedEvent({ namespace, body });
      },
    };
  }

  const running = { running: { startedAt: new Date() } };
  const creating = { waiting: { reason: "ContainerCreating" } };
  const why = (pod: string, kubeconfig: string, ...flags: string[]) =>
    runCli(["why", `${namespace}/${pod}`, ...flags], { env: { KUBECONFIG: kubeconfig } });
  const explained = async (pod: string, kubeconfig = api.adminKubeconfig) =>
    (await why(pod, kubeconfig, "--json")).json;

  it("tells a user who may read only the pod and its events what was done to each of three claims", async () => {
    const groups = { fresh: 0, again: 2000, moved: 3000 };
    await Promise.all(Object.keys(groups).map((claim) => addClaim(claim)));
    const pod = await addPod("three", Object.keys(groups));
    for (const [claim, group] of Object.entries(groups)) {
      const { path } = smallTree(scratch());
      if (group) prepareAsKubelet(path, group);
      expect((await pod.publish(claim, path)).code).toBe("OK");
    }
    await pod.setStatus(running);
    const done = (claim, cause) => ({
      claim,
      preparedBy: "volready",
      strategy: "walked",
      waitedSeconds: expect.any(Number),
      cause: expect.stringContaining(cause),
    });
    await expect
      .poll(() => explained("three", tenant), { timeout: 60_000 })
      .toMatchObject({
        state: "started",
        volumes: [
          done("fresh", "had group 0"),
          done("again", "policy is Always"),
          done("moved", "had group 3000"),
        ],
      });
    expect((await why("three", tenant)).stdout).toMatch(
      /Claim again \(volume v1\)\nPrepared by: volready \(walked\)\nWaited: +\d/,
    );
  });

  it("says how far volready has come with a pod that waits, and gives the command for its node", async () => {
    await Promise.all([addClaim("held"), addClaim("beside")]);
    const [pod, tree] = [await addPod("waiting", ["beside", "held"]), await heldTree(scratch())];
    await pod.setStatus(creating);
    const { code, details } = await until("volready answers with its progress", async () => {
      const reply = await pod.publish("held", tree.path, { timeoutMs: 3000 });
      return reply.code === "ABORTED" && reply;
    });
    const message = `MountVolume.SetUp failed for volume "pv-held" : rpc error: code = ${code} desc = ${details}`;
    await pod.warnAsKubelet("FailedMount", message);
    const json = await explained("waiting");
    expect((await why("waiting", api.adminKubeconfig)).stdout).toMatch(
      /^ +kubectl exec .* -- volready jobs$/m,
    );
    const forTenant = await explained("waiting", tenant);
    await tree.clear();
    expect(forTenant.volumes.map(({ preparedBy }) => preparedBy)).toEqual(["unknown", "volready"]);
    expect(json).toMatchObject({ state: "waiting", seenByVolready: true });
    expect(json.volumes[0].inTheWay).toBeUndefined();
    expect(json.volumes[1]).toMatchObject({
      claim: "held",
      preparedBy: "volready",
      inTheWay: expect.stringContaining("entries scanned"),
      next: expect.stringContaining("kubectl exec -n kube-system volready-abc -- volready jobs"),
    });
  });

  it("says that kubelet is walking on a node that has no volready", async () => {
    await addClaim("slow");
    const pod = await addPod("slow", ["slow"], { nodeName: "two" });
    await pod.setStatus(creating);
    const message =
      "Setting volume ownership for uid/volumes/kubernetes.io~csi/pv-slow/mount, processed 9 files.";
    await pod.warnAsKubelet("VolumePermissionChangeInProgress", message);
    const wanted = { preparedBy: "kubelet", inTheWay: message };
    expect((await explained("slow", tenant)).volumes).toMatchObject([wanted]);
    expect((await explained("slow")).volumes).toMatchObject([
      { ...wanted, next: expect.stringContaining("no pod on this node") },
    ]);
  });

  it("says plainly that volready never saw a pod, unless its events may have expired", async () => {
    await Promise.all([addClaim("unseen"), addClaim("path", { hostPath: { path: "/nowhere" } })]);
    const pod = await addPod("unseen", ["unseen", "path"]);
    await pod.setStatus(running);
    expect((await why("unseen", tenant)).stdout).toContain("volready never saw it");
    const preparers = async (kubeconfig) =>
      (await explained("unseen", kubeconfig)).volumes.map((each) => each.preparedBy);
    expect(await preparers(tenant)).toEqual(["unknown", "unknown"]);
    expect(await preparers(api.adminKubeconfig)).toEqual(["kubelet", "nobody"]);
    await pod.setStatus(running, new Date(Date.now() - 2 * 3600_000));
    expect((await explained("unseen")).summary).toContain("events expire");
  });

  it("names a missing claim, and shows an event's control characters as text", async () => {
    const pod = await addPod("lost", ["missing"], { nodeName: undefined });
    await pod.warnAsKubelet("FailedScheduling", "no \x1b[2J\u202enode");
    expect(await explained("lost")).toMatchObject({
      state: "unscheduled",
      volumes: [{ inTheWay: "The claim does not exist." }],
      notes: ["FailedScheduling: no \\x1b[2J\\xe2\\x80\\xaenode"],
    });
  });

  it("is backed by a manual whose commands find volready's pod on the same node", async () => {
    await addPod("placed", []);
    const commands = ["node=", "agent="].map((start) => documented("troubleshooting", start)).join("\n");
    const setUp = `export HOME=$PWD KUBECONFIG=${api.adminKubeconfig} PATH=${await kubernetesPrograms()}/bin:$PATH`;
    const script = `${setUp}; ${commands.replace("NAMESPACE POD", "default placed")}; echo $agent`;
    expect(shell(scratch().dir(), script)).toBe("pod/volready-abc\n");
  });

  it("gives a clear error for an unknown pod, a missing kubeconfig, a refusal and a bad name", async () => {
    await addPod("private", []);
    const refusals = [
      [why("nobody", tenant), /there is no pod "default\/nobody"/],
      [why("private", "/nowhere"), /the kubeconfig "\/nowhere" cannot be read/],
      [why("private", blind), /answered 403 for the list of events.*may get the pod/s],
      [runCli(["why", "kube-system/volready-abc", "--kubeconfig", tenant]), /403.*forbidden/s],
      [runCli(["why", "private"]), /give NAMESPACE\/POD/],
    ];
    for (const [result, pattern] of refusals) {
      expect(await result).toMatchObject({ status: 2, stdout: "", stderr: expect.stringMatching(pattern) });
    }
  });
});
