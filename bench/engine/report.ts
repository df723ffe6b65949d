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

/** As docs/performance.md has it: the peer's time over volready's, then both in seconds. */
export function ratioCell(ours: Pick<Timing, "seconds">, theirs: Pick<Timing, "seconds">): string {
  const ratio = theirs.seconds / ours.seconds;
  const times = [theirs, ours].map(({ seconds }) => seconds.toPrecision(3)).join("/");
  return `${ratio.toFixed(ratio < 10 ? 2 : 1)}× (${times})`;
}

export const thousands = (count: number): string => count.toLocaleString("en");
export const nameOf = (filesystem: Filesystem): string => (filesystem === "xfs" ? "XFS" : filesystem);

/** Prints each figure as it arrives, and keeps the ratios for the chart and the tables. */
export class Report {
  readonly rows: Row[] = [];
  readonly waits: Wait[] = [];
  readonly #tables = new Map<string, string[][]>();
  readonly #grids = new Map<string, Map<string, Map<string, string>>>();

  /** Fills a table cell by cell. Its rows and columns come in the order of their first use. */
  tableCell(corner: string, row: string, column: string, cell: string): void {
    const grid = this.#grids.get(corner) ?? new Map<string, Map<string, string>>();
    this.#grids.set(corner, grid.set(row, (grid.get(row) ?? new Map()).set(column, cell)));
  }

  /** A row whose first cell is already in the table is joined to that row, if `joins` is set. */
  tableRow(heading: string, cells: string[], { joins = false } = {}): void {
    const rows = this.#tables.get(heading) ?? [];
    const earlier = joins ? rows.find(([first]) => first === cells[0]) : undefined;
    if (earlier) earlier.push(...cells.slice(1));
    else this.#tables.set(heading, [...rows, cells]);
  }

  /** As Markdown. */
  printTables(): void {
    const grids = [...this.#grids].map(([corner, grid]) => {
      const columns = [...new Set([...grid.values()].flatMap((cells) => [...cells.keys()]))];
      const rows = [...grid].map(([row, cells]) => [
        row,
        ...columns.map((column) => cells.get(column) ?? ""),
      ]);
      return [[corner, ...columns].join(" | "), rows] as const;
    });
    for (const [heading, rows] of [...this.#tables, ...grids]) {
      const lines = [
        heading,
        heading.replace(/[^|]+/g, " --- ").trim(),
        ...rows.map((row) => row.join(" | ")),
      ];
      console.log(`\n${lines.map((line) => `| ${line} |`).join("\n")}`);
    }
  }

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
    console.log(`${filesystem.padEnd(5)} ${work.padEnd(44)} ${text}`);
  }
}

/** What each suite is given. */
export interface Bench {
  scratch: Scratch;
  peers: Peers;
  report: Report;
  filesystem: Filesystem;
  rounds: number;
  /** Whether the row of this name was asked for. */
  wants(row: string): boolean;
  /** A number of files, cut down in a smoke run. */
  files(full: number): number;
}
