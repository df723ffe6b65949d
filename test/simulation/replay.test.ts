// Keeps the simulation's engine honest. The real addon follows the same histories on real mounts, and after each of
// the daemon's calls the two trees must be the same.
import { chmodSync, chownSync, mkdirSync, renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { expect, it } from "vitest";
import { DiskTree } from "../../src/core/prepare/disk.ts";
import { Opener } from "../../src/platform/tree/opener.ts";
import { mountBind, mountDisk, unmount } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { markOf, xattrsOf } from "../support/oracle.ts";
import { run, shell, sized } from "../support/run.ts";
import { historyOf } from "./history.ts";
import { type Recorded, record } from "./recording.ts";

const count = sized(60, 2000);
const opener = new Opener();
const desired = { exclude: [], allowOutsideLinks: true };

function treeOf(root: string): string[] {
  const labels = xattrsOf(root, "security.selinux");
  const lines = shell(root, "find . -printf '%P %m %U:%G\\n'").trimEnd().split("\n");
  return lines
    .map((line) => line.replace(/^ /, ". "))
    .map((line) => `${line} ${labels.get(line.split(" ")[0])?.replace("\0", "") ?? "-"}`)
    .sort();
}

function change(path: string, { uid = -1, gid, mode, label, isFrozen }): void {
  if (gid !== undefined) chownSync(path, uid, gid);
  if (mode !== undefined) chmodSync(path, mode);
  if (label !== undefined) run("setfattr", "-n", "security.selinux", "-v", label, path);
  if (isFrozen !== undefined) run("chattr", isFrozen ? "+i" : "-i", path);
}

/** What the worker goes by, of each answer. */
const essence = {
  observe: ({ root: { uid, gid, mode }, mount, marks, lastMapping }) => [
    uid,
    gid,
    mode & 0o7777,
    !!mount.isMapped,
    marks,
    lastMapping,
  ],
  walk: ({ failed, changed, mismatched, differences }) => ({
    failed,
    changed,
    mismatched,
    differing: differences
      .map(({ path }) => `${path}`)
      .filter((path) => path !== ".")
      .sort(),
  }),
};

async function follow(deeds: Recorded[], root: string, story: string): Promise<void> {
  // The real time of each simulated moment from which a walk spares what has changed.
  const moments = new Map<number, number | undefined>();
  for (const { method, args } of deeds)
    if (method === "walk" && args[0].pods?.since !== undefined) moments.set(args[0].pods.since, undefined);

  for (const [index, deed] of deeds.entries()) {
    const passed = [...moments].filter(
      ([at, real]) => !real && (at < deed.at || at === deed.args?.[0]?.pods?.since),
    );
    if (passed.length > 0) {
      await sleep(12);
      for (const [at] of passed) moments.set(at, Date.now());
      await sleep(12);
    }
    const path = join(root, deed.path);
    if (deed.does === "mount") {
      mkdirSync(deed.path, { recursive: true });
      mountBind(deed.source ?? root, deed.path);
    } else if (deed.does === "unmount") unmount(deed.path);
    else if (deed.does === "move") renameSync(path, join(root, deed.to));
    else if (deed.does === "call") await call(deed, moments, root, `${story}, deed ${index}: ${deed.method}`);
    else {
      if (deed.does === "add") (deed.isDirectory ? mkdirSync : (file) => writeFileSync(file, ""))(path);
      change(path, deed.fields);
    }
  }
}

async function call(
  { path, method, args, answer, tree: expected, mark },
  moments,
  root: string,
  where: string,
) {
  const tree = await DiskTree.open(opener, path, {});
  try {
    const observed = await tree.observe(desired);
    const [order] = args;
    const pods = order?.pods && { ...order.pods, since: moments.get(order.pods.since) };
    const real =
      method === "observe"
        ? observed
        : await tree[method](...(method === "walk" ? [{ ...order, pods }, desired, {}] : args));
    expect(essence[method]?.(real), `${where} ${JSON.stringify(order)}`).toEqual(essence[method]?.(answer));
  } finally {
    await tree.close();
  }
  if (method === "walk") expect([treeOf(root), markOf(root)], where).toEqual([expected, mark]);
}

describeWith([disk("xfs"), disk("ext4"), program("getfattr", "chattr")], "the engine in memory", () => {
  const scratch = useScratch();

  it(`does what the addon does on XFS and ext4, in ${count} histories`, async () => {
    const filesystems = [mountDisk(scratch(), "xfs"), mountDisk(scratch(), "ext4")];
    const seen = new Set();
    for (let seed = 1; seed <= count; seed++) {
      const deeds = await record(historyOf(seed), scratch().dir());
      await follow(deeds, scratch().dir(filesystems[seed % 2]), `seed ${seed}`);
      for (const { method, args, answer } of deeds)
        seen
          .add(method)
          .add(args?.[0]?.pods?.areRunning && "sweep")
          .add(answer?.failed > 0 && "failure");
    }
    expect([...seen]).toEqual(expect.arrayContaining(["map", "dropSetgid", "sweep", "failure"]));
  });
});
