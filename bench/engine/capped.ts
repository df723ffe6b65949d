// A start with default settings on a disk as clouds sell it: cold, 1 ms away, and with caps on IOPS and throughput.
// volready runs under the memory limit that it ships with.
import assert from "node:assert/strict";
import { underMemoryLimit } from "../../test/support/memory-limit.ts";
import { notPreparedFor } from "../../test/support/oracle.ts";
import { run } from "../../test/support/run.ts";
import { type Caps, SlowDisk } from "../support/slow-disk.ts";
import { race } from "./race.ts";
import type { Bench } from "./report.ts";
import { dropGroupWrite, freshState, growTree } from "./tree.ts";

const usual: Caps = { iops: 3000, megabytesPerSecond: 125 };
const cheap: Caps = { iops: 500, megabytesPerSecond: 100 };
const shippedLimitMiB = 512;
const thousands = (count: number): string => count.toLocaleString("en");

/** A whole filesystem that a pod has used. It is built once, and each run leaves it ready for the next. */
class Volume {
  readonly #disk: SlowDisk;
  readonly #limited: string[];
  #group = freshState().group;

  constructor(
    readonly bench: Bench,
    readonly files: number,
    mkfsArgs?: string[],
  ) {
    const { scratch, filesystem, peers } = bench;
    this.#limited = underMemoryLimit(scratch, shippedLimitMiB);
    this.#disk = new SlowDisk(scratch, filesystem, { files, mkfsArgs });
    growTree(this.#disk.path, 0, files);
    run("env", ...peers.volready("prepare", this.#disk.path, "--group", this.#group));
  }

  /** The newest hundredth of the files lack group write. Returns the ratio. */
  restart(caps: Caps, target?: number, work = "a restart"): number {
    const old = Math.floor(this.files * 0.99);
    const prepare = () => dropGroupWrite(this.#disk.path, old, this.files);
    return this.#compete(work, caps, target, prepare, this.files - old);
  }

  changeOfGroup(caps: Caps, target?: number, work = "a change of group"): void {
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
  ): number {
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
        requests[name] = `${thousands(reads)} reads and ${thousands(writes)} writes`;
        disk.remountFast();
        assert.deepEqual(notPreparedFor(disk.path, Number(this.#group)), []);
        if (name === "theirs") return;
        const { changed, strategy, whyNotScanned } = JSON.parse(output);
        if (wrong !== undefined) assert.equal(changed, wrong);
        requests.ours += ` (${[strategy, whyNotScanned].filter(Boolean).join(": ")})`;
      },
    });
    const row = `${thousands(caps.iops)} IOPS, ${work}`;
    report.compare(row, filesystem, ours, "kubelet's algorithm", theirs, target);
    report.note(row, filesystem, `${requests.ours} against ${requests.theirs}`);
    return theirs.seconds / ours.seconds;
  }
}

export function benchCapped(bench: Bench): void {
  const files = bench.files(200_000);
  if (bench.filesystem === "xfs") {
    const volume = new Volume(bench, files);
    volume.restart(usual, 12);
    volume.restart(cheap, 3.3);
    volume.changeOfGroup(usual);
    return;
  }
  const smallJournal = new Volume(bench, files, ["-J", "size=64"]);
  smallJournal.restart(usual, 18);
  smallJournal.restart(cheap, 16);
  smallJournal.changeOfGroup(usual);
  smallJournal.changeOfGroup(cheap, 1.5, "a change of group, 64 MiB journal");
  new Volume(bench, files, ["-J", "size=1024"]).changeOfGroup(cheap, 3.5, "a change of group, 1 GiB journal");
}

/** Whether a restart keeps its ratio on a tree whose inodes far exceed the memory limit. */
export function benchCappedLarge(bench: Bench): void {
  const restartWith = (files: number): number =>
    new Volume({ ...bench, rounds: files > 200_000 ? 1 : bench.rounds }, bench.files(files)).restart(
      usual,
      undefined,
      `a restart, ${thousands(files)} files`,
    );
  const [small, large] = [restartWith(200_000), restartWith(2_000_000)];
  const figures = `${large.toFixed(1)}× against ${small.toFixed(1)}×`;
  bench.report.bound("the ratio that is kept", bench.filesystem, figures, large / small, { atLeast: 0.75 });
}
