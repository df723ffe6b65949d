// The addon's walks, on a tree in memory. replay.test.ts compares them with the real ones.
import type { StateOrder, WalkReport } from "../../../src/platform/native/engine.ts";
import { isKeptPrivate, isShielded, type Ownership, wanted } from "./desired.ts";
import { type Disk, type Entry, pathOf, swapped } from "./disk.ts";
import type { Mount } from "./kernel.ts";

const differ = (one: Ownership, other: Ownership): boolean =>
  one.uid !== other.uid || one.gid !== other.gid || one.mode !== other.mode;

export const emptyReport = (): WalkReport => ({
  scanned: 0,
  changed: 0,
  failed: 0,
  mismatched: 0,
  threads: 1,
  leftAlone: 0,
  vanished: 0,
  untaggable: 0,
  foreign: 0,
  differing: 0,
  bytes: 0,
  inodes: 0,
  wasScanned: false,
  labelsUnsupported: false,
  differingBy: { owner: 0, group: 0, mode: 0, label: 0 },
  failures: [],
  mounts: [],
  droppedSetId: [],
  differences: [],
});

/** What a walk is about to do, or has just done. Whoever drives it lets time pass at the first two. */
export type Move = "reads" | "asks to write" | "has failed to list" | { wrote: Entry; before: Entry };

export class MemoryWalk {
  readonly report = emptyReport();
  readonly order: StateOrder;
  readonly #disk: Disk;
  readonly #mount: Pick<Mount, "mapping" | "isReadOnly">;
  #mayWrite = false;

  constructor(disk: Disk, mount: Pick<Mount, "mapping" | "isReadOnly">, order: StateOrder) {
    this.#disk = disk;
    this.#mount = mount;
    this.order = { ...order, pods: order.pods && { ...order.pods } };
  }

  /** `random` picks among the entries that have been listed, as the real walk's threads do. */
  *moves(random: () => number): Generator<Move> {
    const { entries, root } = this.#disk;
    const { task, only } = this.order;
    if (task === "probe-group") return;
    if (task !== "prepare-below") yield* this.#visit(root);
    if (task.endsWith("-root") || this.#needs(root).isShielded) return;

    const paths = only?.map(String);
    const old = entries.slice(1);
    const listed = paths
      ? old.filter((entry) => paths.includes(pathOf(entry)))
      : old.filter(({ parent }) => parent === root);
    const met = new Set(listed);
    const unlisted = new Set<Entry>();
    const isHidden = ({ parent }: Entry): boolean =>
      parent !== undefined && (unlisted.has(parent) || isHidden(parent));
    while (listed.length > 0) {
      const [entry] = listed.splice(Math.floor(random() * listed.length), 1);
      yield "reads";
      this.report.scanned++;
      const { isShielded } = this.#needs(entry);
      yield* this.#visit(entry);
      if (paths) continue;
      if (isShielded) unlisted.add(entry);
      else if (entry.failingListings > 0) {
        entry.failingListings--;
        unlisted.add(entry);
        this.#fail(entry, "readdir", "EIO");
        yield "has failed to list";
      }
      // A repeated pass finds what was moved out of the first one's way.
      for (const other of entries) {
        const isFound =
          other.parent === entry ||
          (met.has(other.parent) && !listed.includes(other.parent) && old.includes(other));
        const wasMoved = old.includes(other) && !old.includes(other.parent) && !met.has(other.parent);
        if (met.has(other) || !(isFound || wasMoved) || isHidden(other)) continue;
        met.add(other);
        listed.push(other);
      }
    }
  }

  #fail(entry: Entry, op: string, code: string): void {
    this.report.failed++;
    this.report.failures.push({ path: Buffer.from(pathOf(entry)), op, code });
  }

  #needs(entry: Entry) {
    const { order } = this;
    const { mapping } = this.#mount;
    const have = {
      uid: swapped(entry.uid, mapping?.owner),
      gid: swapped(entry.gid, mapping?.group),
      mode: entry.mode,
    };
    const want = wanted(order, entry, have);
    const { projectId = entry.projectId, replacesProjectId } = order;
    const isForeign = ![0, projectId, replacesProjectId].includes(entry.projectId);
    const label = order.label !== undefined && entry.label !== order.label;
    const project = projectId !== entry.projectId && !isForeign;
    const ownership = differ(have, want);
    return {
      have,
      want,
      isForeign,
      label,
      project,
      ownership,
      any: ownership || label || project,
      isShielded: isShielded(order, entry, have),
    };
  }

  *#visit(entry: Entry): Generator<Move> {
    const { order, report } = this;
    const { mapping, isReadOnly } = this.#mount;
    let needs = this.#needs(entry);
    report.inodes++;
    report.bytes += 4096;
    if (needs.isForeign) report.foreign++;
    if (!needs.any) return;
    const { have, want } = needs;
    if (order.task.startsWith("check")) {
      if (!needs.ownership && !needs.label) return;
      report.differing++;
      report.differences.push({ path: Buffer.from(pathOf(entry)), have, want });
      return;
    }
    const hasWrongIds = want.uid !== have.uid || (want.gid !== have.gid && !isKeptPrivate(order, have));
    if (order.pods && (needs.label || hasWrongIds)) report.mismatched++;
    if (!this.#mayWrite) {
      yield "asks to write";
      this.#mayWrite = true;
      needs = this.#needs(entry);
      if (!needs.any) return;
    }
    if (entry.isImmutable || isReadOnly) {
      const op = needs.ownership ? "chown" : needs.label ? "setlabel" : "setproject";
      return this.#fail(entry, op, isReadOnly ? "EROFS" : "EPERM");
    }
    const before = { ...entry };
    this.#disk.change(entry, {
      uid: swapped(needs.want.uid, mapping?.owner),
      gid: swapped(needs.want.gid, mapping?.group),
      mode: needs.want.mode,
      label: order.label ?? entry.label,
      projectId: needs.project ? order.projectId : entry.projectId,
    });
    report.changed++;
    yield { wrote: entry, before };
  }
}
