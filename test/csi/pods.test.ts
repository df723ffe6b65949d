// The API server here is a stand-in, so that it can misbehave. test/kubelet has a real one.
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { beforeAll, beforeEach, expect, it } from "vitest";
import { stringify } from "yaml";
import {
  fileLabelOf,
  runtimeFileContext,
  summarize,
  volumesThatMayBe,
} from "../../src/platform/kubernetes/pod-spec.ts";
import { describeWith, mounts, program, useScratch } from "../support/needs.ts";
import { labelOf, notPreparedFor } from "../support/oracle.ts";
import { shell } from "../support/run.ts";
import { type Rig, startRig } from "./rig.ts";

const scratch = useScratch();
const { user, role, type } = await runtimeFileContext();
const labelAt = (level) => `${user}:${role}:${type}:${level}`;
const at = (level, more = {}) => ({ securityContext: { seLinuxOptions: { level, ...more } } });
const claim = [{ name: "data", persistentVolumeClaim: { claimName: "data" } }];
const subPathOf = (name) => [{ volumeMounts: [{ name, subPath: "part" }] }];

it.each([
  ["the pod's level", { ...at("s0:c1,c2"), containers: [{}, {}] }, labelAt("s0:c1,c2")],
  ["the containers' level over the pod's", { ...at("s0:c1"), containers: [at("s0:c3")] }, labelAt("s0:c3")],
  ["the pod's user", { ...at("s0", { user: "staff_u" }), containers: [{}] }, `staff_u:${role}:${type}:s0`],
  ["no level", { containers: [{}] }, undefined],
  ["spc_t", { ...at("s0:c1", { type: "spc_t" }), containers: [{}] }, undefined],
  ["containers that disagree", { ...at("s0:c1"), containers: [{}, at("s0:c2")] }, undefined],
  ["an init container that disagrees", { initContainers: [{}], containers: [at("s0:c2")] }, undefined],
  ["privilege", { ...at("s0:c1"), containers: [{ securityContext: { privileged: true } }] }, undefined],
  ["hostPID", { ...at("s0:c1"), hostPID: true, containers: [{}] }, undefined],
  ["a claim's subPath", { ...at("s0:c1"), volumes: claim, containers: subPathOf("data") }, undefined],
  ["another subPath", { ...at("s0:c1"), volumes: claim, containers: subPathOf("config") }, labelAt("s0:c1")],
  [
    "the pod's level under a container's type",
    { ...at("s0:c1"), containers: [at(undefined, { type: "db_t" })] },
    labelAt("s0:c1"),
  ],
  [
    "the pod's user under a container's level",
    { ...at("s0", { user: "staff_u" }), containers: [at("s0:c3")] },
    `staff_u:${role}:${type}:s0:c3`,
  ],
  [
    "the pod's spc_t under a container's level",
    { ...at("s0", { type: "spc_t" }), containers: [at("s0:c3")] },
    undefined,
  ],
  [
    "a migrated inline volume's subPath",
    {
      ...at("s0:c1"),
      volumes: [{ name: "disk", awsElasticBlockStore: { volumeID: "vol-1" } }],
      containers: subPathOf("disk"),
    },
    undefined,
  ],
])("the file label for %s", async (_, spec, expected) => {
  const pod = summarize({ spec });
  expect(await fileLabelOf(pod, volumesThatMayBe(pod, "pv"))).toBe(expected);
});

it("takes the file type from the node's policy", async () => {
  const root = scratch().dir();
  expect((await runtimeFileContext(root)).type).toBe("container_file_t");
  shell(
    root,
    `mkdir -p etc/selinux/mcs/contexts; echo SELINUXTYPE=mcs > etc/selinux/config
     printf '%s\\n' 'ro_file = "a:b:c:s0"' 'file = "system_u:object_r:data_t:s0"' > etc/selinux/mcs/contexts/lxc_contexts`,
  );
  expect(await runtimeFileContext(root)).toEqual({ user: "system_u", role: "object_r", type: "data_t" });
});

