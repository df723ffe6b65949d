// The order of a job: decide at the root, claim the tree, mark the root before the first write,
// do everything below it, then the root, and only then clear the mark.
import { errnoOf, messageOf } from "../errors.ts";
import { escapeName, quote } from "../escape.ts";
import { engine, type WalkOrder } from "../native/engine.ts";
import type { PrepareOptions } from "../request/options.ts";
import type { PrepareResult } from "../request/results.ts";
import { claimTree, refuseRivals } from "../tree/claim.ts";
import type { Root } from "../tree/root.ts";
import { refuseSystemDirectory } from "../tree/system-dirs.ts";
import { runWalk } from "../tree/walk.ts";
import { Mark } from "./mark.ts";
import { orderFor, type Plan, planFor, walkedParts } from "./plan.ts";
import { refuseWithoutPrivilege } from "./privilege.ts";
import { ResultBuilder } from "./result.ts";
import type { Wishes } from "./wishes.ts";

const setgid = 0o2000;

class Preparation {
  private plan: Plan = {};
  private readonly result: ResultBuilder;

  constructor(
    private readonly root: Root,
    private readonly wishes: Wishes,
    private readonly options: PrepareOptions,
  ) {
    this.result = new ResultBuilder(root, options);
  }

  private get hasWork(): boolean {
    return walkedParts(this.plan, this.wishes).length > 0 || this.options.project !== undefined;
  }

  private get isCancelled(): boolean {
    return this.options.signal?.aborted ?? false;
  }

  async run(): Promise<PrepareResult> {
    const { root, result } = this;
    let mark = await this.decide();
    if (this.hasWork) {
      refuseWithoutPrivilege(root, this.plan, this.wishes);
      await claimTree(root);
      // A rival may have come and gone since the root was opened.
      mark = await this.decide();
    }
    if (!this.hasWork) return result.build("skipped", this.plan, "skipped");

    await this.options.beforeWalk?.().catch((error: unknown) => {
      if (!this.isCancelled) throw error;
    });
    const parts = walkedParts(this.plan, this.wishes);
    if (!this.wishes.rootOnly && !this.isCancelled) {
      await this.walk("prepare-below", this.plan, this.options, () => this.markRoot(mark));
    }
    if (this.isCancelled) return result.build("cancelled", this.plan, "incomplete", mark.place);

    await this.finishRoot();
    if (result.hasFailed) return result.build("failed", this.plan, "incomplete", mark.place);
    if (!this.wishes.rootOnly) {
      await mark.remove(parts).catch((error: unknown) => {
        result.warn(
          `the mark could not be cleared, so the next run will walk: ${escapeName(messageOf(error))}`,
        );
      });
    }
    return result.build(this.hasWork ? "done" : "skipped", this.plan, "applied", mark.place);
  }

  private async decide(): Promise<Mark> {
    const mark = await Mark.read(this.root, this.options.stateDir);
    this.plan = planFor(this.root, this.wishes, mark);
    return mark;
  }

  private async walk(
    task: WalkOrder["task"],
    plan: Plan,
    options: PrepareOptions,
    beforeWrite?: () => Promise<boolean>,
  ): Promise<void> {
    const order = orderFor(task, this.root, plan, this.wishes, options);
    try {
      const report = await runWalk(this.root, order, options, beforeWrite);
      this.result.add(report);
      if (report.labelsUnsupported) this.plan.label = "unsupported";
    } catch (error) {
      this.result.fail((error as { syscall?: string }).syscall ?? "walk", error);
    }
  }

  /** Returns whether the walk may write. */
  private async markRoot(mark: Mark): Promise<boolean> {
    const { root, wishes, result } = this;
    const parts = walkedParts(this.plan, wishes);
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
    // kubelet cannot read the mark, but its own root test fails without this bit.
    const regroups = parts.includes("group") && wishes.group !== root.facts.gid;
    if (regroups && wishes.modes !== "keep" && root.facts.mode & setgid) {
      await engine()
        .dropSetgid(root.handle)
        .catch((error: unknown) =>
          result.warn(`the root kept its setgid bit during the walk: ${messageOf(error)}`),
        );
    }
    return true;
  }

  /** Not stoppable: it is a few calls, and the rest of the work is already done. */
  private async finishRoot(): Promise<void> {
    const { project, bestEffort } = this.options;
    if (!this.result.hasFailed) {
      await this.walk("prepare-root", this.plan, { project, bestEffort });
    } else if (bestEffort && this.plan.ownership === "walk") {
      await this.walk("prepare-root", { ownership: "walk" }, { bestEffort });
    }
  }
}

export async function prepareRoot(
  root: Root,
  wishes: Wishes,
  options: PrepareOptions = {},
): Promise<PrepareResult> {
  refuseSystemDirectory(root);
  refuseRivals(root);
  return new Preparation(root, wishes, options).run();
}
