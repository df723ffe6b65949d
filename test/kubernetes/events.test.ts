// What a pod's events say: the claim, the word for what was done, the true cause, and a setting only where it pays.
import { setTimeout as sleep } from "node:timers/promises";
import { beforeAll, expect, it } from "vitest";
import { type Rig, startRig } from "../csi/rig.ts";
import { startRig as startNriRig } from "../nri/rig.ts";
import { prepareAsKubelet, stalledTree } from "../starts/setup.ts";
import { runCli } from "../support/cli.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { shell, until } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";
import { type ApiServer, startApiServer } from "./api-server.ts";

describeWith([fuse, disk("xfs"), program("openssl")], "a pod's events", () => {
  const scratch = useScratch();
  let api: ApiServer;
  let rig: Rig;
  beforeAll(async () => {
    api = await startApiServer(scratch());
    const kubernetes = { kubeconfig: api.kubeconfig(), nodeName: "node-one" };
    rig = await startRig(scratch(), { policy: "pod" }, { kubernetes });
  });

  /** A pod with three claims, of which `name` is the one that is published. */
  function podWith(name: string, path: string, { policy = "Always", annotations = {} } = {}) {
    const claims = ["logs", name, "cache"];
    for (const claim of claims)
      api.addClaim(claim, { volumeName: claim === name ? "pv" : claim }, claim === name ? annotations : {});
    const volumes = claims.map((claimName) => ({ name: claimName, persistentVolumeClaim: { claimName } }));
    const { uid } = api.addPod({ securityContext: { fsGroup: 2000, fsGroupChangePolicy: policy }, volumes });
    const event = (reason = "VolumePrepared") =>
      until(reason, () =>
        api.events.find((each) => each.reason === reason && each.involvedObject.uid === uid),
      );
    return { ...rig.volume(path, { podUid: uid }), event };
  }

  it("say that a default restart was scanned, and that the pod's policy is Always, as `volready jobs` does", async () => {
    const filesystem = mountDisk(scratch(), "xfs");
    fillTree(filesystem, 5, 20);
    prepareAsKubelet(filesystem, 2000);
    const pod = podWith("orders", filesystem);
    await pod.publish();
    const { message, metadata } = await pod.event();
    expect(message).toMatch(
      /^The volume of claim orders was ready .* It was scanned because the pod's policy is Always\./,
    );
    expect(metadata.annotations).toMatchObject({
      "volready/claim": "orders",
      "volready/strategy": "scanned",
    });
    const { seconds } = (await rig.jobs()).at(-1);
    expect(message.includes("To spare this wait")).toBe(seconds > 1);
    const { stdout } = await runCli(["jobs", "--socket", rig.daemon.socket]);
    expect(stdout).toContain("claim orders; scanned, as the policy is Always\n");
  });

  it("name the claim after a skip, and in a warning of an ignored annotation", async () => {
    const path = scratch().dir();
    prepareAsKubelet(path, 2000);
    const pod = podWith("skipped", path, {
      policy: "OnRootMismatch",
      annotations: { "volready/mode": "keep" },
    });
    await pod.publish();
    expect((await pod.event()).message).toMatch(
      /claim skipped .* It was skipped because its root was right\.$/,
    );
    expect((await pod.event("IgnoredSetting")).message).toContain("claim skipped");
  });

  it.each([
    ["a restart", ":", /use the policy OnRootMismatch or the chart's fastStarts/],
    ["a first walk, which no setting spares", "chgrp 0 .", /entries changed\.$/],
  ])("name a setting only if it would have shortened a long wait: %s", async (_, script, ending) => {
    const tree = await stalledTree(scratch(), script);
    const pod = podWith("slow", tree.path);
    const published = pod.publish();
    await tree.untilHanging();
    await sleep(1600);
    await tree.clear();
    await published;
    expect((await pod.event()).message).toMatch(ending);
  });

  it("explain a local claim's long walk, even if it changed nothing", async () => {
    const nri = await startNriRig(scratch());
    const mount = await mountFuse(scratch(), { point: scratch().dir(nri.storage), cacheSeconds: 0 });
    shell(mount.backing, "mkdir own; chown -R 1000 .");
    await mount.inject({ ops: ["readdir"], error: "hang", path: "own" });
    const pod = nri.pod([nri.claim({ hostPath: { path: mount.path } })]);
    const started = pod.start();
    await mount.untilHanging();
    await sleep(1100);
    await mount.clear();
    await started;
    expect(await pod.event("VolumePrepared")).toMatch(/It was walked because .* 0 of 2 entries changed/);
  });

  it("say what to edit when a limited claim asks for more than its volume has", async () => {
    const nri = await startNriRig(scratch(), { limit: "size" });
    const claim = nri.claim();
    shell(claim.path, "touch file");
    const pod = await nri.pod([claim]).start();
    const { spec } = nri.api.objects.get(`/api/v1/namespaces/default/persistentvolumeclaims/${claim.name}`);
    const looks = () => nri.api.reads.filter((url) => url.endsWith(`/${claim.name}`)).length;
    spec.resources = { requests: { storage: "1Mi" } };
    const before = looks();
    await until("the claim was read twice more", () => looks() > before + 1);
    expect(pod.events("VolumeNotExpanded")).toEqual([]);
    spec.resources.requests.storage = "2Mi";
    expect(await pod.event("VolumeNotExpanded")).toMatch(
      new RegExp(
        `claim ${claim.name} .* 1.0 MiB.* 2.0 MiB.* spec.capacity.storage in PersistentVolume ${claim.volumeName}`,
      ),
    );
  });
});
