// One tree on its way to the desired state: what is known of it, and the steps from which strategies are made.
import { engine, type Walk, type WalkOrder } from "../native/engine.ts";
import { startsAddon } from "../native/starts.ts";
import type { Course, PrepareOptions } from "../schema/options.ts";
import type { JobState, PartResult, PrepareResult } from "../schema/results.ts";
import type { Root } from "../tree/root.ts";
import { runWalk } from "../tree/walk.ts";
import { Serial } from "../util/async.ts";
import { errnoOf, explanationOf } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { type Decisions, decide, orderFor, ownershipParts, servedOtherGroup, walkedParts } from "./decide.ts";
import type { DesiredState } from "./desired.ts";
import { Mark } from "./mark.ts";
import type { MarkPart, MarkStatus } from "./mark-format.ts";
import type { ResultBuilder } from "./result.ts";

const setgid = 0o2000;

/** What stays the same when a job is planned again. */
export interface Assignment {
  root: Root;
  desired: DesiredState;
  options: PrepareOptions;
  result: ResultBuilder;
  course: Course;
  /** By `Date.now()`. */
  startedAt: number;
}

export class Preparation implements Assignment {
  readonly root: Root;
  readonly desired: DesiredState;
  readonly options: PrepareOptions;
  readonly result: ResultBuilder;
  readonly course: Course;
  readonly startedAt: number;
  readonly decisions: Decisions;
  /** The parts of the mark that the walk is to clear. */
  readonly parts: MarkPart[];
  readonly #marking = new Serial();
  #markedAs: MarkStatus | undefined;
  #endedEarly = false;
  #wasScanned = false;

  constructor(
    { root, desired, options, result, course, startedAt }: Assignment,
    readonly mark: Mark,
  ) {
    this.root = root;
    this.desired = desired;
    this.options = options;
    this.result = result;
    this.course = course;
    this.startedAt = startedAt;
    this.decisions = decide(root, desired, mark, options.start);
    this.parts = walkedParts(this.decisions, desired);
  }

  /** Reads the root's mark, and decides each part. */
  static async of(assignment: Assignment): Promise<Preparation> {
    const { root, options, desired } = assignment;
    return new Preparation(assignment, await Mark.read(root, options.stateDir, desired));
  }

  get hasWork(): boolean {
    return walkedParts(this.decisions, this.desired).length > 0 || this.options.project !== undefined;
  }

  get isCancelled(): boolean {
    return this.options.signal?.aborted ?? false;
  }

  /** Asks the caller's leave to walk. */
  async admit(): Promise<void> {
    await this.options.beforeWalk?.().catch((error: unknown) => {
      if (!this.isCancelled) throw error;
    });
  }

  /** The first write waits for `beforeWrite`. With `onStart`, the walk may become a sweep. */
  async walkBelowRoot(beforeWrite: () => Promise<boolean>, onStart?: (walk: Walk) => void): Promise<void> {
    if (this.desired.rootOnly || this.isCancelled) return;
    const order = orderFor("prepare-below", this.root, this.decisions, this.desired, this.options);
    if (onStart) order.pods ??= { areRunning: false };
    await this.#walk(order, this.options, beforeWrite, onStart);
  }

