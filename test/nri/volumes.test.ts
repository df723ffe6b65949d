// What the NRI plugin does to volumes. test/kubelet shows the same under a real containerd, with limits.
import { mkdirSync, rmSync, statSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, describe, expect, it } from "vitest";
import { metricValue } from "../support/daemon.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountBind, unmount } from "../support/mounts.ts";
import { describeWith, fuse, program, useScratch } from "../support/needs.ts";
import { notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { shell, until } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";
import { type Rig, startRig } from "./rig.ts";

const modeOf = (path: string) => (statSync(path).mode & 0o7777).toString(8);

describeWith([fuse, program("getfattr")], "the NRI plugin", () => {
  const scratch = useScratch();
  const filled = <Claim extends { path: string }>(claim: Claim) => {
    fillTree(claim.path, 2, 3);
    return claim;
  };

  describe("with its defaults", () => {
    let rig: Rig;
    beforeAll(async () => {
      rig = await startRig(scratch(), {
        allowAttributes: ["exclude"],
        storageClasses: ["local-path", "as-is"],
        rules: [{ storageClasses: ["as-is"], modes: "keep", owner: "pod" }],
      });
    });

    it("gives a hostPath claim the pod's group, keeps private files private, and skips at the next start", async () => {
      const claim = filled(rig.claim());
      shell(claim.path, "mkdir -m 700 pgdata; chown 1000 pgdata");
      const first = await rig.pod([claim]).start();
      expect(notPreparedFor(claim.path, 2000)).toEqual(["pgdata"]);
      expect([statSync(`${claim.path}/pgdata`).gid, modeOf(`${claim.path}/pgdata`)]).toEqual([0, "700"]);
      expect(await first.event("VolumePrepared")).toContain(claim.name);
      await first.remove();

      shell(claim.path, "touch later");
      const before = snapshot(claim.path);
      await rig.pod([claim]).start();
      expect(touchedBetween(before, snapshot(claim.path))).toEqual([]);
    });

    it("prepares an NFS claim at kubelet's mount, and does not keep that busy", async () => {
      const claim = filled(rig.claim({ hostPath: undefined, nfs: { server: "nfs.test", path: "/etc" } }));
      const pod = rig.pod([claim]);
      const point = pod.pathOf("nfs", claim.volumeName);
      mkdirSync(point, { recursive: true });
      mountBind(claim.path, point);
      await pod.start();
      expect(notPreparedFor(claim.path, 2000)).toEqual([]);
      await rig.runtime.call("StopPodSandbox", { pod: pod.sandbox });
      unmount(point);
    });

    it("prepares a directory that the runtime makes only with the container", async () => {
      const claim = rig.claim();
      rmSync(claim.path, { recursive: true });
      const pod = rig.pod([claim]);
      await pod.runSandbox();
      await until("its volume was read", () => rig.api.reads.some((url) => url.endsWith(claim.volumeName)));
      await rig.daemon.metrics();
      mkdirSync(claim.path);
      await pod.start();
      expect([statSync(claim.path).gid, pod.events("VolumeNotPrepared")]).toEqual([2000, []]);
    });

    it("follows a claim's annotation, and tells of one that is bad", async () => {
      const good = filled(rig.claim({}, { "volready/exclude": "d0" }));
      const bad = filled(rig.claim({}, { "volready/exclude": "../d0" }));
      const pod = await rig.pod([good, bad]).start();
      const groups = [`${good.path}/d0/f0`, `${good.path}/d1/f0`, bad.path].map((path) => statSync(path).gid);
      expect(groups).toEqual([0, 2000, 2000]);
      expect(await pod.event("IgnoredSetting")).toContain("volready/exclude");
    });

    it("follows the rule for a claim's class", async () => {
      const claim = filled(rig.claim({ storageClassName: "as-is" }));
      await rig.pod([claim]).start();
      expect(shell(claim.path, "stat -c '%u:%g %a' d0/f0")).toBe("1000:2000 644\n");
    });

    const untouched = {
      "a pod's own hostPath": (path) => [[{ name: "own", hostPath: { path } }]],
      "a claim of another class": (path) => [[rig.claim({ hostPath: { path }, storageClassName: "other" })]],
      "a volume that is bound to another claim": (path) => [
        [rig.claim({ hostPath: { path }, claimRef: { namespace: "other", name: "theirs" } })],
      ],
      "a volume whose class is not the one that its claim names": (path) => {
        const claim = rig.claim({ hostPath: { path } });
        claim.spec.storageClassName = "other";
        return [[claim]];
      },
      "a local volume, which kubelet prepares": (path) => [
        [rig.claim({ hostPath: undefined, local: { path } })],
      ],
      "a read-only claim": (path) => {
        const claim = rig.claim({ hostPath: { path } });
        claim.entry.persistentVolumeClaim.readOnly = true;
        return [[claim]];
      },
      "the claim of a pod with no fsGroup": (path) => [
        [rig.claim({ hostPath: { path } })],
        { securityContext: {} },
      ],
    };
    it.each(Object.keys(untouched))("does not touch %s", async (kind) => {
      const { path } = filled({ path: scratch().dir(rig.storage) });
      const before = snapshot(path);
      const pod = await rig.pod(...untouched[kind](path)).start();
      expect(touchedBetween(before, snapshot(path))).toEqual([]);
      expect(pod.events()).toEqual([]);
    });

    const ledAstray = {
      "a path outside allowedPaths": (outside) => outside,
      'a path with ".."': (outside) => `${rig.storage}/x/../../..${outside.slice(scratch().path.length)}`,
      "a root that is a symlink": (outside) => {
        symlinkSync(outside, `${rig.storage}/root-link`);
        return `${rig.storage}/root-link`;
      },
      "a symlink on the way": (outside) => {
        symlinkSync(outside, `${rig.storage}/way-link`);
        return `${rig.storage}/way-link/d0`;
      },
    };
    it.each(Object.keys(ledAstray))(
      "is not led elsewhere by %s, and lets the pod start with an event",
      async (kind) => {
        const { path: outside } = filled({ path: scratch().dir() });
        const before = snapshot(outside);
        const pod = await rig.pod([rig.claim({ hostPath: { path: ledAstray[kind](outside) } })]).start();
        expect(await pod.event("VolumeNotPrepared")).toMatch(/allowedPaths|"\.\."|symlink/);
        expect(touchedBetween(before, snapshot(outside))).toEqual([]);
      },
    );

    it("prepares the claim's root for a subPath, and follows neither that nor a link in the volume", async () => {
      const { path: outside } = filled({ path: scratch().dir(rig.storage) });
      const claim = rig.claim();
      shell(claim.path, `ln -s ${outside} sub; ln ${outside}/d0/f0 linked; touch plain`);
      const before = snapshot(outside);
      const containers = [{ name: "main", volumeMounts: [{ name: claim.entry.name, subPath: "sub" }] }];
      await rig.pod([{ ...claim, path: outside }], { containers }).start();
      expect(statSync(join(claim.path, "plain")).gid).toBe(2000);
      expect(touchedBetween(before, snapshot(outside))).toEqual([]);
    });

    it("holds only the containers that mount a volume which is being walked, and tells the progress", async () => {
      const mount = await mountFuse(scratch(), { point: scratch().dir(rig.storage), cacheSeconds: 0 });
      fillTree(mount.backing, 3, 3);
      await mount.inject({ ops: ["readdir"], error: "hang", path: "d1" });
      scratch().defer(() => mount.clear());
      const claim = rig.claim({ hostPath: { path: mount.path } });
      const containers = [{ name: "main", volumeMounts: [{ name: claim.entry.name }] }, { name: "sidecar" }];
      const pod = rig.pod([claim], { containers });
      expect(await pod.runSandbox()).toEqual({ code: 0 });
      await until("the walk hangs", async () => (await mount.stats()).hanging);
      const held = await pod.create();
      expect(held).toEqual({
        code: 2,
        message: expect.stringMatching(/still preparing .*\d+ entries scanned/),
      });
      expect(await pod.create("sidecar")).toEqual({ code: 0 });

      await mount.clear();
      await pod.start();
      expect(notPreparedFor(mount.backing, 2000)).toEqual([]);
    });

    it("stops the walk of a pod that is deleted, and lets two held pods share the next", async () => {
      const mount = await mountFuse(scratch(), { point: scratch().dir(rig.storage), cacheSeconds: 0 });
      fillTree(mount.backing, 3, 3);
      await mount.inject({ ops: ["readdir"], error: "hang", path: "d1" });
      scratch().defer(() => mount.clear());
      const claim = rig.claim({ hostPath: { path: mount.path } });
      const [deleted, ...others] = [1, 2, 3].map(() => rig.pod([claim]));
      for (const pod of [deleted, ...others]) {
        await pod.runSandbox();
        await until("it is held", async () => (await pod.create()).message?.includes("entries scanned"));
      }
      expect(await deleted.remove()).toEqual([{ code: 0 }, { code: 0 }]);

      await mount.clear();
      for (const pod of others) await pod.start();
      expect(notPreparedFor(mount.backing, 2000)).toEqual([]);
      const { jobs } = (await rig.daemon.call("GET", "/v1/jobs")).body;
      const states = jobs.filter(({ path }) => path === mount.path).map(({ state }) => state);
      expect(states.sort()).toEqual(["cancelled", "done"]);
    });

    it("lets the container start, with an event, where the files cannot be changed", async () => {
      const mount = await mountFuse(scratch(), { point: scratch().dir(rig.storage) });
      await mount.inject({ ops: ["chown"], error: "EPERM" });
      const pod = await rig.pod([rig.claim({ hostPath: { path: mount.path } })]).start();
      expect(await pod.event("VolumeNotPrepared")).toContain("starts anyway");
    });

    it("asks the API server nothing about a static pod", async () => {
      const pod = rig.pod([rig.claim()], {}, { "kubernetes.io/config.source": "file" });
      await pod.start();
      expect(rig.api.reads.filter((url) => url.includes(pod.name))).toEqual([]);
    });

    it("lets containers start while the API server refuses or is silent", async () => {
      rig.api.fault = 500;
      const refused = rig.pod([rig.claim()]);
      await refused.runSandbox();
      await refused.start();
      expect(await refused.event("VolumeNotPrepared")).toContain("cannot be read");

      rig.api.fault = 0;
      expect(await rig.pod([]).create()).toEqual({ code: 0 });
      const claim = rig.claim();
      const first = await rig.pod([claim]).start();
      // The silence is known by now, so no other container is held for it.
      expect(await rig.pod([rig.claim()]).create()).toEqual({ code: 0 });

      rig.api.fault = undefined;
      await until("a restart of the container makes up for it", async () => {
        await first.create();
        return statSync(claim.path).gid === 2000;
      });
    });
  });

  describe("with tracking", () => {
    let rig: Rig;
    beforeAll(async () => {
      rig = await startRig(scratch(), { emptyDir: true, limit: "size", policy: "always", modes: "kubelet" });
    });
    const namedIn = async (pod) => (await rig.series()).filter((line) => line.includes(pod.uid));

    it("names the pod and the claim in metrics, says why there is no limit, and leaves no series behind", async () => {
      const claim = filled(rig.claim());
      const pod = await rig
        .pod([claim, { name: "scratch", emptyDir: {} }, { name: "memory", emptyDir: { medium: "Memory" } }])
        .start();
      const inodes = async (labels) =>
        metricValue(await rig.daemon.metrics(), "volready_volume_used_inodes", labels);
      const names = { namespace: "default", pod: pod.name };
      await expect
        .poll(() => inodes({ ...names, persistentvolumeclaim: claim.name }), { timeout: 60_000 })
        .toBe(9);
      await expect.poll(() => inodes({ ...names, name: "scratch" }), { timeout: 60_000 }).toBe(1);
      expect(await rig.volumes()).toMatchObject([{ source: "nri" }, { source: "nri" }]);
      expect(await pod.event("VolumeNotLimited")).toMatch(new RegExp(`${claim.name}.*project quotas`));
      expect(pod.events("VolumeNotLimited")).toHaveLength(1);

      expect(await pod.remove()).toEqual([{ code: 0 }, { code: 0 }]);
      await until("the pod is in no series", async () => (await namedIn(pod)).length === 0);
      expect(await inodes({ namespace: "default", pod: "", persistentvolumeclaim: claim.name })).toBe(9);
      rmSync(claim.path, { recursive: true });
      await until("the claim is released", async () => (await rig.volumes()).length === 0);
      expect(await rig.series()).toEqual([]);
    });

    it("keeps serving a pod whose old sandbox is removed after it got a new one", async () => {
      const pod = await rig.pod([rig.claim()]).start();
      const old = { ...pod.sandbox };
      await rig.runtime.call("StopPodSandbox", { pod: old });
      pod.sandbox.id = "second";
      await pod.start();
      await rig.runtime.call("RemovePodSandbox", { pod: old });
      await until("the pod is named", async () => (await namedIn(pod)).length > 0);
      await pod.remove();
      await until("the pod is in no series", async () => (await namedIn(pod)).length === 0);
    });

    it("spares the files of a held container that the runtime started when it lost the plugin", async () => {
      const mount = await mountFuse(scratch(), { point: scratch().dir(rig.storage), cacheSeconds: 0 });
      shell(mount.backing, "mkdir data; touch data/old");
      await mount.inject({ ops: ["readdir"], error: "hang", path: "data" });
      scratch().defer(() => mount.clear());
      const pod = rig.pod([rig.claim({ hostPath: { path: mount.path } })]);
      await pod.runSandbox();
      await until("it is held", async () => (await pod.create()).message?.includes("entries scanned"));

      const before = rig.runtime.registrations;
      rig.runtime.close();
      pod.startUnseen();
      shell(mount.backing, "install -o 1000 -m 600 /dev/null data/key");
      await rig.runtime.listen();
      await rig.runtime.connected(before + 1);
      await mount.clear();
      await pod.start();
      expect(shell(mount.backing, "stat -c '%g %a' data/old data/key")).toBe("2000 664\n0 600\n");
      await pod.remove();
    });

    it.each(["daemon", "runtime"])(
      "after a restart of the %s, takes up running pods without widening their files, and drops those that went",
      async (restarted) => {
        const [stays, goes, comes] = [rig.claim(), rig.claim(), rig.claim()];
        const staying = await rig.pod([stays]).start();
        const going = await rig.pod([goes]).start();
        await until(
          "both are named",
          async () => (await namedIn(going)).length * (await namedIn(staying)).length,
        );

        const before = rig.runtime.registrations;
        if (restarted === "daemon") await rig.daemon.kill("SIGKILL");
        else rig.runtime.close();
        await going.remove();
        const coming = rig.pod([comes]);
        coming.startUnseen();
        const theirs = ["private", "private/key", "public"];
        for (const { path } of [stays, comes]) {
          shell(
            path,
            `mkdir -m 700 private; install -m 600 /dev/null private/key; touch public; chown 1000 ${theirs.join(" ")}`,
          );
        }
        const modes = () =>
          [stays, comes].flatMap(({ path }) => theirs.map((name) => modeOf(join(path, name))));
        const modesBefore = modes();
        await (restarted === "daemon" ? rig.startDaemon() : rig.runtime.listen());
        await rig.runtime.connected(before + 1);

        await until("the new pod is named", async () => (await namedIn(coming)).length > 0);
        await until("the pod that went is not", async () => (await namedIn(going)).length === 0);
        for (const pod of [staying, coming]) await pod.start();
        const jobs = async () => (await rig.daemon.call("GET", "/v1/jobs")).body.jobs;
        await until("no job runs", async () => (await jobs()).every(({ step }) => step === "finished"));
        expect(modes()).toEqual(modesBefore);
        expect(statSync(comes.path).gid).toBe(2000);
        expect(await namedIn(staying)).not.toEqual([]);
      },
    );
  });
});
