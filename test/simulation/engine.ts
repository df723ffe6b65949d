// The addon's work, on the tree in memory. replay.test.ts compares it with the real one.

import { formatMapping, parseMapping } from "../../src/core/prepare/mapping.ts";
import { formatMark, type Mark, parseMark } from "../../src/core/prepare/mark-format.ts";
import type { Observed } from "../../src/core/prepare/model.ts";
import type { Tree, WalkHooks } from "../../src/core/prepare/tree.ts";
import type { StateOrder, WalkReport } from "../../src/platform/native/engine.ts";
import type { IdMapping } from "../../src/platform/schema/results.ts";
import { Refusal } from "../../src/platform/util/errors.ts";
import { type Entry, type Mount, pathOf, through, type World } from "./world.ts";

const systemError = (code: string): Error => Object.assign(new Error(code), { code });
const isAmong = (users: number[] | undefined, uid: number): boolean => !users?.length || users.includes(uid);
const isKeptPrivate = ({ pods }: StateOrder, { uid, mode }: Entry): boolean =>
  pods !== undefined && isAmong(pods.usersAhead, uid) && uid !== 0 && (mode & 7) === 0;

/** As `DesiredState::ownershipOf` in native/ops/desired.h, for the settings that histories use. */
function wanted(order: StateOrder, entry: Entry, gid: number): { gid: number; mode: number } {
  const { pods, group = gid, replacesGroup = gid } = order;
  const have = { gid, mode: entry.mode };
  if (pods?.since !== undefined && isAmong(pods.users, entry.uid) && entry.changedAt > pods.since)
    return have;
  const newGid = replacesGroup === gid ? group : gid;
  if (order.keptGroups?.includes(gid)) return have;
  const isPrivate = (entry.mode & 7) === 0 && entry.uid !== 0;
  const keepsMode =
    (order.modes === "keep-private" && isPrivate) || (pods?.areRunning && isKeptPrivate(order, entry));
  return {
    gid: newGid,
    mode: entry.mode | (keepsMode || !order.modes ? 0 : entry.isDirectory ? 0o2770 : 0o660),
  };
}

export async function openTree(world: World, path: string): Promise<Tree> {
  await world.scheduler.turn();
  const tree = new MemoryTree(world, path);
  world.onOpened?.(tree);
  return tree;
}

class MemoryTree implements Tree {
  readonly key = "volume";
  readonly device = "disk";
  readonly mount = { fsType: "xfs", superOptions: [] };
  readonly warnings = [];
  readonly #world: World;
  #mount: Mount;

