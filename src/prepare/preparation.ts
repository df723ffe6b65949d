// One tree on its way to the desired state: what is known of it, and the steps from which strategies are made.
import { engine, type WalkOrder } from "../native/engine.ts";
import type { PrepareOptions } from "../schema/options.ts";
import type { JobState, PartResult, PrepareResult } from "../schema/results.ts";
import type { Root } from "../tree/root.ts";
import { runWalk } from "../tree/walk.ts";
import { errnoOf, messageOf } from "../util/errors.ts";
import { escapeName, quote } from "../util/escape.ts";
import { type Decisions, decide, orderFor, walkedParts } from "./decide.ts";
import type { DesiredState } from "./desired.ts";
import { Mark } from "./mark.ts";
import type { ResultBuilder } from "./result.ts";

const setgid = 0o2000;

export class Preparation {
  decisions: Decisions;

  constructor(
    readonly root: Root,
    readonly desired: DesiredState,
    readonly options: PrepareOptions,
    readonly mark: Mark,
    readonly result: ResultBuilder,
  ) {
    this.decisions = decide(root, desired, mark);
  }

  /** Reads the root's mark, and decides each part. */
  static async of(
    root: Root,
    desired: DesiredState,
    options: PrepareOptions,
    result: ResultBuilder,
  ): Promise<Preparation> {
    return new Preparation(root, desired, options, await Mark.read(root, options.stateDir), result);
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

  /** Marks the root before the first write. */
  async walkBelowRoot(): Promise<void> {
    if (this.desired.rootOnly || this.isCancelled) return;
    await this.#walk("prepare-below", this.decisions, this.options, () => this.#markRoot());
  }

  /** Not stoppable: it is a few calls, and the rest of the work is already done. */
  async changeRoot(): Promise<void> {
    const { project, bestEffort } = this.options;
    if (!this.result.hasFailed) {
      await this.#walk("prepare-root", this.decisions, { project, bestEffort });
    } else if (bestEffort && this.decisions.ownership === "walk") {
      await this.#walk("prepare-root", { ownership: "walk" }, { bestEffort });
    }
  }

  build(state: JobState, walked: PartResult["action"]): PrepareResult {
    return this.result.build(state, this.decisions, walked, this.mark.place);
  }

  async #walk(
    task: WalkOrder["task"],
    decisions: Decisions,
    options: PrepareOptions,
    beforeWrite?: () => Promise<boolean>,
  ): Promise<void> {
    const order = orderFor(task, this.root, decisions, this.desired, options);
    try {
      const report = await runWalk(this.root, order, options, beforeWrite);
      this.result.add(report);
      if (report.labelsUnsupported) this.decisions.label = "unsupported";
    } catch (error) {
      this.result.fail((error as { syscall?: string }).syscall ?? "walk", error);
    }
  }

  /** Returns whether the walk may write. */
  async #markRoot(): Promise<boolean> {
    const { root, desired, result, mark } = this;
    const parts = walkedParts(this.decisions, desired);
    if (parts.length === 0) return true;
    try {
      await mark.add(parts);
    } catch (error) {
      const readOnly = errnoOf(error) === "EROFS" && (error as { path?: string }).path === undefined;
      const why = `neither the root nor the state directory ${quote(mark.stateDir)} can hold the mark (${escapeName(messageOf(error))})`;
      if (this.options.bestEffort && !readOnly) {
        result.warn(`${why}; if this job is interrupted, run it again with policy always`);
      } else {
        result.fail(
          "mark",
          error,
          readOnly ? undefined : `nothing was changed: ${why}; free or name a state directory`,
        );
        return false;
      }
    }
    // kubelet cannot read the mark, but its own root test (requiresPermissionChange) fails without this bit.
    const regroups = parts.includes("group") && desired.group !== root.facts.gid;
    if (regroups && desired.modes !== "keep" && root.facts.mode & setgid) {
      await engine()
        .dropSetgid(root.handle)
        .catch((error: unknown) =>
          result.warn(`the root kept its setgid bit during the walk: ${messageOf(error)}`),
        );
    }
    return true;
  }
}
