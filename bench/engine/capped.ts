// A start with default settings on a disk as clouds sell it: cold, 1 ms away, and with caps on IOPS and throughput.
// volready runs under the memory limit that it ships with.
import assert from "node:assert/strict";
import { underMemoryLimit } from "../../test/support/memory-limit.ts";
import { notPreparedFor } from "../../test/support/oracle.ts";
import { run } from "../../test/support/run.ts";
import { type Caps, SlowDisk } from "../support/slow-disk.ts";
import { race, type Timing } from "./race.ts";
import { type Bench, ratioCell } from "./report.ts";
import { dropGroupWrite, freshState, growTree } from "./tree.ts";

const usual: Caps = { iops: 3000, megabytesPerSecond: 125 };
const cheap: Caps = { iops: 500, megabytesPerSecond: 100 };
const shippedLimitMiB = 512;
const [usualFiles, manyFiles] = [200_000, 2_000_000];
const thousands = (count: number): string => count.toLocaleString("en");

interface Outcome extends Record<"ours" | "theirs", Timing> {
  ratio: number;
}

/** A whole filesystem that a pod has used. Each run leaves it ready for the next. */
class Volume {
  readonly #disk: SlowDisk;
  readonly #limited: string[];
  #group = "2000";

  constructor(
    readonly bench: Bench,
    readonly files: number,
    journalMiB = 64,
  ) {
    const { scratch, filesystem, peers } = bench;
    const mkfsArgs = filesystem === "ext4" ? ["-J", `size=${journalMiB}`] : [];
    this.#limited = underMemoryLimit(scratch, shippedLimitMiB);
    this.#disk = new SlowDisk(scratch, filesystem, { files, mkfsArgs });
    this.#disk.fillOnce(`${filesystem}-${files}-${journalMiB}`, (root) => {
      run(peers.today, growTree(root, 0, files), this.#group, "-");
    });
  }

  /** The newest hundredth of the files lack group write. */
  restart(caps: Caps, target?: number, work = "A restart"): Outcome {
    const old = Math.floor(this.files * 0.99);
    const prepare = () => dropGroupWrite(this.#disk.path, old, this.files);
    return this.#compete(work, caps, target, prepare, this.files - old);
  }

  changeOfGroup(caps: Caps, target?: number, work = "A change of group"): void {
    this.#compete(work, caps, target, () => {
      this.#group = freshState().group;
    });
  }

  #compete(
    work: string,
    caps: Caps,
    target: number | undefined,
    prepare: () => void,
    wrong?: number,
  ): Outcome {
    const { peers, report, filesystem, rounds } = this.bench;
    const disk = this.#disk;
    const requests = { ours: "", theirs: "" };
    disk.caps = caps;
    const { ours, theirs } = race<"ours" | "theirs">({
      rounds,
      commands: {
        ours: () => [
          ...this.#limited,
          ...peers.volready("prepare", disk.path, "--group", this.#group, "--policy", "always", "--json"),
        ],
        theirs: () => [peers.today, disk.path, this.#group, "-"],
      },
      sleeper: "theirs",
      before: () => {
        prepare();
        disk.remountCold();
      },
      verify: (_, output, name) => {
        const { reads, writes } = disk.requestsSinceMount();
        requests[name] = `${thousands(reads)}+${thousands(writes)}`;
        disk.remountFast();
        // Work that the peer left undone would only count against volready.
        if (name === "theirs") return;
        assert.deepEqual(notPreparedFor(disk.path, Number(this.#group)), []);
        const { changed, strategy, whyNotScanned } = JSON.parse(output);
        if (wrong !== undefined) assert.deepEqual([changed, strategy], [wrong, "scanned"], whyNotScanned);
      },
    });
    report.compare(
      `${work}, ${thousands(caps.iops)} IOPS`,
      filesystem,
      ours,
      "kubelet's algorithm",
      theirs,
      target,
    );
    report.tableRow("Work | Filesystem | IOPS | Times faster | Reads+writes | kubelet's", [
      work,
      filesystem === "xfs" ? "XFS" : filesystem,
      thousands(caps.iops),
      ratioCell(ours, theirs),
      requests.ours,
      requests.theirs,
    ]);
    return { ours, theirs, ratio: theirs.seconds / ours.seconds };
  }
}

/** The restart on the usual disk, by filesystem, for the large tree to be held against. */
const usualRestarts = new Map<string, Outcome>();

export function benchCapped(bench: Bench): void {
  const isXfs = bench.filesystem === "xfs";
  const volume = new Volume(bench, bench.files(usualFiles));
  usualRestarts.set(bench.filesystem, volume.restart(usual, isXfs ? 12 : 18));
  volume.restart(cheap, isXfs ? 3.3 : 16);
  if (isXfs) {
    volume.changeOfGroup(usual);
    return;
  }
  volume.changeOfGroup(cheap, 1.5, "A change of group, 64 MiB journal");
  new Volume(bench, bench.files(usualFiles), 1024).changeOfGroup(
    cheap,
    3.5,
    "A change of group, 1 GiB journal",
  );
}

/** Whether a restart keeps its ratio on a tree whose inodes far exceed the memory limit. */
export function benchCappedLarge(bench: Bench): void {
  const { filesystem, files, report } = bench;
  const small = usualRestarts.get(filesystem) ?? new Volume(bench, files(usualFiles)).restart(usual);
  const work = `A restart, ${thousands(files(manyFiles))} files`;
  const large = new Volume({ ...bench, rounds: 1 }, files(manyFiles)).restart(usual, undefined, work);
  const figures = [large, small].map(
    ({ ratio, ours }) => `${ratio.toFixed(1)}× in ${ours.megabytes.toFixed(0)} MB`,
  );
  report.bound("the ratio that is kept", filesystem, figures.join(" against "), large.ratio / small.ratio, {
    atLeast: 0.75,
  });
}
