// Tracking behind the CSI proxy, on filesystems without project quotas.
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { expect, it } from "vitest";
import { stringify } from "yaml";
import { startRig } from "../csi/rig.ts";
import { asPod, endedJobAt, isMapped, prepareAsKubelet } from "../starts/setup.ts";
import { runCli } from "../support/cli.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { du, notPreparedFor } from "../support/oracle.ts";
import { shell, until } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";

const scratch = useScratch();
const quota = { scanIntervalSeconds: 0.1, walkIntervalSeconds: 0.2, walkSharePercent: 50 };
const volumesOf = async (rig) => (await rig.daemon.call("GET", "/v1/volumes")).body.volumes;

function preparedTree(root = scratch().dir()) {
  fillTree(root, 2, 3);
  prepareAsKubelet(root, 2000);
  return root;
}

/** The `kubernetes` section for an API server that knows one pod. */
async function serverWith(pod) {
  const server = createServer(({ url }, response) => {
    response.writeHead(/\/pods|\/events/.test(url) ? 200 : 404, { "content-type": "application/json" });
    response.end(JSON.stringify({ items: [pod] }));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  scratch().defer(() => server.close().closeAllConnections());
  const kubeconfig = join(scratch().dir(), "kubeconfig");
  const cluster = { server: `http://127.0.0.1:${server.address().port}`, "insecure-skip-tls-verify": true };
  writeFileSync(
    kubeconfig,
    stringify({
      "current-context": "test",
      contexts: [{ name: "test", context: { cluster: "test", user: "test" } }],
      clusters: [{ name: "test", cluster }],
      users: [{ name: "test", user: { token: "none" } }],
    }),
  );
  return { kubeconfig, nodeName: "node" };
}

describeWith([disk("xfs"), fuse, program("setpriv")], "a tracked publish", () => {
  it("is mapped, and its usage, check and statistics stay right through the mapped mount", async () => {
    const rig = await startRig(scratch(), { track: true, idmap: "group" }, { quota });
    const root = preparedTree(scratch().dir(mountDisk(scratch(), "xfs")));
    // With no stage, only a ReadWriteOncePod volume is mapped.
    const { target, publish, stats, unpublish } = rig.volume(root, { group: "3000", accessMode: 6 });
    expect((await publish()).code).toBe("OK");
    expect(await endedJobAt(rig, target)).toMatchObject({ strategy: "mapped", changed: 0 });
    expect(isMapped(target)).toBe(true);

    asPod(1001, 3000, target, "umask 2; head -c 1M /dev/zero > new; sync new");
    const { bytes, inodes } = du(root);
    const used = async () => (await stats()).message.usage.map((usage) => usage.used);
    await expect.poll(used, { timeout: 60_000 }).toEqual([bytes, inodes]);
    const viaDaemon = async (...args) =>
      (await runCli([...args, "--json", "--socket", rig.daemon.socket])).json;
    expect(await viaDaemon("usage", target)).toMatchObject({ bytes, inodes });
    expect(await viaDaemon("check", target, "--group", 3000)).toMatchObject({
      scanned: inodes,
      differing: 0,
    });

    const plain = rig.volume(root);
    await plain.publish();
    expect(await volumesOf(rig)).toMatchObject([{ state: "active" }]);
    for (const end of [unpublish, plain.unpublish]) expect((await end()).code).toBe("OK");
    expect(await volumesOf(rig)).toEqual([]);
  });

  it("starts its pod ahead of the walk", async () => {
    const rig = await startRig(scratch(), { track: true, policy: "always", backgroundAfterSeconds: 0.1 });
    const mount = await mountFuse(scratch(), { backing: preparedTree(), cacheSeconds: 0 });
    await mount.inject({ ops: ["readdir"], error: "hang", path: "d1" });
    scratch().defer(() => mount.clear());
    const { target, publish } = rig.volume(mount.path);
    expect((await publish()).code).toBe("OK");
    expect(await rig.jobs()).toMatchObject([{ path: target, step: "sweeping" }]);
    expect(await volumesOf(rig)).toMatchObject([{ path: target, state: "active" }]);

    await mount.clear();
    expect(await endedJobAt(rig, target)).toMatchObject({ state: "done", strategy: "swept" });
    await until("it is measured", async () => (await volumesOf(rig))[0].inodes === du(mount.backing).inodes);
  });

  it("stays tracked when its label is refused, and its job names the pod", async () => {
    const kubernetes = await serverWith({
      metadata: { name: "db", namespace: "shop", uid: "uid" },
      spec: { securityContext: { seLinuxOptions: { level: "c1 c2" } }, containers: [{ name: "main" }] },
    });
    const rig = await startRig(scratch(), { track: true, label: "pod" }, { kubernetes });
    const root = preparedTree();
    const { target, publish } = rig.volume(root, { group: "3000", podUid: "uid" });
    expect([(await publish()).code, notPreparedFor(root, 3000)]).toEqual(["OK", []]);
    expect(await rig.publishes("failed-continued")).toBe(1);
    expect(await volumesOf(rig)).toMatchObject([{ path: target, state: "active" }]);
    expect(await endedJobAt(rig, target)).toMatchObject({ pod: { namespace: "shop", name: "db" } });
  });
});

describeWith(
  [disk("btrfs"), program("btrfs")],
  "a tracked publish on btrfs, with its data in a subvolume",
  () => {
    async function publishedWithSubvolume(rootOn: (filesystem: string) => string) {
      const rig = await startRig(scratch(), { track: true }, { quota });
      const root = rootOn(mountDisk(scratch(), "btrfs"));
      shell(root, "btrfs subvolume create data; head -c 20M /dev/urandom > data/file; sync -f .");
      const volume = rig.volume(root);
      const usedBytes = async () => (await volume.stats()).message?.usage?.[0]?.used;
      expect((await volume.publish()).code).toBe("OK");
      await until("it is measured", async () => (await volumesOf(rig))[0]?.bytes !== undefined);
      return { rig, root, usedBytes };
    }

    it("reports what df does, for a whole filesystem", async () => {
      const { rig, root, usedBytes } = await publishedWithSubvolume((filesystem) => filesystem);
      const df = () => Number(shell(root, "df -B1 --output=used . | tail -1"));
      await until("it equals df", async () => (await usedBytes()) === df());
      const [{ method, bytes }] = await volumesOf(rig);
      expect([method, bytes > 20 << 20]).toEqual(["statfs", true]);
    });

    it("leaves the driver's answer, and says why, for a directory", async () => {
      const { rig, usedBytes } = await publishedWithSubvolume((filesystem) => scratch().dir(filesystem));
      expect(await volumesOf(rig)).toMatchObject([{ problem: expect.stringContaining("subvolumes") }]);
      expect(await usedBytes()).toBeGreaterThan(20 << 20);
    });
  },
);
