// A start with default settings on a disk as clouds sell it: cold, 1 ms away, and with caps on IOPS and throughput.
// The tree has the shape of this machine's /usr, and volready runs under the memory limit that it ships with.
import assert from "node:assert/strict";
import { underMemoryLimit } from "../../test/support/memory-limit.ts";
import { notPreparedFor } from "../../test/support/oracle.ts";
import { run, shell } from "../../test/support/run.ts";
import { median } from "../support/figures.ts";
import { type Caps, type Image, type Requests, SlowDisk } from "../support/slow-disk.ts";
import { compile } from "./peers.ts";
import { type Timing, time } from "./race.ts";
import { type Bench, nameOf, ratioCell, thousands } from "./report.ts";
import { asNewlyMade, newestCountOf } from "./tree.ts";

const usual: Caps = { iops: 3000, megabytesPerSecond: 125 };
const cheap: Caps = { iops: 500, megabytesPerSecond: 100 };
const shippedLimitMiB = 512;
const oldGroup = 2000;

const works = {
  "A restart, 1% new": { from: "few-new", group: oldGroup },
  "A restart, half new": { from: "half-new", group: oldGroup },
  "A change of group": { from: "prepared", group: 3000 },
  "A first preparation": { from: "unprepared", group: oldGroup },
} as const;
type Work = keyof typeof works;

const targets: Record<string, number> = {
  "xfs: A change of group, 500 IOPS": 2,
  "xfs: A change of group, 3,000 IOPS": 7,
  "xfs: A restart, half new, 500 IOPS": 2.2,
};

interface Run extends Timing, Requests {}

interface Row {
  work: Work;
  caps: Caps;
  ours: Run;
  theirs: Run;
}

/** The run with the median time, and the highest peak of memory. */
function typical(runs: Run[]): Run {
  const middle = median(runs.map(({ seconds }) => seconds));
  const run = runs.find(({ seconds }) => seconds === middle);
  assert.ok(run);
  return { ...run, megabytes: Math.max(...runs.map(({ megabytes }) => megabytes)) };
}

/** The time that the caps alone need for these requests. */
const floorOf = ({ reads, writes, bytes }: Requests, caps: Caps): number =>
  Math.max((reads + writes) / caps.iops, bytes / 1e6 / caps.megabytesPerSecond);

/** Copies /usr again and again, until the tree has that many entries. */
function copyShapes(root: string, entries: number): void {
  const copyShape = compile("support/copy-shape.cc");
  const inUsr = Number(shell("/usr", "find . -mindepth 1 -printf x | wc -c"));
  for (let copy = 0; copy * inUsr < entries; copy++) {
    run(copyShape, "/usr", `${root}/usr${copy}`, `${entries - copy * inUsr}`);
  }
}

/** A whole filesystem. Every run starts from a copy of the image that its work needs. */
class Volume {
  readonly #disk: SlowDisk;
  readonly #limited: string[];
  readonly #images: Record<(typeof works)[Work]["from"], Image>;

