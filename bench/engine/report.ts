import type { Scratch } from "../../test/support/scratch.ts";
import type { Peers } from "./peers.ts";
import type { Timing } from "./race.ts";
import type { Filesystem } from "./tree.ts";

export interface Row {
  work: string;
  filesystem: string;
  peer: string;
  /** The peer's time over volready's. */
  ratio: number;
  target?: number;
}

/** How long a pod waited for a volume, in seconds. */
export interface Wait {
  filesystem: string;
  files: number;
  kubelet: number;
  /** The slower of a restart and a change of group. */
  volready: number;
}

/** Prints each figure as it arrives, and keeps the ratios for the chart. */
export class Report {
  readonly rows: Row[] = [];
  readonly waits: Wait[] = [];

  compare(
    work: string,
    filesystem: string,
    ours: Pick<Timing, "seconds"> & Partial<Timing>,
    peer: string,
    theirs: Pick<Timing, "seconds">,
    target?: number,
  ): void {
    const ratio = theirs.seconds / ours.seconds;
    this.rows.push({ work, filesystem, peer, ratio, target });
    const verdict =
      target === undefined ? "" : `${ratio >= target ? "meets" : "MISSES"} ${target.toFixed(2)}×`;
    const memory = ours.megabytes === undefined ? "" : `, ${ours.megabytes.toFixed(0)} MB`;
    const times = `${ours.seconds.toFixed(3)} s${memory} against ${peer} ${theirs.seconds.toFixed(3)} s`;
    this.note(work, filesystem, `${times.padEnd(52)} ${ratio.toFixed(2).padStart(6)}×  ${verdict}`);
  }

  /** A ratio beside the bound that it should keep. */
  bound(
    work: string,
    filesystem: string,
    figures: string,
    ratio: number,
    { atLeast = 0, atMost = Infinity },
  ): void {
    const target = atLeast > 0 ? `at least ${atLeast}×` : `at most ${atMost}×`;
    const verdict = ratio >= atLeast && ratio <= atMost ? "meets" : "MISSES";
    this.note(
      work,
      filesystem,
      `${figures.padEnd(52)} ${ratio.toFixed(2).padStart(6)}×  ${verdict} ${target}`,
    );
  }

  note(work: string, filesystem: string, text: string): void {
    console.log(`${filesystem.padEnd(5)} ${work.padEnd(40)} ${text}`);
  }
}

/** What each suite is given. */
export interface Bench {
  scratch: Scratch;
  peers: Peers;
  report: Report;
  filesystem: Filesystem;
  rounds: number;
  /** A number of files, cut down in a smoke run. */
  files(full: number): number;
}
