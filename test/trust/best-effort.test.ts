// Under `onFailure: continue` a fault costs the pod only the entries that it touches, and is never silent.
import { beforeAll, expect, it } from "vitest";
import { type Rig, startRig } from "../csi/rig.ts";
import { labelA } from "../support/engine.ts";
import { mountFuse } from "../support/fuse.ts";
import { describeWith, fuse, program, useScratch } from "../support/needs.ts";
import { markOf, snapshot } from "../support/oracle.ts";
import { until } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";

const below = (directory) => [0, 1, 2].map((file) => `${directory}/f${file}`);
const everything = [".", ...["d0", "d1"].flatMap((directory) => [directory, ...below(directory)])];

/** The entries that lack each part. */
function lacking(root) {
  const where = (isWrong) =>
    [...snapshot(root)].flatMap(([path, entry]) => (isWrong(entry) ? path : [])).sort();
  return {
    group: where(({ gid }) => gid !== 2000),
    mode: where(({ type, mode }) => ~mode & (type === "d" ? 0o2770 : 0o660)),
    label: where(({ label }) => label !== `${labelA}\0`),
  };
}
const nothing = { group: [], mode: [], label: [] };
const unreached = (paths) => ({ group: paths, mode: paths, label: paths });

describeWith([fuse, program("getfattr")], "faults of the storage, when the pod may start anyway", () => {
  const scratch = useScratch();
  let rig: Rig;
  beforeAll(async () => {
    rig = await startRig(scratch(), { onFailure: "continue", label: labelA, allowAttributes: ["policy"] });
  });

  it.each([
    ["lookup", "d1/f2", ["d1/f2"]],
    ["lookup", "d1", ["d1", ...below("d1")]],
    ["readdir", "d1", below("d1")],
  ])(
    "%s gives EIO at %s: the rest is done, and the pod waits, as under kubelet",
    async (op, path, unseen) => {
      const mount = await mountFuse(scratch(), { cacheSeconds: 0 });
      fillTree(mount.backing, 2, 3);
      await mount.inject({ ops: [op], error: "EIO", path });
      const volume = rig.volume(mount.path);

      expect(await volume.publish()).toMatchObject({
        code: "ABORTED",
        details: expect.stringContaining("EIO"),
      });
      expect(lacking(mount.backing)).toEqual(unreached([".", ...unseen]));
      expect(markOf(mount.backing)).toBeDefined();

      await mount.clear();
      await until("the pod starts", async () => (await volume.publish()).code === "OK");
      expect([lacking(mount.backing), markOf(mount.backing)]).toEqual([nothing, undefined]);
    },
  );

  it.each([
    ["chown", "EIO", "d1/f2", { group: ["d1/f2"] }],
    ["chown", "EDQUOT", "d1/f2", { group: ["d1/f2"] }],
    ["chown", "EPERM", "d1", { group: ["d1"] }],
    ["chown", "EROFS", "d1*", { group: ["d1", ...below("d1")] }],
    ["chown", "EIO", ".", { group: ["."] }],
    ["chown", "EPERM", "*", { group: everything }],
    ["chmod", "EIO", "d1/f2", { mode: ["d1/f2"] }],
    ["chmod", "EIO", ".", { mode: ["."] }],
    ["chmod", "EPERM", "*", { mode: everything }],
    ["setxattr", "ENOSPC", "d1/f2", { label: ["d1/f2"] }],
    ["setxattr", "EDQUOT", "d1", { label: ["d1"] }],
    ["setxattr", "EINVAL", "d*", { label: everything.slice(1) }],
  ])(
    "%s gives %s at %s: the rest is done, the fault is told, and a later start mends it",
    async (op, error, path, left) => {
      const mount = await mountFuse(scratch(), { cacheSeconds: 0 });
      fillTree(mount.backing, 2, 3);
      await mount.inject({ ops: [op], error, path });
      const counted = await rig.publishes("failed-continued");
      const volume = rig.volume(mount.path);

      expect((await volume.publish()).code).toBe("OK");
      // Where entries failed, the root gets no label, since CRI-O would then skip its own relabel.
      const label = [...(path === "." ? [] : ["."]), ...(left.label ?? [])];
      expect(lacking(mount.backing)).toEqual({ ...nothing, ...left, label });
      expect(markOf(mount.backing)).toBeDefined();
      expect(await rig.publishes("failed-continued")).toBe(counted + 1);
      const isReport = ({ path, msg }) => path === volume.target && msg.includes("starts anyway");
      expect((await until("it is logged", () => rig.daemon.logs().find(isReport))).cause).toBeTruthy();
      const [job] = (await rig.jobs()).filter(({ path }) => path === volume.target);
      expect(job.failures).toContainEqual(expect.objectContaining({ code: error }));
      expect((await volume.unpublish()).code).toBe("OK");

      await mount.clear();
      expect((await rig.volume(mount.path).publish()).code).toBe("OK");
      // Under OnRootMismatch, a mode that lacks bits may be the pod's own choice.
      expect(lacking(mount.backing)).toMatchObject(op === "chmod" ? { group: [], label: [] } : nothing);
      expect(
        (await rig.volume(mount.path, { attributes: { "volready/policy": "always" } }).publish()).code,
      ).toBe("OK");
      expect([lacking(mount.backing), markOf(mount.backing)]).toEqual([nothing, undefined]);
    },
  );
});