  constructor(
    world: World,
    readonly path: string,
  ) {
    this.#world = world;
    this.#mount = world.mounts.get(path);
    if (!this.#mount) throw new Refusal("not-found", `${path} does not exist`);
  }

  get isLocked(): boolean {
    return this.#world.lockedBy === this;
  }

  overlaps = () => false;
  refuseWithoutPrivilege() {}
  absentPaths = async () => [];
  usualOwner = async () => null;
  clockSkew = async () => 0;
  isContested = async () => false;

  async observe(): Promise<Observed> {
    const world = this.#world;
    const { uid, gid, mode, label } = world.entries[0];
    const { mapping, context } = this.#mount;
    const { hasXattrs, labelBy } = world.setting;
    return {
      now: world.scheduler.now(),
      root: { uid, gid: through(this.#mount, gid), mode, isDirectory: true, label: context ?? label },
      mount: {
        storage: hasXattrs ? "block" : "other",
        isReplaceable: true,
        isMapped: mapping !== undefined,
        context,
        takesLabels: true,
        takesContext: hasXattrs && labelBy === "mount" && !context,
      },
      marks: world.mark === undefined ? [] : [parseMark(world.mark)],
      marksAbove: [],
      lastMapping: parseMapping(world.lastMapping),
      podMounts: world.podMounts,
    };
  }

  refuseOtherWriters(): void {
    if (this.#world.lockedBy && !this.isLocked)
      throw new Error("two jobs of one daemon are at work on the volume");
  }

  async lock(): Promise<void> {
    this.refuseOtherWriters();
    const world = this.#world;
    world.lockedBy = this;
    const isUnmapping =
      !this.#mount.mapping && (world.lastMapping !== undefined || world.mark?.includes("unsettled"));
    world.wasUnmappedUnfinished ||= world.wasEverMapped && isUnmapping && world.mark !== undefined;
  }

  async close(): Promise<void> {
    if (this.isLocked) this.#world.lockedBy = undefined;
  }

  async writeMark(mark: Mark) {
    const { setting } = await this.#beforeWrite();
    const text = formatMark(mark);
    if (text && !setting.hasXattrs && this.#world.isStateFull) throw systemError("ENOSPC");
    this.#world.mark = text;
    return undefined;
  }

  async writeLastMapping(mapping: IdMapping | undefined): Promise<void> {
    (await this.#beforeWrite()).lastMapping = formatMapping(mapping);
  }

  async writeServed(): Promise<void> {}

  async dropSetgid(): Promise<void> {
    (await this.#beforeWrite()).entries[0].mode &= ~0o2000;
  }

  async addModeBits(bits: number): Promise<void> {
    (await this.#beforeWrite()).entries[0].mode |= bits;
  }

  async map(mapping: IdMapping): Promise<void> {
    if (this.#mount.mapping) throw systemError("EPERM");
    this.#world.wasEverMapped = true;
    await this.#replaceMount({ ...this.#mount, mapping });
  }

  async remount(context: string | undefined): Promise<void> {
    const world = this.#world;
    // A superblock has one context.
    if (context !== this.#mount.context && world.mounts.size > 1) throw systemError("EBUSY");
    if (context) world.entries[0].label = undefined;
    await this.#replaceMount({ context });
  }

  async #replaceMount(mount: Mount): Promise<void> {
    if (!this.#world.isCoarse) await this.#world.scheduler.turn();
    if (!this.#world.mounts.has(this.path))
      throw new Error("a mount was replaced after its driver had unmounted it");
    this.#world.mounts.set(this.path, mount);
    this.#mount = mount;
    await this.close();
  }

  async #beforeWrite(): Promise<World> {
    if (!this.isLocked) throw new Error("the tree is written without its lock");
    if (!this.#world.isCoarse) await this.#world.scheduler.turn();
    return this.#world;
  }

  async walk(
    given: StateOrder,
    _: unknown,
    { signal, beforeWrite, onStart }: WalkHooks,
  ): Promise<WalkReport> {
    const world = this.#world;
    const { entries, scheduler, isCoarse } = world;
    const order = { ...given, pods: given.pods && { ...given.pods } };
    const report = {
      scanned: 0,
      changed: 0,
      failed: 0,
      mismatched: 0,
      leftAlone: 0,
      vanished: 0,
      untaggable: 0,
      foreign: 0,
      failures: [],
      mounts: [],
      droppedSetId: [],
      differences: [],
    } as WalkReport;
    const fail = (entry: Entry, op: string, code: string) => {
      report.failed++;
      report.failures.push({ path: Buffer.from(pathOf(entry)), op, code });
    };
    if (isCoarse) await scheduler.turn();
    onStart?.({
      counters: () => report,
      becomeSweep: (since) => void Object.assign(order.pods, { since, areRunning: true }),
    });

    const only = order.only?.map(String);
    const isRoot = order.task === "prepare-root";
    const unlisted = new Set<Entry>();
    const isHidden = (entry: Entry): boolean =>
      entry.parent !== undefined && (unlisted.has(entry.parent) || isHidden(entry.parent));
    const list = (directory: Entry) => {
      if (!directory.failingListings) return;
      directory.failingListings--;
      world.failedListings++;
      unlisted.add(directory);
      fail(directory, "readdir", "EIO");
    };
    // Moved entries are found all the same, as the real walk finds them in a repeated pass. What is made in
    // the root after it was listed is missed.
    const before = entries.length;
    let isAdmitted = false;
    for (let at = isRoot ? 0 : 1; at < (isRoot ? 1 : entries.length) && !signal?.aborted; at++) {
      const entry = entries[at];
      if (isHidden(entry) || (at >= before && entry.parent === entries[0])) continue;
      if (only && !only.includes(pathOf(entry))) continue;
      if (!isCoarse) await scheduler.turn();
      report.scanned += isRoot ? 0 : 1;
      const differs = () => {
        const gid = through(this.#mount, entry.gid);
        const want = wanted(order, entry, gid);
        return want.gid !== gid || want.mode !== entry.mode ? { ...want, shown: gid } : undefined;
      };
      const needsLabel = order.label !== undefined && entry.label !== order.label;
      let change = differs();
      if (order.task === "check") {
        if (change)
          report.differences.push({
            path: Buffer.from(pathOf(entry)),
            have: { uid: entry.uid, gid: change.shown, mode: entry.mode },
          } as never);
        continue;
      }
      if (change || needsLabel) {
        if (order.pods && (needsLabel || (change.gid !== change.shown && !isKeptPrivate(order, entry))))
          report.mismatched++;
        isAdmitted ||= (await beforeWrite?.()) ?? true;
        if (!isAdmitted) break;
        if (!this.isLocked) throw new Error("the tree is written without its lock");
        change = differs();
        if (entry.isFrozen) fail(entry, change ? "chown" : "setlabel", "EPERM");
        else if (change || needsLabel) {
          Object.assign(
            entry,
            change && { gid: through(this.#mount, change.gid), mode: change.mode },
            needsLabel && { label: order.label },
          );
          entry.changedAt = scheduler.now();
          report.changed++;
          if (needsLabel) world.onRelabelled?.(entry);
        }
      }
      if (!isRoot && !only) list(entry);
    }
    return report;
  }
}
