// Keeps the simulation's walks honest. The real addon carries out the orders that histories gave, on real copies of
// their trees, and must do the same as the walk in memory.
import { chmodSync, chownSync, mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { expect, it } from "vitest";
import { startsAddon } from "../../src/platform/native/starts.ts";
import { Opener } from "../../src/platform/tree/opener.ts";
import { runWalk } from "../../src/platform/tree/walk.ts";
import { mountBind, mountDisk, unmount } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { xattrsOf } from "../support/oracle.ts";
import { run, shell, sized } from "../support/run.ts";
import { bundle } from "./bundle.ts";
import { Disk, type Entry, pathOf } from "./edges/disk.ts";
import { MemoryWalk } from "./edges/walk.ts";
import { search } from "./run.ts";

const histories = sized(600, 20_000);
const walksOfEachKind = sized(4, 100);
const opener = new Opener();

/** A real disk here cannot be made to fail a listing. */
function diskOf(entries): Disk {
  const inMemory = new Disk({ now: 0 }, 0);
  inMemory.entries.splice(0, 1, ...entries.map((entry) => ({ ...entry, failingListings: 0 })));
  for (const entry of inMemory.entries) entry.parent = inMemory.entries[entry.parent];
  // The copy is made without renames, so no entry can be older than its directory, which it changes.
  const bornAt = (entry: Entry): number => Math.max(entry.bornAt, entry.parent ? bornAt(entry.parent) : 0);
  for (const entry of inMemory.entries) entry.bornAt = bornAt(entry);
  for (const entry of inMemory.entries) {
    for (const each of [entry, entry.parent ?? entry])
      each.changedAt = Math.max(each.changedAt, entry.bornAt);
  }
  return inMemory;
}

/** Makes and changes each entry between the same `moments`. Resolves with the real time that stands for each. */
async function copy({ entries }: Disk, root: string, moments: number[]): Promise<Map<number, number>> {
  const finish = (
    { uid, gid, mode, label, projectId, isDirectory, isImmutable }: Entry,
    path: string,
  ): void => {
    chownSync(path, uid, gid);
    chmodSync(path, mode);
    if (label) run("setfattr", "-n", "security.selinux", "-v", label, path);
    if (projectId) run("chattr", "-p", `${projectId}`, ...(isDirectory ? ["+P"] : []), path);
    if (isImmutable) run("chattr", "+i", path);
  };
  const real = new Map<number, number>();
  let last = Number.NEGATIVE_INFINITY;
  for (const moment of [...new Set(moments)].sort((a, b) => a - b).concat(Number.POSITIVE_INFINITY)) {
    const isDue = (time: number): boolean => time > last && time <= moment;
    const born = entries.filter(({ bornAt }) => isDue(bornAt));
    for (const entry of born)
      if (entry.isDirectory) mkdirSync(join(root, pathOf(entry)), { recursive: true });
    for (const entry of born) if (!entry.isDirectory) writeFileSync(join(root, pathOf(entry)), "");
    for (const entry of entries) if (isDue(entry.changedAt)) finish(entry, join(root, pathOf(entry)));
    last = moment;
    if (!Number.isFinite(moment)) break;
    await sleep(12);
    real.set(moment, Date.now());
    await sleep(12);
  }
  return real;
}

const linesOf = ({ entries }: Disk): string[] =>
  entries
    .map(
      (entry) => `${pathOf(entry)} ${entry.mode.toString(8)} ${entry.uid}:${entry.gid} ${entry.label ?? "-"}`,
    )
    .sort();

function linesAt(root: string): string[] {
  const labels = xattrsOf(root, "security.selinux");
  const lines = shell(root, "find . -printf '%P %m %U:%G\\n'").trimEnd().split("\n");
  return lines
    .map((line) => line.replace(/^ /, ". "))
    .map((line) => `${line} ${labels.get(line.split(" ")[0])?.replace("\0", "") ?? "-"}`)
    .sort();
}

/** What the daemon goes by. */
const essenceOf = ({ failed, changed, mismatched, foreign, differences }) => ({
  ...{ failed, changed, mismatched, foreign },
  differing: differences
    .map(({ path }) => `${path}`)
    .filter((path) => path !== ".")
    .sort(),
});

/** The traits of a walk that lead the addon down different paths. */
function traitsOf({ order, mapping, entries }): string[] {
  const { task, modes, owner, replacesGroup, label, projectId, only, pods, otherUsers } = order;
  const traits = {
    ...{ owner, replacesGroup, label, projectId, only, mapping },
    sweep: pods?.areRunning,
    spared: entries.some(({ changedAt }) => changedAt > pods?.since),
    immutable: entries.some(({ isImmutable }) => isImmutable),
    others: otherUsers?.length,
  };
  return [task, modes, ...Object.keys(traits).filter((name) => traits[name])];
}

describeWith([disk("xfs"), disk("ext4"), program("getfattr", "chattr")], "the walk in memory", () => {
  const scratch = useScratch();

  it(`does what the addon does on XFS and ext4, for walks of each kind in ${histories} histories`, async () => {
    const [xfs, ext4] = [mountDisk(scratch(), "xfs"), mountDisk(scratch(), "ext4")];
    const { walks } = await search(await bundle("walks"), 1, histories, "--walks", "--all", "--quiet");
    const counts = new Map<string, number>();
    for (const [at, walk] of walks.entries()) {
      const { mapping, entries } = walk;
      const kind = traitsOf(walk).join();
      if (counts.get(kind) >= walksOfEachKind || walk.order.task === "probe-group") continue;
      // In memory an immutable entry refuses a project ID, as on ext4. XFS lets it have one.
      if (/projectId.*immutable/.test(kind)) continue;
      counts.set(kind, (counts.get(kind) ?? 0) + 1);

      // The copy is only a directory, and a scan would take in its whole filesystem.
      const order = {
        ...walk.order,
        scan: undefined,
        only: walk.order.only?.map((path) => Buffer.from(path)),
      };
      const inMemory = diskOf(entries);
      const hasProjects = order.projectId !== undefined || entries.some(({ projectId }) => projectId);
      const root = scratch().dir(hasProjects || at % 2 ? xfs : ext4);
      const { since, unseen } = order.pods ?? {};
      const moments = [since, unseen?.from, unseen?.until].filter((time) => time !== undefined);
      const real = await copy(inMemory, root, moments);
      const pods = order.pods && {
        ...order.pods,
        since: real.get(since),
        unseen: unseen && { from: real.get(unseen.from), until: real.get(unseen.until) },
      };
      const mountPoint = scratch().dir();
      mountBind(root, mountPoint);
      const report = await opener.withRoot(mountPoint, {}, async (opened) => {
        if (mapping) await startsAddon().mapMount(opened.handle, mapping);
        return runWalk(opened, { ...order, pods }, {});
      });
      unmount(mountPoint);

      const expected = new MemoryWalk(inMemory, { mapping }, order);
      Array.from(expected.moves(Math.random));
      expect([essenceOf(report), linesAt(root)], JSON.stringify(walk)).toEqual([
        essenceOf(expected.report),
        linesOf(inMemory),
      ]);
    }
    const traits = [...counts.keys()].flatMap((kind) => kind.split(","));
    expect(traits).toEqual(
      expect.arrayContaining([
        "check",
        "keep-private",
        "needed",
        "owner",
        "label",
        "projectId",
        "mapping",
        "sweep",
        "spared",
        "immutable",
      ]),
    );
  });
});
