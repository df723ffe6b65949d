// What the proxy decides before a mount, seen from outside: through the daemon, on real trees.
import { readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, beforeEach, describe, expect, it } from "vitest";
import { asIs, decode, encode } from "../csi/protocol.ts";
import { callRaw, type Rig, startRig } from "../csi/rig.ts";
import { describeWith, mounts, program, useScratch } from "../support/needs.ts";
import { shell, until } from "../support/run.ts";
import { type ApiServer, startApiServer } from "./api-server.ts";

const scratch = useScratch();

function tree() {
  const root = scratch().dir();
  shell(root, "mkdir -m 700 db cache; chown 70 db cache");
  return root;
}
const stateOf = (root) => shell(root, "stat -c %u:%g:%a db cache").trim().split("\n");
const untouched = "70:0:700";
const widened = "70:2000:2770";
const regrouped = "70:2000:700";

const claimed = (name) => ({ name, persistentVolumeClaim: { claimName: name } });
const mounting = (name, runAsUser?) => ({ volumeMounts: [{ name }], securityContext: { runAsUser } });

describeWith([mounts, program("openssl")], "before a mount", () => {
  let api: ApiServer;
  beforeAll(async () => {
    api = await startApiServer(scratch());
  });
  beforeEach(() => api.reset());

  const start = (proxy, kubeconfig = api.kubeconfig()) =>
    startRig(scratch(), proxy, { kubernetes: { kubeconfig, nodeName: "node-one" } });

  /** Publishes a new tree for a new pod, whose claim "data" is bound to it. */
  async function publish(
    rig: Rig,
    { namespace = "default", spec = {}, storageClassName, annotations, ...options } = {},
  ) {
    api.addClaim("data", { volumeName: "pv", storageClassName }, annotations, namespace);
    api.addClaim(
      "other",
      { volumeName: "pv-other", storageClassName: "scratch" },
      { "volready/modes": "bad" },
      namespace,
    );
    const { uid } = api.addPod({ volumes: [claimed("other"), claimed("data")], ...spec }, namespace);
    const root = tree();
    const before = rig.driver.callsOf("publish").length;
    const { code, details } = await rig.volume(root, { podUid: uid, ...options }).publish();
    return {
      uid,
      code,
      details,
      state: stateOf(root),
      mounted: rig.driver.callsOf("publish").length > before,
    };
  }

  async function expectWarning(rig: Rig, uid: string, reason: string, text: string) {
    const matches = (event) => event.reason === reason && (event.message ?? event.msg).includes(text);
    const event = await until(`an event says ${text}`, () => api.events.find(matches));
    expect(event).toMatchObject({ type: "Warning", involvedObject: { uid } });
    await until("it is logged", () => rig.daemon.logs().some(matches));
    expect(await rig.metric("volready_csi_warnings_total", { reason })).toBeGreaterThan(0);
  }

  describe("under ReadWriteOnceWithFSType", () => {
    let rig: Rig;
    beforeAll(async () => {
      rig = await start({ fsGroupPolicy: "ReadWriteOnceWithFSType" });
    });
    const manyWriters = { fsType: "ext4", accessMode: 5 };

    it.each([
      [["ReadWriteMany", "ReadWriteOnce"], widened],
      [["ReadWriteMany"], untouched],
    ])("a PersistentVolume with %j is treated as kubelet treats it", async (accessModes, state) => {
      api.objects.set("/api/v1/persistentvolumes/pv", { spec: { accessModes } });
      expect(await publish(rig, manyWriters)).toMatchObject({ code: "OK", state: [state, state] });
    });

    it("one that may not be read is mounted, with a warning", async () => {
      api.fault = (url) => (url.includes("/persistentvolumes/") ? 403 : undefined);
      const { uid, ...outcome } = await publish(rig, manyWriters);
      expect(outcome).toMatchObject({ code: "OK", state: [untouched, untouched] });
      await expectWarning(rig, uid, "VolumeUnreadable", "answered 403");
    });

    it("a failing API server holds only the pods that depend on it", async () => {
      api.fault = () => 500;
      expect(await publish(rig, manyWriters)).toMatchObject({ code: "UNAVAILABLE", mounted: false });
      expect(await publish(rig, { fsType: "ext4" })).toMatchObject({ code: "OK", state: [widened, widened] });
    });

    it("a running pod is published again while the API server fails, whatever it needed", async () => {
      api.objects.set("/api/v1/persistentvolumes/pv", { spec: { accessModes: ["ReadWriteMany"] } });
      const shared = rig.volume(tree(), manyWriters);
      expect((await shared.publish()).code).toBe("OK");
      api.objects.set("/api/v1/persistentvolumes/pv", {
        spec: { accessModes: ["ReadWriteMany", "ReadWriteOnce"] },
      });
      const regroups = rig.volume(tree(), manyWriters);
      expect((await regroups.publish()).code).toBe("OK");
      api.fault = () => 500;
      expect([(await shared.publish()).code, (await regroups.publish()).code]).toEqual(["OK", "OK"]);
      await shared.unpublish();
      expect((await shared.publish()).code).toBe("UNAVAILABLE");
    });

    it("a claim's annotation is reported even where none is allowed", async () => {
      const { uid, state } = await publish(rig, {
        fsType: "ext4",
        annotations: { "volready/modes": "keep" },
      });
      expect(state).toEqual([widened, widened]);
      await expectWarning(rig, uid, "IgnoredSetting", "does not list modes");
    });

    it("a target outside allowedPaths is refused, unless it needs nothing", async () => {
      const outside = (options) => ({ ...rig.volume(tree(), options).request, targetPath: scratch().dir() });
      const before = rig.driver.callsOf("publish").length;
      expect(await rig.call("publish", outside({ fsType: "ext4" }))).toMatchObject({
        code: "ABORTED",
        details: expect.stringContaining("outside allowedPaths"),
      });
      expect(rig.driver.callsOf("publish")).toHaveLength(before);
      expect((await rig.call("publish", outside({ group: "" }))).code).toBe("OK");
    });

    it("only a driver that asked for the group gets it with a stage", async () => {
      const path = "/csi.v1.Node/NodeStageVolume";
      const received = [];
      rig.driver.server.unregister(path);
      const serve = ({ request }, done) => done(null, Buffer.alloc(received.push(request) * 0));
      rig.driver.server.register(path, serve, asIs, asIs, "unary");
      const stage = (volumeMountGroup?) => {
        const capability = encode("VolumeCapability", { mount: { fsType: "ext4", volumeMountGroup } });
        return Buffer.concat([Buffer.from([0x22, capability.length]), capability]);
      };
      for (const capabilities of [[1, 6], [1]]) {
        rig.driver.capabilities = capabilities;
        expect((await callRaw(rig.listen, path, stage("2000"))).code).toBe("OK");
      }
      expect(received).toEqual([stage("2000"), stage()]);
    });

    it("only a driver that asked for the group gets it with a publish", async () => {
      const groups = [];
      for (const capabilities of [[6], []]) {
        rig.driver.capabilities = capabilities;
        await publish(rig, { fsType: "ext4" });
        const { bytes } = rig.driver.callsOf("publish").at(-1);
        groups.push(decode("Publish", bytes).volumeCapability.mount.volumeMountGroup);
      }
      expect(groups).toEqual(["2000", ""]);
    });
  });

  describe("with rules and annotations", () => {
    let rig: Rig;
    beforeAll(async () => {
      rig = await start({
        allowAttributes: ["modes", "exclude", "owner"],
        rules: [
          { namespaces: ["shop"], storageClasses: ["fast"], exclude: ["cache"] },
          { namespaces: ["shop", "bank"], modes: "keep" },
          { storageClasses: ["scratch"], exclude: ["db"] },
        ],
      });
    });
    const keep = { "volready/modes": "keep" };
    const asKubelet = { "volready/modes": "kubelet" };

    it.each([
      ["no rule", { storageClassName: "fast" }, [widened, widened]],
      ["the first of two rules", { namespace: "shop", storageClassName: "fast" }, [widened, untouched]],
      ["a namespace's rule", { namespace: "shop", storageClassName: "slow" }, [regrouped, regrouped]],
      ["a class's rule", { storageClassName: "scratch" }, [untouched, widened]],
      ["an attribute over a rule", { namespace: "bank", attributes: asKubelet }, [widened, widened]],
      [
        "an annotation over an attribute",
        { attributes: asKubelet, annotations: keep },
        [regrouped, regrouped],
      ],
      [
        "excludes from both",
        { storageClassName: "scratch", annotations: { "volready/exclude": "cache" } },
        [untouched, untouched],
      ],
      [
        "the pod's own namespace, whatever an inline volume says",
        {
          spec: { volumes: [{ name: "pv", csi: {} }, claimed("other")] },
          attributes: { "csi.storage.k8s.io/pod.name": "db", "csi.storage.k8s.io/pod.namespace": "bank" },
        },
        [widened, widened],
      ],
    ])("follows %s", async (_, options, state) => {
      expect(await publish(rig, options)).toMatchObject({ code: "OK", state });
    });

    it("finds the claim of a generic ephemeral volume", async () => {
      const { uid, name } = api.addPod({ volumes: [{ name: "work", ephemeral: {} }] });
      api.addClaim(`${name}-work`, { volumeName: "pv" }, keep);
      const root = tree();
      await rig.volume(root, { podUid: uid }).publish();
      expect(stateOf(root)).toEqual([regrouped, regrouped]);
    });

    it.each([
      [
        { annotations: { "volready/modes": "keep-privat" } },
        /claim's annotation volready\/modes.*keep-private/,
      ],
      [
        { attributes: { "volready/exclude": "../x" } },
        /volume attribute volready\/exclude.*may leave the tree/,
      ],
    ])("mounts nothing for the bad value in %j", async (options, cause) => {
      expect(await publish(rig, options)).toMatchObject({
        code: "ABORTED",
        details: expect.stringMatching(cause),
        mounted: false,
      });
    });

    it.each([
      [{ attributes: { "volready/policy": "hunter2" } }, "does not list policy"],
      [{ annotations: { "volready/mode": "hunter2" } }, "did you mean volready/modes?"],
      [{ annotations: { "volready.io/modes": "hunter2" } }, '"volready.io/modes" is ignored'],
    ])("says that %j is ignored", async (options, text) => {
      const { uid, state } = await publish(rig, options);
      expect(state).toEqual([widened, widened]);
      await expectWarning(rig, uid, "IgnoredSetting", text);
      expect(JSON.stringify(api.events) + rig.daemon.stderr()).not.toContain("hunter2");
    });

    it("waits for a claim that cannot be read now, and warns of one that may never be", async () => {
      const claimsAnswer = (status) => (url) =>
        url.includes("/persistentvolumeclaims/") ? status : undefined;
      api.fault = claimsAnswer(500);
      expect(await publish(rig, { namespace: "bank" })).toMatchObject({
        code: "UNAVAILABLE",
        mounted: false,
      });
      api.fault = claimsAnswer(403);
      const { uid, state } = await publish(rig, { namespace: "bank" });
      expect(state).toEqual([regrouped, regrouped]);
      await expectWarning(rig, uid, "ClaimUnreadable", "answered 403");
      // Here a rule depends on the class.
      expect(await publish(rig)).toMatchObject({ code: "UNAVAILABLE", mounted: false });
    });

    const owned = (spec) => publish(rig, { spec, annotations: { "volready/owner": "pod" } });

    it("takes the owner from the containers that mount the volume, and from no other", async () => {
      const containers = [mounting("data"), mounting("data", 999), mounting("other", 5), {}];
      const { state } = await owned({ securityContext: { runAsUser: 999 }, containers });
      expect(state).toEqual(["999:2000:2770", "999:2000:2770"]);
    });

    it.each([
      ["disagree", { initContainers: [mounting("data", 0)], containers: [mounting("data", 999)] }],
      ["leave it to the image", { containers: [mounting("data")] }],
    ])("leaves the owner, with a warning, where they %s", async (_, spec) => {
      const { uid, state } = await owned(spec);
      expect(state).toEqual([widened, widened]);
      await expectWarning(rig, uid, "OwnerUnclear", "runAsUser");
    });
  });

  describe("with the pod's policy", () => {
    let rig: Rig;
    beforeAll(async () => {
      rig = await start({ policy: "pod", allowOutsideLinks: true });
    });
    async function started(root, group = "2000") {
      api.addClaim("data", { volumeName: "pv" });
      const { uid } = api.addPod({ volumes: [claimed("data")] });
      const volume = rig.volume(root, { podUid: uid, group });
      expect((await volume.publish()).code).toBe("OK");
      const event = (reason) =>
        until(`the event ${reason}`, () =>
          api.events.find((event) => event.reason === reason && event.involvedObject.uid === uid),
        );
      return { volume, event };
    }

    it("tells a pod what was done and how long it took, and when it is locked out", async () => {
      const root = tree();
      const first = await started(root);
      expect(await first.event("VolumePrepared")).toMatchObject({
        type: "Normal",
        message: expect.stringMatching(
          /^The volume of claim data was ready after \d.*s\. It was walked because it had group 0, and the pod's fsGroup is 2000\. 3 of 3 entries changed\.$/,
        ),
      });
      await started(root, "3000");
      expect(await first.event("LockedOut")).toMatchObject({
        type: "Warning",
        message: expect.stringContaining("group 3000"),
      });
    });

    it("tells a pod of a failure, with its cause", async () => {
      const root = tree();
      shell(
        root,
        "mkdir frozen; mount -t tmpfs -o size=1m none frozen; touch frozen/stuck; chattr +i frozen/stuck",
      );
      const { event } = await started(join(root, "frozen"));
      expect(await event("VolumeNotPrepared")).toMatchObject({
        type: "Warning",
        message: expect.stringMatching(/the pod starts anyway.*stuck/),
      });
    });

    it("regroups a file that has a name outside the volume, since that is allowed", async () => {
      const root = tree();
      shell(root, "touch outside; ln outside db/inside");
      await started(join(root, "db"));
      expect(statSync(join(root, "outside")).gid).toBe(2000);
    });

    it("needs no API server for a running pod, even after a restart", async () => {
      const { volume } = await started(tree());
      api.fault = () => 500;
      await rig.restart();
      expect((await volume.publish()).code).toBe("OK");
    });
  });

  it("does without annotations on a node that has no kubeconfig, and says so", async () => {
    const rig = await startRig(
      scratch(),
      { allowAttributes: ["modes"] },
      { kubeletDir: scratch().dir(), kubernetes: {} },
    );
    const root = tree();
    expect((await rig.volume(root, { attributes: { "volready/modes": "keep" } }).publish()).code).toBe("OK");
    expect(stateOf(root)).toEqual([regrouped, regrouped]);
    expect(await rig.metric("volready_csi_warnings_total", { reason: "ClaimUnreadable" })).toBe(1);
    expect((await rig.daemon.call("GET", "/readyz")).status).toBe(200);
  });

  it("serves 110 publishes with one plugin run and one list, in under 160 MB", async () => {
    // The daemons of the other tests still run, and their requests must not be counted.
    const api = await startApiServer(scratch());
    const home = scratch().dir();
    const script = `#!/bin/sh\necho >> ${home}/runs; echo '{"status":{"token":"hunter2"}}'`;
    writeFileSync(join(home, "plugin"), script, { mode: 0o755 });
    const env = Array.from({ length: 200 }, (_, at) => ({ name: `NAME_${at}`, value: "x".repeat(50) }));
    api.addClaim("data", { volumeName: "pv" });
    const roots = Array.from({ length: 110 }, () => scratch().dir());
    const pods = roots.map(() => api.addPod({ volumes: [claimed("data")], containers: [{ env }] }));
    const rig = await start(
      { policy: "pod" },
      api.kubeconfig({ exec: { command: "./plugin" } }, {}, join(home, "config")),
    );
    // The burst can keep this process, and so the API server, from answering a list in time.
    await until("it watches", () => api.requests.some(({ url }) => url.includes("watch=")));
    const replies = await Promise.all(
      roots.map((root, at) => rig.volume(root, { podUid: pods[at].uid }).publish()),
    );
    expect(new Set(replies.map(({ code }) => code))).toEqual(new Set(["OK"]));
    expect(roots.filter((root) => statSync(root).gid !== 2000)).toEqual([]);
    expect([readFileSync(`${home}/runs`).length, api.lists().length]).toEqual([1, 1]);
    const peakKiB = Number(/VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${rig.daemon.pid}/status`, "utf8"))[1]);
    expect(peakKiB * 1024).toBeLessThan(160e6);
  });
});
