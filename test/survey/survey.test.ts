import { mkdirSync, rmdirSync, statSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, it } from "vitest";
import { parseConfig } from "../../src/platform/config/parse.ts";
import { describeSurvey } from "../../src/tools/cli/text/survey.ts";
import { kubeletSeconds } from "../../src/tools/survey/estimate.ts";
import { judgeLabel } from "../../src/tools/survey/label.ts";
import { startApiServer } from "../kubernetes/api-server.ts";
import { runCli } from "../support/cli.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountBind, mountDisk, mountTmpfs, unmount } from "../support/mounts.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { du, snapshot, touchedBetween } from "../support/oracle.ts";
import { run, shell } from "../support/run.ts";
import { fillDirectory, fillTree } from "../support/trees.ts";
import { publish, surveyOf } from "./node.ts";

describeWith([fuse, disk("ext4"), program("chattr", "openssl")], "survey", () => {
  const scratch = useScratch();
  const survey = async (node, ...flags) => (await runCli([...surveyOf(node), "--json", ...flags])).json;
  async function surveyWith(api, node) {
    const args = ["survey", "--kubelet-dir", node, "--kubeconfig", api.kubeconfig(), "--json"];
    return (await runCli(args, { env: { NODE_NAME: "node-one" } })).json;
  }

  it("counts as find does, enters no mount or symlink, and changes nothing", async () => {
    const node = scratch().dir();
    const path = publish(node, "pv");
    fillTree(path, 7, 30);
    shell(path, "mkdir -p a/b/c/d mounted; touch a/b/c/d/f $'bad\\xff'; ln -s ../d1 a/link; mkfifo a/pipe");
    fillTree(mountTmpfs(scratch(), `${path}/mounted`), 2, 2);
    const found = run("find", path, "-xdev", "-printf", "x").length;
    const before = snapshot(node);
    expect((await survey(node, "--seconds", 60)).volumes).toMatchObject([
      { path, volume: "pv", inodes: found, estimated: false, risks: [], strategy: "walked" },
    ]);
    expect(touchedBetween(before, snapshot(node))).toEqual([]);
  });

  it("leaves every access time, a symlink's too", async () => {
    const node = scratch().dir();
    const path = mountTmpfs(scratch(), publish(node, "pv"));
    run("mount", "-o", "remount,strictatime", path);
    shell(path, "mkdir d; touch d/f; ln -s /x d/link; touch -hat 200001010000 . d d/f d/link");
    expect((await survey(node)).volumes[0].risks).toEqual([{ kind: "outside-symlink", path: "d/link" }]);
    // With -c, stat does not read the link.
    expect(shell(path, "stat -c %x . d d/f d/link | cut -c -4 | uniq").trim()).toBe("2000");
  });

  it("names pods and claims, and tells from each pod and driver whether kubelet walks", async () => {
    const [node, api] = [scratch().dir(), await startApiServer(scratch())];
    const drivers = { file: "File", never: "None", once: "ReadWriteOnceWithFSType" };
    for (const [name, fsGroupPolicy] of Object.entries(drivers))
      api.objects.set(`/apis/storage.k8s.io/v1/csidrivers/${name}`, { spec: { fsGroupPolicy } });
    const cases = {
      again: ["walked", { fsGroup: 2000 }],
      careful: ["skipped", { fsGroup: 2000, fsGroupChangePolicy: "OnRootMismatch" }],
      restored: ["walked", { fsGroup: 3000, fsGroupChangePolicy: "OnRootMismatch" }],
      groupless: ["none", {}],
      exempt: ["none", { fsGroup: 2000 }, "never"],
      shared: ["none", { fsGroup: 2000 }, "once", "ReadWriteMany"],
      single: ["walked", { fsGroup: 2000 }, "once", "ReadWriteOncePod"],
    };
    const wanted = Object.entries(cases).map(
      ([volume, [strategy, securityContext, driver = "file", mode]]) => {
        const claims = ["other", `claim-${volume}`];
        const volumes = claims.map((claimName) => ({
          name: claimName,
          persistentVolumeClaim: { claimName },
        }));
        const { uid, name } = api.addPod({ securityContext, volumes }, "shop");
        api.objects.set(`/api/v1/namespaces/shop/persistentvolumeclaims/claim-${volume}`, {
          spec: { volumeName: volume },
        });
        api.objects.set(`/api/v1/persistentvolumes/${volume}`, { spec: { accessModes: [mode] } });
        shell(publish(node, volume, { podUid: uid, driver }), "chgrp 2000 .; chmod 2775 .");
        return [volume, { strategy, pod: { namespace: "shop", name, claim: `claim-${volume}` } }];
      },
    );
    const json = await surveyWith(api, node);
    expect(json.warnings).toEqual([]);
    expect(Object.fromEntries(json.volumes.map((each) => [each.volume, each]))).toMatchObject(
      Object.fromEntries(wanted),
    );
    expect(
      json.volumes
        .slice(0, 3)
        .map(({ volume }) => volume)
        .sort(),
    ).toEqual(["again", "restored", "single"]);
  });

  it("names each risk by its path, as text", async () => {
    const [node, filesystem] = [scratch().dir(), mountDisk(scratch(), "ext4", { megabytes: 64 })];
    shell(
      filesystem,
      `mkdir v; touch outside; cd v; chmod 2775 .; mkdir -m 700 lost+found pgdata pgdata/base $'\\e[2J'; touch frozen one
       chown -R 77 pgdata $'\\e[2J'; chattr +i frozen; ln ../outside shared; ln one two; ln -s ../../x pgdata/away; ln -s ../one pgdata/near`,
    );
    mountBind(`${filesystem}/v`, publish(node, "db"));
    const { volumes } = await survey(node, "--seconds", 60);
    expect(volumes[0].risks).toEqual([
      { kind: "private-directory", path: "\\x1b[2J" },
      { kind: "private-directory", path: "pgdata" },
      { kind: "immutable", path: "frozen" },
      { kind: "outside-link", path: "shared" },
      { kind: "outside-symlink", path: "pgdata/away" },
    ]);
    run("chattr", "+i", `${filesystem}/v/\x1b[2J`);
    const { stdout } = await runCli(surveyOf(node));
    expect(stdout).toMatch(/Immutable.*"\\x1b\[2J" and 1 more/s);
    expect(stdout.split("\n").filter((line) => line.length > 80 || line.includes("\x1b"))).toEqual([]);
  });

  it("names root's private directory and a user's key, and says truly which keep-private spares", async () => {
    const node = scratch().dir();
    const path = publish(node, "gitlab");
    shell(
      path,
      `mkdir -m 700 ssh home; touch open; install -m 400 /dev/null ssh/host_key
       for key in key home/id; do install -m 400 -o 77 /dev/null $key; done
       chown 77 home; install -m 600 /dev/null home/restored`,
    );
    const { volumes } = await survey(node, "--seconds", 60);
    expect(volumes[0].risks).toEqual([
      { kind: "private-directory", path: "home" },
      { kind: "private-file", path: "key" },
      { kind: "private-to-root", path: "home/restored" },
      { kind: "private-to-root", path: "ssh" },
    ]);

    const modes = () => volumes[0].risks.map((risk) => statSync(join(path, risk.path)).mode);
    const before = modes();
    const prepare = ["prepare", path, "--group", 2000, "--modes", "keep-private"];
    expect((await runCli(prepare, { stateDir: scratch().dir() })).status).toBe(0);
    expect(modes().map((mode, at) => mode === before[at])).toEqual([true, true, false, false]);
  });

  it("lists hostPath, NFS and local claims, and gives a config that serves the first two", async () => {
    const [node, storage, api] = [scratch().dir(), scratch().dir(), await startApiServer(scratch())];
    const sources = {
      path: { storageClassName: "local-path", hostPath: { path: `${storage}/path` } },
      share: { storageClassName: "no", nfs: { server: "files", path: "/share" } },
      disk: { storageClassName: "disks", local: { path: "/mnt/disk" } },
    };
    const claims = Object.keys(sources).map((name) => ({ name, persistentVolumeClaim: { claimName: name } }));
    const volumes = [...claims, { name: "inline", hostPath: { path: storage } }];
    const containers = [{ name: "main", volumeMounts: volumes.map(({ name }) => ({ name })) }];
    const { uid, name } = api.addPod({
      securityContext: { runAsUser: 1000, fsGroup: 2000 },
      volumes,
      containers,
    });
    api.objects.get(`/api/v1/namespaces/default/pods/${name}`).status = { phase: "Running" };
    for (const [volume, spec] of Object.entries(sources)) {
      api.addClaim(volume, { volumeName: volume });
      api.objects.set(`/api/v1/persistentvolumes/${volume}`, { spec });
    }
    const plugins = `${node}/pods/${uid}/volumes/kubernetes.io`;
    shell(storage, `mkdir -p path/a ${plugins}~nfs/share/{a,b} ${plugins}~local-volume/disk/{a,b,c}`);

    const json = await surveyWith(api, node);
    expect(Object.fromEntries(json.volumes.map((each) => [each.pod.claim, each]))).toEqual({
      path: expect.objectContaining({
        source: "hostPath",
        inodes: 2,
        strategy: "walked",
        takesFsGroup: false,
      }),
      share: expect.objectContaining({ source: "nfs", inodes: 3, strategy: "walked", takesFsGroup: false }),
      disk: expect.objectContaining({
        source: "local",
        inodes: 4,
        strategy: "kubelet",
        storageClass: "disks",
      }),
    });
    expect(json.volumes[0].volume).toBe("disk");
    expect(parseConfig(json.config, "survey")).toMatchObject({
      nri: { storageClasses: ["local-path", "no"] },
      allowedPaths: [`${node}/pods/*/volumes/*/*`, `${storage}/*`],
    });
  });

  it("names the pods that a mapping may break, with the annotation that turns it off", async () => {
    const [node, api] = [scratch().dir(), await startApiServer(scratch())];
    const privileged = { securityContext: { privileged: true } };
    const containers = {
      server: { ...privileged, ports: [{ containerPort: 2049 }] },
      builder: { securityContext: { capabilities: { add: ["SYS_ADMIN"] } } },
      userspace: { ports: [{ containerPort: 2049 }] },
      sidecar: { ...privileged, volumeMounts: [] },
    };
    for (const [volume, container] of Object.entries(containers)) {
      const { uid } = api.addPod({
        volumes: [{ name: "data", persistentVolumeClaim: { claimName: volume } }],
        containers: [{ name: "main", volumeMounts: [{ name: "data" }], ...container }],
      });
      api.addClaim(volume, { volumeName: volume });
      publish(node, volume, { podUid: uid });
    }
    const json = await surveyWith(api, node);
    expect(Object.fromEntries(json.volumes.map((each) => [each.volume, each.mappingRisk]))).toEqual({
      server: "nfs-export",
      builder: "overlay-layer",
    });
    expect(describeSurvey(json).replace(/\s+/g, " ")).toMatch(
      /export it by kernel NFS.*volready\/idmap: off/,
    );
  });

  it("says that a whole ext4 filesystem would be scanned", async () => {
    const node = scratch().dir();
    const filesystem = mountDisk(scratch(), "ext4", { megabytes: 64 });
    shell(filesystem, "chgrp 2000 .; chmod 2775 .");
    mountBind(filesystem, publish(node, "pv"));
    const { volumes } = await survey(node);
    expect(volumes).toMatchObject([{ strategy: "scanned", relabelSeconds: 0 }]);
    expect(volumes[0].advice.verdict[0]).toContain("By default it would be scanned");
  });

  it("extrapolates a tree that it cannot finish, and puts the worst wait first", async () => {
    const node = scratch().dir();
    fillDirectory(publish(node, "a-small"), 10);
    const slow = await mountFuse(scratch(), { point: publish(node, "slow"), delayMicroseconds: 2000 });
    for (let top = 0; top < 20; top++) {
      mkdirSync(`${slow.backing}/${top}`);
      fillTree(`${slow.backing}/${top}`, 15 + (top % 10), 10);
    }
    const [first, second] = (await survey(node, "--seconds", 3)).volumes;
    expect([first.volume, first.estimated, second.volume]).toEqual(["slow", true, "a-small"]);
    const { inodes } = du(slow.backing);
    expect(first.inodes / inodes).toBeGreaterThan(0.5);
    expect(first.inodes / inodes).toBeLessThan(2);
    // Each entry costs kubelet three delayed calls.
    expect(first.kubeletSeconds).toBeGreaterThan(first.inodes * 3 * 0.002);
    expect((await slow.stats()).peakInFlight.all).toBeLessThanOrEqual(2);
  });

  it("takes a whole filesystem's count from the filesystem, and frees its mount", async () => {
    const node = scratch().dir();
    const path = mountTmpfs(scratch(), publish(node, "pv"));
    fillTree(path, 1, 20_000);
    fillTree(scratch().dir(path), 30, 0);
    expect((await survey(node, "--seconds", 0.001)).volumes).toMatchObject([
      { inodes: du(path).inodes, estimated: true },
    ]);
    unmount(path);
  });

  it("gives a hung or refused volume its own row, and ends while the calls still hang", async () => {
    const node = scratch().dir();
    const hung = await mountFuse(scratch(), { point: publish(node, "hung"), cacheSeconds: 0 });
    fillDirectory(hung.backing, 3);
    await hung.inject({ ops: ["readdir"], error: "hang" });
    const link = publish(node, "link");
    rmdirSync(link);
    symlinkSync(scratch().dir(), link);
    fillDirectory(publish(node, "well"), 3);
    try {
      const { volumes } = await survey(node, "--seconds", 1);
      expect(Object.fromEntries(volumes.map((each) => [each.volume, each.problem ?? each.inodes]))).toEqual({
        hung: expect.stringContaining("may be hung"),
        link: expect.stringContaining("symlink"),
        well: 4,
      });
      expect((await hung.stats()).hanging).toBe(1);
    } finally {
      await hung.clear();
    }
  });

  it("refuses a directory that is not kubelet's, and says so of a node with no volume", async () => {
    const node = scratch().dir();
    expect(await runCli(surveyOf(node))).toMatchObject({
      status: 2,
      stderr: expect.stringContaining("--kubelet-dir"),
    });
    mkdirSync(`${node}/pods`);
    expect(await survey(node)).toEqual({ volumes: [], warnings: [] });
  });
});

