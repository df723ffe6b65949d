// The root already has its group, owner and label, so the walk will most likely find nothing. It gets a head
// start, and if it has met no wrong entry by then, the pod starts and the walk goes on behind it as a sweep.
import { labelsAgree } from "../../host/selinux.ts";
import type { Walk } from "../../native/engine.ts";
import { startsAddon } from "../../native/starts.ts";
import type { PrepareResult } from "../../schema/results.ts";
import { Condition } from "../../util/async.ts";
import { hasWantedIds, missingModeBits, ownershipParts } from "../decide.ts";
import type { Preparation } from "../preparation.ts";
import type { Strategy } from "./strategy.ts";

/** The kernel stamps files with a clock that may be a tick behind, which is 10 ms at CONFIG_HZ=100. */
const clockTickMs = 10;

function headStartSeconds({ options: { start }, decisions, desired, mark }: Preparation): number | undefined {
  if (start?.running === "resuming" || (start?.running && decisions.owed)) return 0;
  // A new mapping is swept whatever the settings. So is the volume's own group after another's mapping.
  const isNewMapping =
    start?.idmap !== "off" &&
    (mark.unfinished(ownershipParts(desired))?.status === "sweep" ||
      decisions.because === "other-group-served");
  return start?.backgroundAfterSeconds ?? (isNewMapping ? 0 : undefined);
}

export const sweep: Strategy = {
  name: "swept",
  writes: true,
  applies(preparation) {
    const { root, desired, decisions, options } = preparation;
    if (!options.start || !root.facts.isDirectory || decisions.because === "interrupted") return false;
    const needsRelabel = decisions.label === "walk" && !labelsAgree(root.facts.label, desired.label ?? "");
    if (needsRelabel || !hasWantedIds(root, desired)) return false;
    return headStartSeconds(preparation) !== undefined || "no-head-start";
  },
  run: (preparation) => new Sweep(preparation).run(),
};

class Sweep {
  readonly #preparation: Preparation;
  readonly #walkEnded = new AbortController();
  /** When the pod is due to start, by this node's clock. */
  readonly #dueAt: number;
  /** How far the storage's clock is ahead of this node's. */
  #skewMs = 0;
  #podStart: number | undefined;
  #isHeld = false;

  constructor(preparation: Preparation) {
    this.#preparation = preparation;
    this.#dueAt = preparation.startedAt + (headStartSeconds(preparation) ?? 0) * 1000;
  }

  async run(): Promise<PrepareResult> {
    const preparation = this.#preparation;
    await preparation.admit();
    await this.#mendRoot();

    let walk: Walk | undefined;
    let headStart: Promise<void> | undefined;
    await preparation.walkBelowRoot(
      () => this.#mark(),
      (started) => {
        walk = started;
        headStart = this.#releasePodInTime(started);
      },
    );
    this.#walkEnded.abort();
    await headStart;

    if (this.#podStart === undefined) {
      if (preparation.course.strategy === "swept") preparation.course.strategy = "walked";
      return preparation.finish(preparation.decisions);
    }
    // The root is right, and its mode is now the pod's own business.
    const result = await preparation.finish({}, this.#podStart);
    return { ...result, sweep: { mended: walk?.counters().mismatched ?? 0 } };
  }

  #storageTime(nodeTime: number): number {
    return Math.floor(nodeTime + this.#skewMs - clockTickMs);
  }

  #mark(): Promise<boolean> {
    return this.#preparation.markAs("sweep", this.#storageTime(Math.max(this.#dueAt, Date.now())));
  }

  /** Gives back the bits that some drivers take at each publish. On a server, the same call reads its clock. */
  async #mendRoot(): Promise<void> {
    const { root, desired, decisions, isCancelled } = this.#preparation;
    const bits = decisions.ownership === "walk" ? missingModeBits(root, desired) : 0;
    const isRemote = root.facts.filesystemId === "" && root.mount.fsType !== "tmpfs";
    if (isCancelled || (bits === 0 && !isRemote)) return;
    // A root that matches must not be trusted before the walk has ended.
    if (bits !== 0 && !(await this.#mark())) return;
    try {
      const now = await startsAddon().addModeBits(root.handle, bits);
      if (isRemote) this.#skewMs = now - Date.now();
    } catch {
      // The root's own step, after the walk, tries again and reports it.
      this.#isHeld = bits !== 0;
    }
  }

  async #releasePodInTime(walk: Walk): Promise<void> {
    const preparation = this.#preparation;
    const { course, decisions, options } = preparation;
    const { signal } = this.#walkEnded;
    const sleepUntil = async (time: number): Promise<void> => {
      if (time > Date.now()) await new Condition().wait(time - Date.now(), signal);
    };

    // The mark must be durable before the pod starts. Halfway spares most small trees a write.
    await sleepUntil((Date.now() + this.#dueAt) / 2);
    if (signal.aborted || this.#isHeld || !(await this.#mark())) return;
    await sleepUntil(this.#dueAt);
    if (signal.aborted || preparation.isCancelled) return;

    const mayHold = this.#dueAt > preparation.startedAt;
    if (mayHold && walk.counters().mismatched > 0) {
      course.whyNotFaster = "wrong-entries";
      await preparation.markAs("interrupted");
      return;
    }
    this.#podStart = decisions.owed?.since ?? this.#storageTime(Date.now());
    walk.becomeSweep(this.#podStart);
    options.onReady?.(course);
  }
}
