import { randomUUID } from "node:crypto";
import { statSync } from "node:fs";
import { join } from "node:path";
import { status } from "@grpc/grpc-js";
import { beforeAll, describe, expect, it } from "vitest";
import { mountFuse } from "../support/fuse.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { du, labelOf, markOf, notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { run, shell, until } from "../support/run.ts";
import { type Rig, startRig } from "./rig.ts";

describeWith([disk("xfs"), fuse, program("getfattr", "chattr", "fsfreeze")], "publishing", () => {
  const scratch = useScratch();
  const label = "system_u:object_r:container_file_t:s0:c1,c2";
  let volumes: string;
  beforeAll(() => {
    volumes = mountDisk(scratch(), "xfs");
  });

  function tree() {
    const root = scratch().dir(volumes);
    shell(root, "mkdir -m 700 db; echo data > db/table; echo key > key; chmod 400 key");
    return root;
  }

  async function expectUntouched(rig: Rig, options) {
    const root = tree();
    const before = snapshot(root);
    expect((await rig.volume(root, options).publish()).code).toBe("OK");
    expect(touchedBetween(before, snapshot(root))).toEqual([]);
  }

  /** A volume whose walk stands still until `clear`. */
  async function stalledTree() {
    const mount = await mountFuse(scratch(), { backing: tree() });
    await mount.inject({ ops: ["chown"], error: "hang", path: "db/table" });
    scratch().defer(() => mount.clear());
    return mount;
  }

  describe("with the policy always", () => {
    let rig: Rig;
    beforeAll(async () => {
      rig = await startRig(scratch(), { policy: "always" }, { logLevel: "trace" });
    });

    it.each([2000, 0])("gives the volume group %i, and lets go of it", async (group) => {
      const root = tree();
      const volume = rig.volume(root, { group: `${group}` });
      expect((await volume.publish()).code).toBe("OK");
      expect(notPreparedFor(root, group)).toEqual([]);
      expect((await volume.unpublish()).code).toBe("OK");
    });

    it.each([{ readonly: true }, { block: true }, { group: "" }])("leaves %o alone", (options) =>
      expectUntouched(rig, options),
    );

    it("stands aside for a driver that has the capability", async () => {
      rig.driver.capabilities = [6];
      await expectUntouched(rig, {}).finally(() => Object.assign(rig.driver, { capabilities: [2] }));
    });

    it("ignores attributes that are not allowed", async () => {
      const root = tree();
      await rig
        .volume(root, { attributes: { "volready/modes": "keep", "volready/exclude": "db" } })
        .publish();
      expect(notPreparedFor(root, 2000)).toEqual([]);
    });

    it("takes no name for a group, and mounts nothing then", async () => {
      const forwarded = rig.driver.callsOf("publish").length;
      const reply = await rig.volume(tree(), { group: "root" }).publish();
      expect(reply).toMatchObject({ code: "ABORTED", details: expect.stringContaining("no group ID") });
      expect(rig.driver.callsOf("publish")).toHaveLength(forwarded);
    });

    it("answers ABORTED with progress, and walks once however the retries fall", async () => {
      const mount = await stalledTree();
      const volume = rig.volume(mount.path);
      const jobs = async () => (await rig.jobs()).filter(({ path }) => path === volume.target);
      for (let attempt = 0; attempt < 2; attempt++) {
        const reply = await volume.publish({ timeoutMs: 4000 });
        expect(reply).toMatchObject({
          code: "ABORTED",
          details: expect.stringMatching(/\d+ entries scanned/),
        });
      }
      await mount.clear();
      await until("the job has ended between two calls", async () => (await jobs())[0].state === "done");
      expect((await volume.publish()).code).toBe("OK");
      expect(await jobs()).toHaveLength(1);
      expect(notPreparedFor(mount.backing, 2000)).toEqual([]);
    });

    it("never lets a driver's later error say that nothing is mounted", async () => {
      const mount = await stalledTree();
      const volume = rig.volume(mount.path);
      await volume.publish({ timeoutMs: 4000 });
      const usual = rig.driver.handlers.publish;
      rig.driver.handlers.publish = () => Promise.reject({ code: status.INTERNAL, details: "backend down" });
      const reply = await volume
        .publish()
        .finally(() => Object.assign(rig.driver.handlers, { publish: usual }));
      expect(reply).toMatchObject({
        code: "ABORTED",
        details: expect.stringContaining("INTERNAL: backend down"),
      });
      await mount.clear();
    });

    it("stops the walk before the driver unmounts", async () => {
      const mount = await stalledTree();
      const volume = rig.volume(mount.path);
      const publishing = volume.publish();
      await mount.untilHanging();
      const forwarded = rig.driver.callsOf("unpublish").length;
      const unpublishing = volume.unpublish();
      // Each of these crosses the proxy after the unpublish did.
      for (let turn = 0; turn < 20; turn++) await rig.call("info");
      expect(rig.driver.callsOf("unpublish")).toHaveLength(forwarded);
      await mount.clear();
      expect((await unpublishing).code).toBe("OK");
      expect((await publishing).code).toBe("ABORTED");
      expect(statSync(mount.backing).gid).toBe(0);
    });

    it("lets no driver unmount a disk that a walk still holds, since it may do so lazily", async () => {
      const root = mountDisk(scratch(), "ext4", { megabytes: 16 });
      const volume = rig.volume(root);
      const forwarded = rig.driver.callsOf("unpublish").length;
      run("fsfreeze", "--freeze", root);
      try {
        await until("a job is at work", async () => {
          await volume.publish({ timeoutMs: 3000 });
          return rig.isBusyWith(volume.target);
        });
        for (let attempt = 0; attempt < 2; attempt++) await volume.unpublish({ timeoutMs: 2000 });
        expect(rig.driver.callsOf("unpublish")).toHaveLength(forwarded);
      } finally {
        run("fsfreeze", "--unfreeze", root);
      }
      expect((await volume.unpublish()).code).toBe("OK");
    });

    it("stops a held walk when kubelet tries again without delegating", async () => {
      const mount = await stalledTree();
      const podUid = randomUUID();
      const [delegated, plain] = ["2000", ""].map((group) => rig.volume(mount.path, { podUid, group }));
      await delegated.publish({ timeoutMs: 4000 });
      await mount.untilHanging();
      expect((await plain.publish()).code).toBe("OK");
      await mount.clear();
      await until("the walk has ended", async () => !(await rig.isBusyWith(plain.target)));
      expect((await rig.jobs()).filter(({ path }) => path === plain.target)).toMatchObject([
        { state: "cancelled" },
      ]);
    });

    it("has publishes of one volume wait for each other", async () => {
      const mount = await stalledTree();
      const first = rig.volume(mount.path).publish();
      await mount.untilHanging();
      const [same, rival] = [rig.volume(mount.path), rig.volume(mount.path, { group: "3000" })];
      const joining = same.publish();
      await until("it has joined", async () => (await rig.jobs()).some(({ joins }) => joins > 0));
      const waiting = rival.publish();
      await until("the rival is queued", async () =>
        (await rig.jobs()).some(({ state }) => state === "queued"),
      );
      await mount.clear();
      expect((await Promise.all([first, joining, waiting])).map(({ code }) => code)).toEqual([
        "OK",
        "OK",
        "OK",
      ]);
      expect(notPreparedFor(mount.backing, 3000)).toEqual([]);
    });

    it("still serves the second pod when the first is deleted during their shared walk", async () => {
      const mount = await stalledTree();
      const [leaving, staying] = [rig.volume(mount.path), rig.volume(mount.path)];
      await leaving.publish({ timeoutMs: 4000 });
      await staying.publish({ timeoutMs: 4000 });
      const unpublishing = leaving.unpublish();
      for (let turn = 0; turn < 20; turn++) await rig.call("info");
      await mount.clear();
      expect((await unpublishing).code).toBe("OK");
      await until("the retry succeeds", async () => (await staying.publish()).code === "OK");
      expect(notPreparedFor(mount.backing, 2000)).toEqual([]);
    });

    it("starts the pod despite an immutable file, keeps the mark, and says so", async () => {
      const root = tree();
      run("chattr", "+i", join(root, "key"));
      const counted = await rig.publishes("failed-continued");
      const volume = rig.volume(root);
      expect((await volume.publish()).code).toBe("OK");
      expect(notPreparedFor(root, 2000)).toEqual(["key"]);
      expect(markOf(root)).toBeDefined();
      expect(await rig.publishes("failed-continued")).toBe(counted + 1);
      const isReport = ({ path, msg }) => path === volume.target && msg.includes("starts anyway");
      await until("it is logged", () => rig.daemon.logs().some(isReport));
    });

    it("keeps secrets, mount flags and tokens out of logs, metrics and jobs", async () => {
      const secrets = {
        secrets: { password: "hunter2" },
        mountFlags: ["password=hunter2"],
        attributes: { "csi.storage.k8s.io/serviceAccount.tokens": "hunter2" },
      };
      await rig.volume(tree(), secrets).publish();
      await rig.volume(tree(), { ...secrets, group: "bad" }).publish();
      rig.driver.handlers.publish = () =>
        Promise.reject({ code: status.INTERNAL, details: "-o password=hunter2" });
      await rig.volume(tree(), secrets).publish();
      await until("the last call is logged", () => rig.daemon.logs().some(({ code }) => code === "INTERNAL"));
      const everything =
        rig.daemon.stderr() + (await rig.daemon.metrics()) + JSON.stringify(await rig.jobs());
      expect(everything).not.toContain("hunter2");
    });
  });

  it("keeps the pod waiting under onFailure: fail, until the fault is mended", async () => {
    const rig = await startRig(scratch(), { onFailure: "fail" });
    const root = tree();
    run("chattr", "+i", join(root, "key"));
    const volume = rig.volume(root);
    expect(await volume.publish()).toMatchObject({
      code: "ABORTED",
      details: expect.stringContaining("EPERM"),
    });
    expect(statSync(root).gid).toBe(0);
    run("chattr", "-i", join(root, "key"));
    expect((await volume.publish()).code).toBe("OK");
    expect(notPreparedFor(root, 2000)).toEqual([]);
    expect([await rig.publishes("failed-blocked"), await rig.publishes("prepared")]).toEqual([1, 1]);
  });

  it("applies no group under the fsGroupPolicy None", async () => {
    await expectUntouched(await startRig(scratch(), { fsGroupPolicy: "None" }), { fsType: "xfs" });
  });

  it("needs a filesystem type and a single node under ReadWriteOnceWithFSType", async () => {
    const rig = await startRig(scratch(), { fsGroupPolicy: "ReadWriteOnceWithFSType" });
    await expectUntouched(rig, { accessMode: 1 });
    const prepared = [];
    for (const accessMode of [0, 1, 2, 3, 4, 5, 6, 7]) {
      const root = tree();
      await rig.volume(root, { accessMode, fsType: "xfs" }).publish();
      if (statSync(root).gid === 2000) prepared.push(accessMode);
    }
    expect(prepared).toEqual([1, 6, 7]);
  });

  it("applies a fixed label, unless the volume is mounted with one", async () => {
    const rig = await startRig(scratch(), { label });
    const root = tree();
    await rig.volume(root, { group: "" }).publish();
    expect([labelOf(join(root, "db/table")), statSync(root).gid]).toEqual([`${label}\0`, 0]);
    await expectUntouched(rig, { group: "", mountFlags: [`context="${label}"`] });
  });

  it("sets the group when kubelet delegates only in a later try, while a label is being applied", async () => {
    const rig = await startRig(scratch(), { label });
    const mount = await mountFuse(scratch(), { backing: tree() });
    await mount.inject({ ops: ["readdir"], error: "hang", path: "db" });
    scratch().defer(() => mount.clear());
    const podUid = randomUUID();
    const [plain, delegated] = ["", "2000"].map((group) => rig.volume(mount.path, { podUid, group }));
    expect((await plain.publish({ timeoutMs: 4000 })).code).not.toBe("OK");
    await mount.clear();
    expect([(await delegated.publish()).code, notPreparedFor(mount.backing, 2000)]).toEqual(["OK", []]);
  });

  describe("with attributes allowed", () => {
    let rig: Rig;
    beforeAll(async () => {
      rig = await startRig(scratch(), { allowAttributes: ["modes", "exclude", "track"], exclude: ["key"] });
    });

    it("follows them, and keeps the operator's own excludes", async () => {
      const root = tree();
      const attributes = { "volready/modes": "keep", "volready/exclude": "other, db/table" };
      await rig.volume(root, { attributes }).publish();
      expect(shell(root, "stat -c %a:%g db db/table key")).toBe("700:2000\n644:0\n400:0\n");
    });

    it("names a bad one", async () => {
      const reply = await rig.volume(tree(), { attributes: { "volready/modes": "wide" } }).publish();
      expect(reply).toMatchObject({ code: "ABORTED", details: expect.stringContaining("volready/modes") });
    });

    it.each(["2000", ""])("reports a tracked volume's own usage (group %j)", async (group) => {
      const root = tree();
      const volume = rig.volume(root, { group, attributes: { "volready/track": "true" } });
      await volume.publish();
      const { bytes, inodes } = du(root);
      const used = async () => (await volume.stats()).message.usage.map((usage) => usage.used);
      await expect.poll(used, { timeout: 60_000 }).toEqual([bytes, inodes]);

      const total = Number(run("df", "-B1", "--output=size", root).split("\n")[1]);
      expect((await volume.stats()).message).toMatchObject({
        usage: [{ unit: 1, total }, { unit: 2 }],
        condition: { message: "healthy" },
      });
      expect((await volume.unpublish()).code).toBe("OK");
      expect((await rig.daemon.call("GET", "/v1/volumes")).body.volumes).toEqual([]);
    });

    it("leaves the figures of other volumes to the driver", async () => {
      const volume = rig.volume(tree());
      await volume.publish();
      rig.driver.handlers.stats = () => ({ usage: [{ unit: 1, used: 123 }] });
      expect((await volume.stats()).message.usage).toMatchObject([{ unit: 1, used: 123 }]);
    });
  });

  it("adds volume statistics to a driver that has none, when every volume is tracked", async () => {
    const rig = await startRig(scratch(), { track: true });
    rig.driver.capabilities = [];
    rig.driver.handlers.stats = undefined;
    expect((await rig.call("capabilities")).message.capabilities).toContainEqual({ rpc: { type: 2 } });
    const root = tree();
    const volume = rig.volume(root);
    await volume.publish();
    const total = Number(run("df", "-B1", "--output=size", root).split("\n")[1]);
    const bytes = async () => (await volume.stats()).message?.usage[0];
    await expect.poll(bytes, { timeout: 60_000 }).toMatchObject({ used: du(root).bytes, total });
  });
});