describe("the estimate of kubelet's walk", () => {
  const warm = {
    entries: 200_000,
    directories: 3400,
    directoriesWithBlocks: 3400,
    listed: 1000,
    statted: 1000,
    listSeconds: 0,
    statSeconds: 0.001,
    cachedStatSeconds: 1e-6,
    freshStatSeconds: 1e-6,
  };
  const disk = { fsType: "xfs", readSeconds: 0.001 };

  it("adds the reads of a cold disk only if the sample was spared them", () => {
    // Any walk of such a tree on XFS takes about 9,800 reads.
    expect(kubeletSeconds(warm, disk) - kubeletSeconds(warm)).toBeCloseTo(9.8, -0.5);
    const cold = { ...warm, statSeconds: 0.06 };
    expect(kubeletSeconds(cold, disk)).toBe(kubeletSeconds(cold));
  });
});

describe("the verdict on a volume's SELinux label", () => {
  const disk = { readSeconds: 3, writeSeconds: 8, isStaged: true };
  const pod = { level: "fixed", asksForRelabel: false, isOnlyPod: false } as const;

  it.each([
    ["a staged disk", {}, {}, 3, undefined],
    ["a disk that is not staged", { isStaged: false }, {}, 3, "neither staged"],
    ["such a disk with one pod", { isStaged: false }, { isOnlyPod: true }, 3, undefined],
    ["a mount that takes no context", { whyNoContext: "it is on zfs" }, {}, 3, "it is on zfs"],
    ["a pod that asks for a relabel", {}, { asksForRelabel: true }, 3, "Recursive"],
    ["a pod with no level, whose every label is written", {}, { level: "random" }, 8, "no SELinux level"],
  ])("judges %s", (_, ofDisk, ofPod, relabelSeconds, why) => {
    expect(judgeLabel({ ...disk, ...ofDisk }, true, { ...pod, ...ofPod })).toEqual({
      relabelSeconds,
      labelByMount: !why,
      whyNotByMount: why && expect.stringContaining(why),
    });
  });

  it("finds no relabel for an unconfined pod, and no mount to change for a local volume", () => {
    expect(judgeLabel(disk, true, { ...pod, level: "unconfined" })).toEqual({ relabelSeconds: 0 });
    expect(judgeLabel(disk, false, pod)).toMatchObject({ relabelSeconds: 3, labelByMount: false });
  });
});