  /**
   * Says on the root, durably, that the walked parts are unfinished. Returns whether the tree may be written.
   * Work that was owed keeps its status and time, so that a second interruption widens no more than the first.
   */
  markAs(status: MarkStatus, since?: number): Promise<boolean> {
    return this.#marking.run(async () => {
      if (this.#markedAs === status) return true;
      const owed = this.decisions.owed ? ownershipParts(this.desired) : [];
      const parts = this.parts.filter((part) => !owed.includes(part));
      if (parts.length > 0 && !(await this.#setMark(parts, status, since))) return false;
      if (!this.#markedAs) await this.#unsettleRoot();
      this.#markedAs = status;
      return true;
    });
  }

  /**
   * After the walk: changes the root for these parts, and only then clears the mark. `podStart` is when a pod
   * started on the tree, if one has.
   */
  async finish(ofRoot: Decisions, podStart: number = Date.now()): Promise<PrepareResult> {
    const { root, desired, result, mark } = this;
    const { project, bestEffort } = this.options;
    await this.#marking.idle();
    if (this.isCancelled) return this.build("cancelled", "incomplete");
    await mark.lookForConflicts();

    // The root's own step is not stoppable: it is a few calls, and the rest of the work is already done.
    if (result.hasFailed) {
      await this.#noteFailures(podStart);
      if (bestEffort && ofRoot.ownership === "walk") {
        await this.#walk(orderFor("prepare-root", root, { ownership: "walk" }, desired, { bestEffort }), {});
      }
    } else {
      await this.#walk(orderFor("prepare-root", root, ofRoot, desired, { project, bestEffort }), {});
    }
    if (result.hasFailed) return this.build("failed", "incomplete");

    if (!desired.rootOnly) {
      await this.#forgetOtherMapping();
      await mark.remove(this.parts).catch((error: unknown) => {
        result.warn(`the mark could not be cleared, so the next run will walk: ${explanationOf(error)}`);
      });
    }
    return this.build(this.hasWork ? "done" : "skipped", "applied");
  }

  build(state: JobState, walked: PartResult["action"]): PrepareResult {
    if (this.#wasScanned && this.course.strategy === "walked") this.course.strategy = "scanned";
    const { whyNotFaster, ...course } = this.course;
    const result = this.result.build(state, this.decisions, walked, this.mark.place);
    const warnings = [...this.mark.warnings, ...result.warnings];
    return { ...result, warnings, ...course, ...(whyNotFaster && { whyNotFaster }) };
  }

  async #walk(
    order: WalkOrder,
    options: PrepareOptions,
    beforeWrite?: () => Promise<boolean>,
    onStart?: (walk: Walk) => void,
  ): Promise<void> {
    try {
      const report = await runWalk(this.root, order, options, beforeWrite, onStart);
      this.result.add(report);
      this.#wasScanned ||= report.wasScanned;
      this.#endedEarly ||= report.fatal !== undefined;
      if (report.labelsUnsupported) this.decisions.label = "unsupported";
    } catch (error) {
      this.#endedEarly = true;
      this.result.fail((error as { syscall?: string }).syscall ?? "walk", error);
    }
  }

  async #setMark(parts: MarkPart[], status: MarkStatus, since?: number): Promise<boolean> {
    const { mark, result } = this;
    try {
      await mark.set(parts, status, since);
      return true;
    } catch (error) {
      const readOnly = errnoOf(error) === "EROFS" && (error as { path?: string }).path === undefined;
      const why = `neither the root nor the state directory ${quote(mark.stateDir)} can hold the mark (${explanationOf(error)})`;
      if (this.options.bestEffort && !readOnly) {
        result.warn(`${why}; if this job is interrupted, run it again with policy always`);
        return true;
      }
      this.#endedEarly = true;
      result.fail(
        "mark",
        error,
        readOnly ? undefined : `nothing was changed: ${why}; free or name a state directory`,
      );
      return false;
    }
  }

  /** An entry can fail before any write, so the root may not be marked yet. If it cannot be, it was not before. */
  async #noteFailures(podStart: number): Promise<void> {
    if (this.parts.length === 0 || (this.#endedEarly && (this.#markedAs || this.decisions.owed))) return;
    const since = this.decisions.owed?.since ?? podStart;
    await this.mark.set(this.parts, this.#endedEarly ? "interrupted" : "leftovers", since).catch(() => {});
    await this.#forgetOtherMapping();
  }

  /** Takes from the root what would let someone else trust it. */
  async #unsettleRoot(): Promise<void> {
    const { root, desired, result } = this;
    await this.#forgetOtherMapping();
    // kubelet cannot read the mark, but its own root test (requiresPermissionChange) fails without this bit.
    const regroups = this.parts.includes("group") && desired.group !== root.facts.gid;
    if (regroups && desired.modes !== "keep" && root.facts.mode & setgid) {
      await engine()
        .dropSetgid(root.handle)
        .catch((error: unknown) =>
          result.warn(`the root kept its setgid bit during the walk: ${explanationOf(error)}`),
        );
    }
  }

  /** A note that stays only costs another walk. */
  async #forgetOtherMapping(): Promise<void> {
    const { root, desired, options } = this;
    if (!this.parts.includes("group") || options.start?.running || !servedOtherGroup(root, desired)) return;
    await startsAddon()
      .setLastMapping(root.handle, undefined)
      .catch(() => {});
    root.facts.lastMapping = undefined;
  }
}
