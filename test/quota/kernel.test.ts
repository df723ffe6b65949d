// Project quotas on a real kernel. One guest serves every test, and they run in order.
import { join } from "node:path";
import { build } from "esbuild";
import { afterAll, beforeAll, describe, expect, it } from "vitest";
import { whyNoGuest } from "../guest/guest.ts";
import { type Json, metricValue } from "../support/daemon.ts";
import { describeWith, program } from "../support/needs.ts";
import { sized } from "../support/run.ts";
import { curl, filesystems, linesOf, QuotaNode, request, socket } from "./support/node.ts";

const MiB = 1 << 20;
const asTenant = "setpriv --reuid 1000 --regid 1000 --clear-groups";
const config = { discover: ["/mnt/*/pods/*/volumes/kubernetes.io~empty-dir/*"] };
const theirs = { projects: "# kept\n800000:/mnt/xfs/listed\n", projid: "listed:800000\n" };
const tools = program("curl", "python3", "xfs_quota", "repquota", "mkfs.ext4", "lsattr");

describeWith([whyNoGuest, tools], "project quotas in a guest", () => {
  let node: QuotaNode;
  const metrics = () => node.sh(`${curl} http://x/metrics`);
  const sharedFiles = async () => ({
    projects: await node.sh("cat /etc/projects"),
    projid: await node.sh("cat /etc/projid"),
  });
  const untilListed = (pattern) => node.until(`${curl} http://x/v1/volumes | grep -qE '${pattern}'`);
  const share = (name) =>
    build({
      entryPoints: [join(import.meta.dirname, `support/${name}.ts`)],
      outfile: join(node.guest.share, `${name}.cjs`),
      bundle: true,
      platform: "node",
      define: { "import.meta.dirname": '"/volready/dist"' },
    });

  beforeAll(async () => {
    node = await QuotaNode.boot();
    await node.sh(`
      printf '${theirs.projects}' > /etc/projects; printf '${theirs.projid}' > /etc/projid
      # A runtime's projects, which no file lists: one with usage, and one with only a limit.
      for fs in xfs ext4; do
        mkdir /mnt/$fs/runtime; chattr -p 800001 /mnt/$fs/runtime; setquota -P 800002 0 64 0 0 /mnt/$fs
      done`);
    await node.start(config);
  });
  afterAll(() => node?.guest.stop());

  describe.each(filesystems)("on %s", (type) => {
    const top = `/mnt/${type}`;

    it("tags a tree with a free ID, equals du, and leaves nothing after untrack", async () => {
      const path = `${top}/quiet`;
      await node.sh(
        `mkdir -p ${path}/a/b; cd ${path}; head -c 300000 /dev/zero > a/f; ln a/f a/b/link; truncate -s 1G sparse`,
      );
      const tracked = await node.track(path);
      expect(tracked).toMatchObject({ state: "active", method: "quota", projectId: 800_003, warnings: [] });
      expect(await sharedFiles()).toEqual({
        projects: `${theirs.projects}800003:${path}\n`,
        projid: `${theirs.projid}volready-800003:800003\n`,
      });

      await node.sh(`cd ${path}; head -c 70000 /dev/zero > a/b/new; ln -s f a/symlink`);
      const du = await node.du(path);
      expect(await node.usage(path, {})).toEqual({ path, ...du, method: "quota", projectId: 800_003 });
      expect((await node.report(type))[800_003]).toEqual({ ...du, limitBytes: 0, limitInodes: 0 });
      expect(metricValue(await metrics(), "volready_volume_used_bytes", { path })).toBe(du.bytes);

      await node.sh(
        `mkdir -p /mnt/part /mnt/whole; mount --bind ${path}/a /mnt/part; mount --bind ${path} /mnt/whole`,
      );
      const [inner, part, whole] = await node.batch(
        [`${path}/a`, "/mnt/part", "/mnt/whole"].map((each) => [
          "GET",
          `/v1/usage?method=quota&path=${each}`,
        ]),
      );
      for (const { error } of [inner, part]) expect(error.message).toContain("only a part of project 800003");
      expect(whole).toMatchObject(du);
      await node.sh(`umount /mnt/part /mnt/whole; rm ${path}/a/symlink`);

      expect(await node.untrack(path)).toEqual({ path, state: "released", projectId: 800_003, warnings: [] });
      expect(await node.idsIn(path)).toEqual([0]);
      expect(await sharedFiles()).toEqual(theirs);
    });

    it("stops a writer at each limit, with one event each, until the limit is changed", async () => {
      const path = `${top}/limited`;
      await node.sh(
        `mkdir -m 777 ${path}; ${curl} -N -m 200 http://x/v1/events > /tmp/events-${type} 2>/dev/null &`,
      );
      const { projectId } = await node.track(path, { limitBytes: "1Mi", limitInodes: 5 });
      expect((await node.report(type))[projectId]).toMatchObject({ limitBytes: MiB, limitInodes: 5 });

      const write = (script) => node.guest.run(`cd ${path}; ${asTenant} sh -ec '${script}'`);
      const stopped = {
        status: 1,
        stderr: expect.stringMatching(type === "xfs" ? /No space/ : /quota exceeded/),
      };
      // This write is refused as a whole, so only the kernel's warning tells of it.
      expect(await write("fallocate -l 4M big")).toMatchObject(stopped);
      await node.until(`grep -q '"resource":"bytes"' /tmp/events-${type}`);
      expect(await write("touch 1 2 3 4")).toMatchObject(stopped);
      await node.until(`grep -q '"resource":"inodes"' /tmp/events-${type}`);
      expect(await write("touch 5")).toMatchObject(stopped);
      expect(await write("dd if=/dev/zero of=big bs=64k count=64")).toMatchObject(stopped);
      const du = await node.du(path);
      expect([du.inodes, du.bytes <= MiB]).toEqual([5, true]);

      const atLimit = await metrics();
      expect(metricValue(atLimit, "volready_volume_limit_reached", { path })).toBe(2);
      expect(metricValue(atLimit, "volready_volume_limit_bytes", { path })).toBe(MiB);
      expect(await node.track(path, { limitBytes: "8Mi" })).toMatchObject({
        projectId,
        limitBytes: 8 * MiB,
        limitInodes: 5,
        limitsReached: ["inodes"],
      });
      await node.track(path, { limitInodes: 0 });
      expect((await write("dd if=/dev/zero of=big bs=64k count=64; touch 6 7")).status).toBe(0);
      const counts = await node.sh(
        `grep -c limit-reached /tmp/events-${type}; grep '${path}' /tmp/log | grep -c 'reached its limit'`,
      );
      expect(linesOf(counts)).toEqual(["2", "2"]);

      await node.sh(`rm -r ${path}`);
      expect((await node.untrack(path)).state).toBe("released");
      expect((await node.report(type))[projectId]).toBeUndefined();
    });

    it("counts a deleted file that is still open, and keeps its ID from reuse", async () => {
      const path = `${top}/deleted`;
      await node.sh(`mkdir ${path}`);
      const { projectId } = await node.track(path);
      const holder = await node.sh(
        `cd ${path}; head -c 8M /dev/zero > f; exec 3< f; rm f; cd /; sync; sleep 300 & echo $!`,
      );
      const { compare } = await node.usage(path, { compare: true });
      expect(compare.walk).toEqual(await node.du(path));
      expect(compare.quota).toEqual({ bytes: compare.walk.bytes + 8 * MiB, inodes: 2 });
      expect(compare.explanation).toContain("deleted but still open");

      await node.untrack(path);
      expect((await node.track(path)).projectId).toBe(projectId + 1);
      await node.untrack(path);
      await node.sh(`kill ${holder}`);
    });

    it("reads someone else's project, and never changes it", async () => {
      const [holder, path] = [`${top}/holder`, `${top}/holder/kubelet`];
      await node.sh(
        `mkdir -p ${path}; chattr +P -p 1048577 ${path}; echo data > ${path}/f; setquota -P 1048577 0 1024 0 0 ${top}`,
      );
      const [tracked, limited, , limitedAbove, above, readAbove] = await node.batch([
        ["POST", "/v1/volumes", { path }],
        ["POST", "/v1/volumes", { path, limitBytes: 4096 }],
        ["DELETE", `/v1/volumes?path=${path}`],
        ["POST", "/v1/volumes", { path: holder, limitBytes: 4096 }],
        ["POST", "/v1/volumes", { path: holder }],
        ["GET", `/v1/usage?path=${holder}`],
        ["DELETE", `/v1/volumes?path=${holder}`],
      ]);
      expect(tracked).toMatchObject({
        method: "quota",
        projectId: 1_048_577,
        foreignProject: true,
        limitBytes: MiB,
        inodes: 2,
      });
      for (const { error } of [limited, limitedAbove]) expect(error.code).toBe("unsupported");
      expect(above).toMatchObject({ method: "walk", reason: expect.stringContaining("another project") });
      expect(readAbove).toMatchObject({ method: "walk", inodes: 3 });
      expect(await node.idsIn(holder)).toEqual([0, 1_048_577]);
      expect((await node.report(type))[1_048_577]).toMatchObject({ inodes: 2, limitBytes: MiB });
    });

    it("discovers an emptyDir, but leaves a large one, and one with a symlink, to the walk", async () => {
      const emptyDirs = `${top}/pods/uid-${type}/volumes/kubernetes.io~empty-dir`;
      await node.sh(
        `mkdir -p ${top}/new/{plain,linked,large} $(dirname ${emptyDirs}); touch ${top}/new/large/{1..1100}; ln -s x ${top}/new/linked/l; mv ${top}/new ${emptyDirs}`,
      );
      await untilListed('"plain"[^}]*"active","method":"quota"[^}]*"inodes"');
      await untilListed('"linked"[^}]*"method":"walk"[^}]*"inodes"');
      expect(
        metricValue(await metrics(), "volready_volume_used_inodes", {
          pod_uid: `uid-${type}`,
          name: "plain",
        }),
      ).toBe(1);
      await untilListed('"large"[^}]*"method":"walk","reason":"its pod');
      for (const name of ["linked", "large"]) expect(await node.idsIn(`${emptyDirs}/${name}`)).toEqual([0]);

      const asked = await node.track(`${emptyDirs}/linked`);
      expect(asked).toMatchObject({ method: "quota", warnings: [expect.stringMatching(/1 .*EXDEV/)] });
      await node.sh(`rm -r ${top}/pods`);
      await untilListed('"volumes":..}');
      expect(await sharedFiles()).toEqual(theirs);
    });

    it("tags in the pass of a prepare, and misses no file that is made meanwhile", async () => {
      const path = `${top}/live`;
      await node.sh(`
        mkdir -p ${path}/{1..5}; cd ${path}; touch {1..5}/old{1..20}
        (for ((n = 0; ; n++)); do [ ! -e /tmp/stop-${type} ] || break; : > $((n % 5 + 1))/$n; : > top$n; sleep 0.02; done; rm /tmp/stop-${type}) &`);
      const body = { path, group: 2000, track: true };
      const result = await node.call("POST", "/v1/prepare", body);
      await node.sh(`touch /tmp/stop-${type}; while [ -e /tmp/stop-${type} ]; do sleep 0.1; done`);
      expect(result).toMatchObject({ state: "done", ownership: { action: "applied" } });
      expect(await node.idsIn(path)).toEqual([result.project.id]);
      const du = await node.du(path);
      expect(await node.usage(path)).toMatchObject(du);
      expect((await node.call("POST", "/v1/prepare", body)).state).toBe("skipped");
      await node.untrack(path);
    });
  });

  it("serves the CLI, with a daemon and without, and keeps a hostile name out of the shared files", async () => {
    const path = "/mnt/xfs/a\n1:b";
    const cli = (args) => node.sh(`volready ${args} '${path}'`);
    await node.sh(`mkdir '${path}'`);
    expect(await cli(`track --socket ${socket} --name $'n\\n:2' --limit-bytes 10Mi`)).toMatch(
      /tracked by quota \(project \d+\): 0 B of 10.0 MiB, 1 inodes/,
    );
    expect((await sharedFiles()).projects).toMatch(/listed\n\d+:\/mnt\/xfs\/a\\x0a1\\x3ab\n$/);
    expect(JSON.parse(await cli("usage --json"))).toMatchObject({
      method: "quota",
      inodes: 1,
      limitBytes: 10 * MiB,
    });
    await node.untrack(path);
    expect(await sharedFiles()).toEqual(theirs);
  });

  it("reads a tagged volume only for a caller that sees the same inode, and through no symlink", async () => {
    const path = "/mnt/xfs/outer/volume";
    await node.sh(`mkdir -p ${path}`);
    await node.track(path);
    const usageSeeing = async (seen) =>
      JSON.parse(
        await node.sh(`${curl} -H "volready-inode: $(stat -c %d:%i ${seen})" http://x/v1/usage?path=${path}`),
      );
    expect(await usageSeeing(path)).toMatchObject({ method: "quota", inodes: 1 });
    expect((await usageSeeing("/mnt/xfs")).error.message).toContain("another inode");

    // A scan between the two steps would take the volume for gone.
    const unseen = (steps) =>
      node.sh(`cd /mnt/xfs; kill -STOP $(cat /tmp/pid); ${steps}; kill -CONT $(cat /tmp/pid)`);
    await unseen("mv outer moved; ln -s moved outer");
    expect((await node.usage(path)).error.code).toBe("forbidden-path");
    await unseen("rm outer; mv moved outer");
    expect((await node.untrack(path)).state).toBe("released");
  });

  it("refuses a system directory, and a limit where the kernel only counts or does not count", async () => {
    const path = "/mnt/spare/volume";
    await node.sh(
      `mkfs.xfs -q /dev/vdc; mkdir /mnt/spare; mount /dev/vdc /mnt/spare; mkdir ${path} /mnt/etc; mount --bind /etc /mnt/etc`,
    );
    expect((await node.track("/mnt/etc")).error.message).toContain("system directory");
    expect((await node.track(path, { limitInodes: 9 })).error.message).toContain("quotas are off");
    expect(await node.track(path)).toMatchObject({ method: "walk" });
    expect(await node.idsIn(path)).toEqual([0]);

    await node.until("umount /mnt/spare");
    await node.sh("mount -o pqnoenforce /dev/vdc /mnt/spare");
    expect((await node.track(path, { limitInodes: 9 })).error.message).toContain("enforces no limits");
    expect(await node.track(path)).toMatchObject({ method: "quota", inodes: 1 });
    await node.untrack(path);
  });

  it("reports a whole filesystem by its own counters, until it has a limit", async () => {
    const path = "/mnt/spare";
    await node.until(`umount ${path}`);
    await node.sh(
      `mount -o prjquota /dev/vdc ${path}; cd ${path}; head -c 4M /dev/zero > a; cp --reflink a b; sync`,
    );
    const tracked = await node.track(path);
    const used = Number(await node.sh(`df -B1 --output=used ${path} | tail -1`));
    expect(tracked).toMatchObject({ method: "statfs", bytes: used });
    expect(await node.usage(path, {})).toMatchObject({ method: "statfs", bytes: used });
    const limited = await node.track(path, { limitBytes: "100Mi" });
    expect(limited).toMatchObject({ method: "quota", bytes: 8 * MiB, limitBytes: 100 * MiB });
    await node.untrack(path);
    await node.until(`umount ${path}`);
  });

  it("keeps an unmounted volume, and finishes its untrack when the disk returns", async () => {
    const path = "/mnt/ext4/away";
    await node.sh(`mkdir ${path}`);
    const { projectId } = await node.track(path, { limitInodes: 9 });
    await node.until("umount /mnt/ext4");
    await untilListed('"unmounted"');
    expect((await sharedFiles()).projects).toContain(path);
    expect((await node.untrack(path)).state).toBe("releasing");
    await node.sh("mount -o prjquota /dev/vdb /mnt/ext4");
    await untilListed('"volumes":..}');
    expect((await node.report("ext4"))[projectId]).toBeUndefined();
  });

  it("does not trust a tree that could not be tagged, and tags again a root whose ID was reset", async () => {
    const path = "/mnt/ext4/stubborn";
    await node.sh(`mkdir ${path}; touch ${path}/{plain,fixed}; chattr +i ${path}/fixed`);
    expect(await node.track(path)).toMatchObject({
      state: "tagging",
      method: "walk",
      problem: expect.stringContaining("EPERM"),
    });
    expect(await node.usage(path, {})).toMatchObject({ method: "walk", inodes: 3 });
    await node.sh(`chattr -i ${path}/fixed`);
    const { projectId, inodes } = await node.track(path);
    expect(inodes).toBe(3);

    await node.sh(`chattr -P -p 0 ${path}; touch ${path}/hidden`);
    await untilListed('"method":"quota"[^}]*"inodes":4');
    expect(await node.idsIn(path)).toEqual([projectId]);
    await node.untrack(path);
  });

  it("leaves no ID and no line of many volumes, across kills, one of them during a walk", async () => {
    const paths = Array.from(
      { length: sized(24, 1000) },
      (_, at) => `/mnt/${filesystems[at % 2]}/many/${at}`,
    );
    const [removed, untracked] = [0, 1].map((half) => paths.filter((_, at) => (at >> 1) % 2 === half));
    const big = "/mnt/xfs/many/big";
    await node.sh(`mkdir -p ${paths.join(" ")} ${big}; touch ${big}/{1..3000}`);
    const before = [await node.report("xfs"), await node.report("ext4")];

    // Meanwhile another process takes IDs from the same range, as kubelet would.
    const allocator =
      "/volready/test/quota/support/kubelet-allocator.py /etc/projects /etc/projid 800003 /tmp/enough";
    const kubelet = node.sh(`python3 -S ${allocator} | tee /tmp/taken`);
    await node.until("[ -s /tmp/taken ]");
    const tracked = await node.batch(paths.map((path) => ["POST", "/v1/volumes", { path, limitInodes: 10 }]));
    await node.sh("touch /tmp/enough");
    const ids = [...linesOf(await kubelet).map(Number), ...tracked.map(({ projectId }) => projectId)];
    expect(tracked.filter(({ method }) => method !== "quota")).toEqual([]);
    expect(new Set(ids).size).toBe(ids.length);
    const withKubelets = await sharedFiles();
    expect(linesOf(withKubelets.projid)).toHaveLength(1 + ids.length);

    await node.sh(`
      python3 -S /volready/test/quota/support/kill-once-tagging.py ${big} $(cat /tmp/pid) |
        { read -r watching; ! ${request("POST", "/v1/volumes", { path: big })}; }`);
    expect(await node.idsIn(big)).toEqual([0, expect.any(Number)]);
    const halfTagged = await node.guest.run(`volready usage --method quota ${big}`);
    expect(halfTagged).toMatchObject({ status: 2, stderr: expect.stringContaining("not every entry") });

    await node.sh(`rmdir ${removed.join(" ")}`);
    const quota = { mode: "require", firstProjectId: 800_000, lastProjectId: 800_002 };
    await node.start({ allowedPaths: ["/mnt/xfs", "/mnt/ext4"], quota });
    await untilListed('big"[^}]*"method":"quota"[^}]*"inodes":3001');
    const released = await node.batch(
      [...removed, ...untracked, big].map((path) => ["DELETE", `/v1/volumes?path=${path}`]),
    );
    expect(released.filter(({ state }) => state !== "released")).toEqual([]);
    expect((await node.track(big)).error.message).toContain(
      "every project ID from 800000 to 800002 is in use",
    );

    expect([await node.report("xfs"), await node.report("ext4")]).toEqual(before);
    expect(await sharedFiles()).toEqual({
      projects: withKubelets.projects.replace(/^\d+:.*\/many\/.*\n/gm, ""),
      projid: withKubelets.projid.replace(/^volready-.*\n/gm, ""),
    });
    expect(JSON.parse(await node.sh("cat /var/lib/volready/volumes.json"))).toEqual({
      version: 3,
      volumes: [],
    });
  });

  it("leaks nothing and loses nothing after a SIGKILL at each step of track and untrack", async () => {
    await node.kill("TERM");
    await share("crashes");
    expect(await node.guest.run("node /share/crashes.cjs crash")).toMatchObject({ status: 137 });
    const copies = linesOf(await node.sh("node /share/crashes.cjs recover")).map((line) => JSON.parse(line));
    const reports = { xfs: await node.report("xfs"), ext4: await node.report("ext4") };
    expect(new Set(copies.map(({ before }) => before))).toEqual(
      new Set([
        "rename",
        "appendFile",
        "submit",
        "setProjectMark",
        "setLimits",
        "clearRootProject",
        "the end",
      ]),
    );

    for (const { type, operation, step, before, path, firstProjectId: id, ...after } of copies) {
      const where = `${type}: ${operation}, killed before step ${step} (${before})`;
      // Each operation holds from the moment that it is on record, which is its first rename.
      const begun = copies.some(
        (other) =>
          other.type === type &&
          other.operation === operation &&
          other.before === "rename" &&
          other.step < step,
      );
      const tracked = begun === (operation === "track");
      expect(after.withoutDaemon.usage?.inodes ?? 3, where).toBe(3);
      expect({ ...after, quota: reports[type][id] }, where).toMatchObject({
        projects: `1:/theirs\n${tracked ? `${id}:${path}\n` : ""}`,
        projid: `theirs:1\n${tracked ? `volready-${id}:${id}\n` : ""}`,
        quota: tracked ? { inodes: 3, limitBytes: MiB, limitInodes: 100 } : undefined,
      });
      expect(after.volume?.method, where).toBe(tracked ? "quota" : undefined);
      expect(
        after.files.filter((name) => name.startsWith(".")),
        where,
      ).toEqual([]);
    }
    expect(await node.sh("getfattr -R -m trusted --absolute-names /mnt/*/crashes")).toBe("");
  });

  describe("behind the CSI proxy", () => {
    let seen: Json;
    beforeAll(async () => {
      await share("publishes");
      seen = JSON.parse(await node.sh("node /share/publishes.cjs"));
    });

    it("knows its own project ID at the next publish, with no walk, even if another volume took the number", () => {
      const { first, between, again, listed, usurper, besideUsurper } = seen.again;
      const own = { method: "quota", projectId: 70_000, inodes: 2 };
      expect(first).toMatchObject(own);
      expect(between).toEqual({ volumes: [], projects: "" });
      expect([listed, usurper.projectId]).toEqual(["70000:/mnt/target\n", 70_000]);
      for (const volume of [again, besideUsurper]) {
        expect(volume).toMatchObject({ ...own, walks: 0 });
        expect(volume.foreignProject).toBeUndefined();
      }
    });

    it("lets such a volume have a limit, and leaves nothing on it after untrack", () => {
      const { limited, idsWhenLimited, left } = seen.again;
      expect(limited).toMatchObject({ projectId: 70_001, inodes: 2, limitInodes: 9 });
      expect(idsWhenLimited).toBe("70001");
      expect(left).toEqual({ ids: "0", marks: "" });
    });

    it("stops a track that is under way before the unmount, whether or not its walk has begun", () => {
      expect(seen.early).toEqual(Array(2).fill({ code: "unavailable", volumes: [], jobs: 0 }));
    });

    describe.each(filesystems)("with a fast start on %s", (type) => {
      it("tags a small volume before its pod starts, and counts and limits it through the mapped mount", () => {
        const { mapped, wrote, usage, pastLimit, differences } = seen.fast[type];
        expect(mapped.atStart).toMatchObject({ state: "active", method: "quota", inodes: 6 });
        expect(mapped.job).toMatchObject({ state: "done", strategy: "mapped", pod: { name: "db" } });
        expect([wrote, pastLimit, differences]).toEqual([0, 1, []]);
        expect(usage.volume).toMatchObject({ ...usage.du, method: "quota" });
      });

      it("takes a project ID off, and gives one, through a mapped mount", () => {
        expect(seen.fast[type].through).toEqual({
          untracked: "0",
          tracked: expect.stringMatching(/^7[34]\d{3}$/),
          mount: expect.stringContaining("idmapped"),
        });
      });

      it("tags a large volume neither before its pod nor behind it, but when asked by name", () => {
        const { swept, left, later } = seen.fast[type];
        expect(swept.job).toMatchObject({ state: "done", changed: 0 });
        expect(swept.atStart).toMatchObject({
          method: "walk",
          reason: expect.stringContaining("fast start"),
        });
        expect(left).toEqual({ jobs: 1, ids: "0" });
        expect(later).toMatchObject({ method: "quota", inodes: 1103 });
      });
    });

    describe.each(filesystems)("without harm to the pod, on %s", (type) => {
      it.each([
        "a symlink",
        "an overlay's whiteout",
        "a file that is linked from outside",
        // XFS lets an immutable file be tagged.
        ...(type === "ext4" ? ["an immutable file"] : []),
      ])("leaves a tree with %s untagged, so that renames work", (kind) => {
        const walked = { state: "active", method: "walk", rename: "done", ids: "0", projects: "" };
        expect(seen.untaggable[type].kinds[kind]).toEqual(walked);
      });

      it("checks a large tree that cannot be tagged only once", () => {
        expect(seen.untaggable[type].walks).toEqual([1, 0]);
      });

      it("tags nothing behind a running pod, nor for a second one, but at the next start", () => {
        expect(seen.untaggable[type]).toMatchObject({ behindPod: "0", alone: "quota" });
      });
    });

    describe.each(filesystems)("with limit: size on %s", (type) => {
      it("keeps the larger limit where two PersistentVolumes name one directory, and tells the other's pod", () => {
        const { limitBytes, writes, events } = seen.size[type].twice;
        expect([limitBytes, writes]).toEqual([64 << 20, true]);
        expect(JSON.stringify(events)).toMatch(
          /VolumeNotLimited.*PersistentVolume large names the same directory/,
        );
      });

      it("tells the pod of a volume that is over its size, and follows an expansion", () => {
        const { over, expanded } = seen.size[type];
        expect(over).toMatchObject({
          limitBytes: MiB,
          namespace: "shop",
          pod: "db",
          claim: "data",
          writes: false,
        });
        expect(over.events).toEqual([
          { reason: "VolumeOverSize", message: expect.stringContaining("of 1.0 MiB") },
        ]);
        expect(expanded).toEqual({ df: "8192", writes: [false, true] });
      });

      it("keeps the limit between pods, and clears it when it is turned off or the volume is deleted", () => {
        expect(seen.size[type].limits).toEqual({
          unpublished: "8192",
          turnedOff: "",
          turnedOn: "8192",
          deleted: "",
        });
      });

      it("leaves alone a project that the driver has set, and says so", () => {
        const { foreignProject, limitBytes, events, ids } = seen.size[type].theirs;
        expect([foreignProject, limitBytes, ids]).toEqual([
          true,
          undefined,
          expect.stringMatching(/^7[78]500$/),
        ]);
        expect(events).toEqual([
          { reason: "VolumeNotLimited", message: expect.stringContaining("someone else") },
        ]);
      });
    });

    it("clears the limit of a deleted volume on a disk that it sees only through another volume", () => {
      expect(seen.hidden).toEqual({ before: true, after: false });
    });

    it("keeps neither kubelet nor other volumes from the project files while a filesystem hangs", () => {
      expect(seen.hung).toMatchObject({
        kubeletCanLock: true,
        healthy: { method: "quota", projectId: 72_000 },
        late: { method: "quota", projectId: 72_001 },
      });
    });
  });
});
