// What a walk has failed to do, in the terms that decide its mark and whether its pods may start.
import type { WalkReport } from "../../platform/native/engine.ts";

/** `unreadable` and `moving` both mean that entries were never seen. */
type Cause = "unreadable" | "moving" | "ownership" | "label-or-project";

const causeOfCall: Record<string, Cause> = {
  open: "unreadable",
  stat: "unreadable",
  readdir: "unreadable",
  settle: "moving",
  getlabel: "label-or-project",
  setlabel: "label-or-project",
  getproject: "label-or-project",
  setproject: "label-or-project",
};

export class Shortfall {
  /** The walk gave up before its end. */
  endedEarly = false;
  /** The entries that did not get their owner, group or mode. Absent where they are too many to list. */
  leftovers: Buffer[] | undefined = [];
  readonly #causes = new Set<Cause>();

  static of(report: WalkReport): Shortfall {
    const shortfall = new Shortfall();
    shortfall.add(report);
    return shortfall;
  }

  get isEmpty(): boolean {
    return this.#causes.size === 0 && !this.endedEarly;
  }

  get missedEntries(): boolean {
    return this.endedEarly || this.has("unreadable") || this.has("moving");
  }

  has(cause: Cause): boolean {
    return this.#causes.has(cause);
  }

  add({ failures, failed, fatal }: WalkReport): void {
    for (const { op, path } of failures) {
      const cause = causeOfCall[op] ?? "ownership";
      this.#causes.add(cause);
      if (cause === "ownership") this.leftovers?.push(path);
    }
    if (failed > failures.length) this.leftovers = undefined;
    this.endedEarly ||= fatal !== undefined;
  }
}