  constructor(
    readonly bench: Bench,
    entries: number,
    gigabytes: number,
  ) {
    const { scratch, filesystem, peers } = bench;
    this.#limited = underMemoryLimit(scratch, shippedLimitMiB);
    this.#disk = new SlowDisk(scratch, filesystem, { gigabytes });
    const image = (state: string, write: Image["write"], base?: Image): Image => ({
      name: `${filesystem}-${entries}-${state}`,
      base,
      write,
    });
    const unprepared = image("unprepared", (root) => copyShapes(root, entries));
    const prepared = image("prepared", (root) => run(peers.today, root, `${oldGroup}`, "-"), unprepared);
    const used = (state: string, share: number): Image =>
      image(state, (root) => shell(root, asNewlyMade(newestCountOf(root, share))), prepared);
    this.#images = {
      unprepared,
      prepared,
      "few-new": used("few-new", 0.01),
      "half-new": used("half-new", 0.5),
    };
  }

  /** kubelet's algorithm makes the same calls whatever the work. So its runs take the works in turn, and serve them all. */
  compete(caps: Caps, rounds: number): Row[] {
    const chosen = (Object.keys(works) as Work[]).filter((work) => this.bench.wants(titleOf({ work, caps })));
    const ours = new Map(chosen.map((work) => [work, [] as Run[]]));
    const theirs: Run[] = [];
    for (let round = 0; round < rounds; round++) {
      for (const [at, work] of chosen.entries()) {
        ours.get(work)?.push(this.#runOurs(work, caps));
        if (at === round % chosen.length) theirs.push(this.#runTheirs(work, caps));
      }
    }
    return [...ours].map(([work, runs]) => ({ work, caps, ours: typical(runs), theirs: typical(theirs) }));
  }

  #runOurs(work: Work, caps: Caps): Run {
    const { path } = this.#disk;
    const { group } = works[work];
    const prepare = this.bench.peers.volready("prepare", path, "--group", `${group}`, "--policy", "always");
    const { output, ...measured } = this.#measure(work, caps, [...this.#limited, ...prepare, "--json"]);
    this.#disk.remountFast();
    assert.deepEqual(notPreparedFor(path, group), []);
    const { changed, strategy, whyNotScanned = "" } = JSON.parse(output);
    assert.ok(changed > 0, "the tree was right already");
    this.#note(
      titleOf({ work, caps }),
      measured,
      `${thousands(changed)} changed, ${strategy} ${whyNotScanned}`,
    );
    return measured;
  }

  /** It is not verified: work that it left undone would only count against volready. */
  #runTheirs(work: Work, caps: Caps): Run {
    const measured = this.#measure(work, caps, [
      this.bench.peers.today,
      this.#disk.path,
      `${works[work].group}`,
      "-",
    ]);
    this.#note(titleOf({ work, caps }), measured, "kubelet's algorithm");
    return measured;
  }

  #measure(work: Work, caps: Caps, command: string[]): Run & { output: string } {
    const disk = this.#disk;
    disk.restore(this.#images[works[work].from]);
    disk.caps = caps;
    disk.remountCold();
    // No run pays for writing back the copy.
    run("sync");
    return { ...time(command), ...disk.requestsSinceMount() };
  }

  #note(title: string, measured: Run, words: string): void {
    const figures = `${measured.seconds.toFixed(2)} s, ${requestsCell(measured)}, ${(measured.bytes / 1e6).toFixed(0)} MB moved`;
    this.bench.report.note(title, this.bench.filesystem, `one run: ${figures}, ${words}`);
  }
}

const titleOf = ({ work, caps }: Pick<Row, "work" | "caps">): string =>
  `${work}, ${thousands(caps.iops)} IOPS`;
const requestsCell = ({ reads, writes }: Requests): string => `${thousands(reads)}+${thousands(writes)}`;
const ratioOf = ({ ours, theirs }: Row): number => theirs.seconds / ours.seconds;

/** By filesystem and title, for the large tree to be held against. */
const usualRatios = new Map<string, number>();

export function benchCapped(bench: Bench): void {
  const { filesystem, files, report, rounds } = bench;
  const volume = new Volume(bench, files(150_000), 100);
  const rows = [usual, cheap].flatMap((caps) => volume.compete(caps, rounds));
  for (const row of rows) {
    const { work, caps, ours, theirs } = row;
    const key = `${filesystem}: ${titleOf(row)}`;
    const known = rows.filter((other) => other.work === work).flatMap((other) => [other.ours, other.theirs]);
    const floor = Math.min(...known.map((requests) => floorOf(requests, caps)));
    usualRatios.set(key, ratioOf(row));
    report.compare(titleOf(row), filesystem, ours, "kubelet's algorithm", theirs, targets[key]);
    report.bound(titleOf(row), filesystem, `over its floor of ${floor.toFixed(3)} s`, ours.seconds / floor, {
      atMost: 1.5,
    });
    report.tableRow("Work | Disk | Times faster | Floor | Reads+writes | kubelet's", [
      work,
      `${nameOf(filesystem)}, ${thousands(caps.iops)}`,
      ratioCell(ours, theirs),
      floor.toPrecision(2),
      requestsCell(ours),
      requestsCell(theirs),
    ]);
    const column = `${nameOf(filesystem)}, ${thousands(caps.iops)} IOPS`;
    report.tableCell("Times as fast", work, column, `${ratioOf(row).toFixed(1)}×`);
  }
}

/** Whether each work keeps its ratio on a tree whose inodes far exceed the memory limit. Each command runs once. */
export function benchCappedLarge(bench: Bench): void {
  const { filesystem, files, report } = bench;
  const entries = files(2_000_000);
  for (const row of new Volume(bench, entries, 1000).compete(usual, 1)) {
    const { work, ours, theirs } = row;
    const title = `${work}, ${thousands(entries)} entries`;
    report.compare(title, filesystem, ours, "kubelet's algorithm", theirs);
    const cell = `${ratioCell(ours, theirs)}, ${ours.megabytes.toFixed(0)} MB`;
    report.tableCell(`${thousands(entries)} entries`, work, nameOf(filesystem), cell);
    const usualRatio = usualRatios.get(`${filesystem}: ${titleOf(row)}`);
    if (usualRatio)
      report.bound(title, filesystem, "the ratio that is kept", ratioOf(row) / usualRatio, { atLeast: 0.75 });
  }
}