describeWith([mounts, program("getfattr")], "policy and label from the pod", () => {
  const api = { pods: [], requests: [], status: 200 };
  let rig: Rig;
  let kubeconfig: string;
  let goodKubeconfig: string;

  beforeAll(async () => {
    const server = createServer(({ url, method }, response) => {
      if (method === "POST") return response.end("{}");
      if (url.includes("watch=") || url.includes("metadata.name")) return response.flushHeaders();
      api.requests.push(url);
      if (api.status === 0) return;
      const named = api.pods.find(({ metadata }) => url.endsWith(`/pods/${metadata.name}`));
      response.writeHead(api.status, { "content-type": "application/json" });
      response.end(
        JSON.stringify(api.status === 200 ? (named ?? { items: api.pods }) : { message: "hunter2" }),
      );
    });
    await once(server.listen(0, "127.0.0.1"), "listening");
    scratch().defer(() => server.close().closeAllConnections());
    const cluster = { server: `http://127.0.0.1:${server.address().port}`, "insecure-skip-tls-verify": true };
    goodKubeconfig = stringify({
      "current-context": "test",
      contexts: [{ name: "test", context: { cluster: "test", user: "test" } }],
      clusters: [{ name: "test", cluster }],
      users: [{ name: "test", user: { token: "hunter2" } }],
    });
    // The file does not exist yet, as on a node that has still to join.
    kubeconfig = join(scratch().dir(), "kubeconfig");
    const config = { kubernetes: { kubeconfig, nodeName: "worker-1" }, logLevel: "trace" };
    rig = await startRig(scratch(), { policy: "pod", label: "pod" }, config);
  });

  beforeEach(() => {
    Object.assign(api, { pods: [], requests: [], status: 200 });
    writeFileSync(kubeconfig, goodKubeconfig);
  });

  /** Its root matches group 2000, and the directory below does not. */
  function tree() {
    const root = scratch().dir();
    shell(root, "mkdir -m 700 db; chgrp 2000 .; chmod 2770 .");
    return root;
  }

  function addPod(name, securityContext = {}) {
    const uid = randomUUID();
    api.pods.push({ metadata: { name, uid }, spec: { securityContext, containers: [{ name: "main" }] } });
    return uid;
  }

  it.each([
    ["OnRootMismatch", ["db"]],
    ["Always", []],
    [undefined, []],
  ])("follows the fsGroupChangePolicy %s", async (fsGroupChangePolicy, left) => {
    const root = tree();
    await rig.volume(root, { podUid: addPod("db", { fsGroupChangePolicy }) }).publish();
    expect(notPreparedFor(root, 2000)).toEqual(left);
    expect(api.requests).toContainEqual(expect.stringContaining("fieldSelector=spec.nodeName%3Dworker-1"));
  });

  it("applies group and label in one job", async () => {
    const root = tree();
    const volume = rig.volume(root, { podUid: addPod("db", at("s0:c9,c5").securityContext) });
    await volume.publish();
    expect(labelOf(join(root, "db"))).toBe(`${labelAt("s0:c5,c9")}\0`);
    expect((await rig.jobs()).filter(({ path }) => path === volume.target)).toMatchObject([
      { ownership: { action: "applied" }, label: { action: "applied" } },
    ]);
  });

  it("still applies the group when the level is malformed", async () => {
    const root = tree();
    const reply = await rig.volume(root, { podUid: addPod("db", at("c1 c2").securityContext) }).publish();
    expect([reply.code, notPreparedFor(root, 2000)]).toEqual(["OK", []]);
    expect(await rig.publishes("failed-continued")).toBe(1);
  });

  it("reads one pod by name where it can, but trusts only the UID", async () => {
    const named = (name) => ({
      "csi.storage.k8s.io/pod.name": name,
      "csi.storage.k8s.io/pod.namespace": "ns",
    });
    const podUid = addPod("db", { fsGroupChangePolicy: "OnRootMismatch" });
    addPod("other");
    const root = tree();
    await rig.volume(root, { podUid, attributes: named("db") }).publish();
    expect(api.requests).toContain("/api/v1/namespaces/ns/pods/db");
    await rig.volume(root, { podUid, attributes: named("other") }).publish();
    expect(notPreparedFor(root, 2000)).toEqual(["db"]);
  });

  it.each([
    ["is not on this node", () => api.pods.pop(), /has no pod/],
    ["is forbidden", () => Object.assign(api, { status: 403 }), /answered 403/],
    ["needs a broken kubeconfig", () => writeFileSync(kubeconfig, "token: hunter2\n  : ["), /kubeconfig/],
    ["never arrives", () => Object.assign(api, { status: 0 }), /did not answer in time/],
  ])("answers UNAVAILABLE and mounts nothing when the pod %s", async (_, breakIt, cause) => {
    const volume = rig.volume(tree(), { podUid: addPod("db") });
    breakIt();
    const forwarded = rig.driver.callsOf("publish").length;
    const reply = await volume.publish({ timeoutMs: 5000 });
    expect(reply).toMatchObject({ code: "UNAVAILABLE", details: expect.stringMatching(cause) });
    expect(rig.driver.callsOf("publish")).toHaveLength(forwarded);
    expect(reply.details + rig.daemon.stderr()).not.toContain("hunter2");
  });

  it("needs no API server for a read-only volume", async () => {
    api.status = 500;
    expect((await rig.volume(tree(), { readonly: true }).publish()).code).toBe("OK");
  });
});
