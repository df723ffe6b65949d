// Carries out a plan to walk: the mark, then everything below the root, then the root, and only then the mark is
// cleared. So a crash at any point leaves no false skip. A sweep is the same walk, with a moment at which pods start.
import type { Walk as NativeWalk, StateOrder, WalkReport } from "../../platform/native/engine.ts";
import type { Course, PrepareOptions } from "../../platform/schema/options.ts";
import type { JobState, PartResult, PrepareResult } from "../../platform/schema/results.ts";
import { Serial } from "../../platform/util/async.ts";
import { systemClock } from "../../platform/util/clock.ts";
import { explanationOf } from "../../platform/util/errors.ts";
import { counted } from "../../platform/util/format.ts";
import { namesOf } from "../../platform/util/paths.ts";
import type { DesiredState } from "./desired.ts";
import { leftoversAmong, stillLeft } from "./leftovers.ts";
import { NoPlaceForMark } from "./mark.ts";
import { anyPodSince, formatMark, type Mark, type Users, withStatus } from "./mark-format.ts";
import type { Observed, Order, PodStart, Pods, Walk } from "./model.ts";
import type { ResultBuilder } from "./result.ts";
import { Shortfall } from "./shortfall.ts";
import type { Tree } from "./tree.ts";

/** The kernel stamps files with a clock that may be a tick behind, which is 10 ms at CONFIG_HZ=100. */
const clockTickMs = 10;
/** For a deeper subPath, or one that only kubelet can expand, the whole tree gets a second pass. */
const deepestSubPath = 16;

export interface EarlyStart {
  readonly start?: PodStart;
  /** When the first of the pods began to wait, by `systemClock.elapsed`. */
  readonly waitingSince: number;
  podsOf(observed: Observed): Pods;
  /** Puts on record that the pods start ahead of their walk. If it cannot, they wait. */
  mayStartEarly(since: number, users: Users): Promise<boolean>;
  /** The pods start now. The walk leaves alone what `users` do from then on. */
  startEarly(course: Course, users: Users): void;
}

interface Assignment {
  tree: Tree;
  desired: DesiredState;
  plan: Walk;
  occasion: Pods["occasion"];
  observed: Observed;
  options: PrepareOptions;
  result: ResultBuilder;
  hooks?: EarlyStart;
}

export class Walking {
  readonly #job: Assignment;
  readonly #marking = new Serial();
  readonly #course: Course;
  readonly #reports: WalkReport[] = [];
  readonly #shortfall = new Shortfall();
  /** The mark as it is stored. */
  #mark: Mark;
  /** Resolves to whether the mark was stored. Absent until a write is due. */
  #marked: Promise<boolean> | undefined;
  #place: PrepareResult["mark"];
  #running: Pick<NativeWalk, "counters" | "becomeSweep"> | undefined;
  #skewMs = 0;
  /** Set once the pods have started ahead of the walk. */
  #podsSince: number | undefined;

  constructor(job: Assignment) {
    const { mapping, headStartMs, whyNotFaster, whyNotSkipped, mark } = job.plan;
    const strategy = headStartMs === undefined ? "walked" : "swept";
    this.#job = job;
    this.#mark = mark;
    this.#course = mapping
      ? { strategy: "mapped", mapping, whyNotSkipped, ...(strategy === "walked" && { whyNotFaster }) }
      : { strategy, whyNotFaster, whyNotSkipped };
  }

  get #isCancelled(): boolean {
    return this.#job.options.signal?.aborted ?? false;
  }

  /** Whether an entry gets its mode even if its chown fails, as under kubelet. */
  get #bestEffort(): boolean {
    return this.#job.options.bestEffort === true && !this.#job.plan.isGroupFirst;
  }

  async run(): Promise<PrepareResult> {
    const { tree, plan, options, hooks } = this.#job;
    options.onPlanned?.({ ...this.#course });
    await options.beforeWalk?.().catch((error: unknown) => {
      if (!this.#isCancelled) throw error;
    });
    if (this.#isCancelled) return this.#build("cancelled", "incomplete");
    if (plan.probesGroup && !(await this.#takesGroup())) return this.#build("failed", "incomplete");
    if (plan.passes.some(({ pods }) => pods)) this.#skewMs = await tree.clockSkew();

    const ended = plan.headStartMs ? new AbortController() : undefined;
    const mayStart = hooks !== undefined && plan.headStartMs !== undefined && (await this.#mendRoot());
    const headStart = mayStart ? this.#startPodsInTime(hooks, ended?.signal) : undefined;
    if (!ended) await headStart;
    try {
      if (!plan.marksFirst || plan.passes.length === 0 || (await this.#mayWrite())) {
        for (const pass of plan.passes) await this.#pass(pass);
      }
    } finally {
      ended?.abort(null);
      await headStart;
      await this.#marking.idle();
    }
    return this.#finish();
  }

  /** The root has the new group for a moment, so the tree is marked meanwhile. */
  async #takesGroup(): Promise<boolean> {
    const { tree, desired, plan, result } = this.#job;
    const beforeWrite = () => this.#mayWrite();
    const report = await tree.walk({ ...plan.rootOrder, task: "probe-group" }, desired, { beforeWrite });
    if (!Shortfall.of(report).endedEarly) return !this.#shortfall.endedEarly;
    result.add(report);
    await this.#write(plan.mark, false).catch(() => {});
    return false;
  }

  /** Gives back the bits that some drivers take at each publish. Returns whether the root now has them. */
  async #mendRoot(): Promise<boolean> {
    const { tree, plan } = this.#job;
    if (plan.rootBits === 0) return true;
    // A root that matches must not be trusted before the walk has ended. The root's own step reports a failure.
    return (
      (await this.#setMark()) &&
      tree.addModeBits(plan.rootBits).then(
        () => true,
        () => false,
      )
    );
  }

  async #startPodsInTime(hooks: EarlyStart, ended: AbortSignal | undefined): Promise<void> {
    const { plan } = this.#job;
    const isOver = (): boolean => (ended?.aborted ?? false) || this.#isCancelled;
    // The mark is written halfway through the head start. Small trees finish before then, and so avoid its fsync.
    if (this.#msUntilDue() > 0) await systemClock.sleep(this.#msUntilDue() / 2, ended);
    if (isOver() || !(await this.#setMark())) return;
    if (this.#msUntilDue() > 0) await systemClock.sleep(this.#msUntilDue(), ended);
    if (isOver()) return;
    if (this.#mismatched() > 0) {
      this.#course.whyNotFaster = "wrong-entries";
      return;
    }
    const since = systemClock.now();
    const { users } = plan;
    if (!(await hooks.mayStartEarly(since, users)) || isOver()) return;
    this.#podsSince = Math.min(since, plan.passes[0]?.pods?.since ?? since);
    this.#running?.becomeSweep(this.#storageTime(this.#podsSince - clockTickMs));
    hooks.startEarly(this.#course, users);
  }

  #msUntilDue(): number {
    const { plan, hooks } = this.#job;
    return Math.max(0, (hooks?.waitingSince ?? 0) + (plan.headStartMs ?? 0) - systemClock.elapsed());
  }

  #storageTime(nodeTime: number): number {
    return Math.max(0, Math.floor(nodeTime + this.#skewMs));
  }

  #mismatched(): number {
    const ofEnded = this.#reports.reduce((sum, { mismatched }) => sum + mismatched, 0);
    return ofEnded + (this.#running?.counters().mismatched ?? 0);
  }

  async #pass({ leftovers, ...order }: Walk["passes"][number], paths?: Buffer[]): Promise<void> {
    if (this.#isCancelled || this.#shortfall.endedEarly) return;
    try {
      const only = paths ?? (leftovers && (await stillLeft(this.#job, order, leftovers)));
      if (only?.length === 0) return;
      let report = await this.#walkBelowRoot({ ...order, only });
      // A second try costs a pod less than kubelet's pause before its own.
      const { missedEntries, endedEarly } = Shortfall.of(report);
      if (missedEntries && !endedEarly && this.#job.occasion !== "request" && !this.#isCancelled) {
        const again = await this.#walkBelowRoot({ ...order, only });
        report = {
          ...again,
          changed: again.changed + report.changed,
          mismatched: Math.max(again.mismatched, report.mismatched),
        };
      }
      this.#add(report);
    } catch (error) {
      this.#giveUp(error);
    }
  }

  #walkBelowRoot(order: Omit<StateOrder, "task">): Promise<WalkReport> {
    const { tree, desired, options } = this.#job;
    const rule = order.pods;
    const since = this.#podsSince ?? rule?.since;
    const areRunning = this.#podsSince !== undefined || (rule?.areRunning ?? false);
    const pods = rule && {
      ...rule,
      areRunning,
      since: since === undefined ? undefined : this.#storageTime(since - clockTickMs),
      unseen: rule.unseen && {
        from: this.#storageTime(rule.unseen.from),
        until: this.#storageTime(rule.unseen.until),
      },
    };
    const onStart = (walk: Pick<NativeWalk, "counters" | "becomeSweep">): void => {
      this.#running = walk;
      if (this.#podsSince !== undefined) walk.becomeSweep(this.#storageTime(this.#podsSince - clockTickMs));
    };
    const hooks = { ...options, beforeWrite: () => this.#mayWrite(), onStart };
    return tree
      .walk({ ...order, pods, task: "prepare-below", bestEffort: this.#bestEffort }, desired, hooks)
      .finally(() => {
        this.#running = undefined;
      });
  }

  #add(report: WalkReport): void {
    this.#reports.push(report);
    this.#shortfall.add(report);
    this.#job.result.add(report);
  }

  #giveUp(error: unknown, op?: string, cause?: string): void {
    this.#shortfall.endedEarly = true;
    this.#job.result.fail(op, error, cause);
  }

  /** Best effort walks on without a mark, as kubelet has none either. */
  async #mayWrite(): Promise<boolean> {
    return (await this.#setMark()) || !this.#shortfall.endedEarly;
  }

  /** Says on the root, durably, that the tree is unfinished. Only the first call writes. */
  #setMark(): Promise<boolean> {
    this.#marked ??= this.#marking.run(async () => {
      const { tree, plan, result } = this.#job;
      const { pods } = plan.during;
      const since = pods?.since ?? systemClock.now();
      const mark = { ...plan.during, pods: pods && { since, users: pods.users } };
      // The bit goes first, because the mark says that it has gone.
      if (plan.dropsSetgid) {
        await tree.dropSetgid().catch((error: unknown) => {
          Object.assign(mark, { setgidRemoved: false, group: undefined });
          result.warn(`the root kept its setgid bit during the walk: ${explanationOf(error)}`);
        });
      }
      const isStored = await this.#write(mark, false).then(
        () => true,
        (error: unknown) => this.#noteUnmarked(error),
      );
      if (isStored) await this.#replaceLastMapping("first");
      return isStored;
    });
    return this.#marked;
  }

  async #write(mark: Mark, followsWrites: boolean): Promise<void> {
    if (formatMark(mark) === formatMark(this.#mark) && !followsWrites) return;
    this.#place = (await this.#job.tree.writeMark(mark, followsWrites)) ?? this.#place;
    this.#mark = mark;
  }

  #noteUnmarked(error: unknown): false {
    const { options, result } = this.#job;
    if (!(error instanceof NoPlaceForMark)) this.#giveUp(error, "mark");
    else if (options.bestEffort)
      result.warn(`${error.message}; if this job is interrupted, run it again with policy always`);
    else
      this.#giveUp(
        error.cause,
        "mark",
        `nothing was changed: ${error.message}; free or name a state directory`,
      );
    return false;
  }

  /** If the old one stays, it only costs another walk. */
  async #replaceLastMapping(when: "first" | "last"): Promise<void> {
    const { tree, plan } = this.#job;
    if (plan.lastMapping?.when === when)
      await tree.writeLastMapping(plan.lastMapping.replacement).catch(() => {});
  }

  async #finish(): Promise<PrepareResult> {
    const { tree, desired, plan, options, result, hooks } = this.#job;
    if (this.#isCancelled) return this.#build("cancelled", "incomplete");
    // Changing the root would hide what a job on another node did to it.
    await tree.isContested(false);
    if (!desired.rootOnly && !(await this.#marked)) await this.#replaceLastMapping("first");

    // Once pods run, the root is right, and its mode is their own business.
    const ofRoot = this.#podsSince === undefined ? plan.rootOrder : undefined;
    if (ofRoot && plan.waitsForListing && this.#shortfall.has("unreadable") && !this.#shortfall.endedEarly) {
      await this.#markFailures(false);
      return { ...this.#build("failed", "incomplete"), podMustWait: true };
    }
    if (!this.#shortfall.isEmpty) {
      // Best effort gives the root its group as kubelet would, but no label: CRI-O would then skip its relabel.
      const settles = options.bestEffort === true && ofRoot?.modes !== undefined;
      await this.#markFailures(settles);
      if (settles) await this.#finishRoot({ ...ofRoot, label: undefined, projectId: undefined });
    } else if (ofRoot) {
      await this.#finishRoot(ofRoot);
    }
    if (this.#isCancelled && plan.isGroupFirst) return this.#build("cancelled", "incomplete");
    if (!this.#shortfall.isEmpty) return this.#build("failed", "incomplete");
    // A sweep that began within the same tick would take this walk's last ctimes for its pod's work.
    if (hooks?.start?.backgroundAfterSeconds === 0 && !plan.parts.includes("group"))
      await systemClock.sleep(clockTickMs);

    if (!desired.rootOnly) {
      // After a conflicting writer's work, the next job must mend the IDs that are mixed.
      const status = (await tree.isContested(true)) ? "leftovers" : undefined;
      const leftovers = plan.parts.includes("ownership") ? undefined : this.#mark.leftovers;
      const cleared = { ...withStatus(this.#mark, plan.parts, status), leftovers };
      await this.#write(plan.staysDue && !status ? plan.mark : cleared, true).catch((error: unknown) => {
        result.warn(`the mark could not be cleared, so the next run will walk: ${explanationOf(error)}`);
      });
    }
    return this.#build("done", "applied");
  }

  async #finishRoot(order: Order): Promise<void> {
    const { tree, plan } = this.#job;
    const outcome = await this.#setRoot(order);
    if (outcome === "failed" || this.#shortfall.endedEarly) return;
    await this.#replaceLastMapping("last");
    await this.#mendSubPaths();
    // If this is not stored, the next start only walks again.
    if (plan.served)
      await tree
        .writeServed({ ...plan.served, ...(outcome === "changed" && { keptRoot: undefined }) })
        .catch(() => {});
  }

  /**
   * kubelet makes a missing subPath with the mode that the root has at that moment. Where kubelet does not wait for
   * this walk, it may have done so after the listing of the subPath's parent.
   */
  async #mendSubPaths(): Promise<void> {
    const { plan, observed, hooks } = this.#job;
    const { served = [], others = [] } = hooks?.podsOf(observed) ?? {};
    const pods = [...served, ...others].filter((pod) => pod.kubeletNeverWalks);
    const subPaths = pods.flatMap(({ access }) => access?.subPaths.map(namesOf) ?? []);
    const [order] = plan.passes;
    if (!order || subPaths.length === 0) return;
    // Every directory on the way to a subPath may be new too.
    const withParents = (names: string[]): Buffer[] =>
      names.map((_, at) => Buffer.from(names.slice(0, at + 1).join("/")));
    const canList = subPaths.every((names) => names.length > 0 && names.length <= deepestSubPath);
    await this.#pass({ ...order, leftovers: undefined }, canList ? subPaths.flatMap(withParents) : undefined);
  }

  /** It is not stoppable: it is a few calls, and the rest of the work is already done. */
  async #setRoot(order: Order): Promise<"changed" | "kept" | "failed"> {
    const { tree, desired } = this.#job;
    const report = await tree
      .walk({ ...order, task: "prepare-root", bestEffort: this.#bestEffort }, desired, {})
      .catch((error: unknown) => this.#giveUp(error));
    if (report) this.#add(report);
    if (report && Shortfall.of(report).isEmpty) return report.changed > 0 ? "changed" : "kept";
    // The root may now have its setgid bit with the old group, which must not pass for kubelet's work.
    if (!desired.rootOnly) await this.#markInterrupted(true, undefined);
    return "failed";
  }

  /** `settles` says that the root is about to get its bits, and that pods will then start. */
  async #markFailures(settles: boolean): Promise<void> {
    const { plan } = this.#job;
    const { endedEarly, missedEntries, leftovers: paths } = this.#shortfall;
    // A walk that could change nothing leaves what was owed before as it was.
    if (endedEarly && !settles && (this.#marked || formatMark(this.#mark))) return;
    const group = settles ? plan.groupAfter : this.#mark.group;
    if (missedEntries) return this.#markInterrupted(settles, group);

    const [order = {}] = plan.passes;
    // The list tells what lacks this walk's group. It says nothing of a former one that the root still has.
    const isComplete = paths && group === plan.groupAfter;
    const canList =
      isComplete && (order.modes === "needed" || !order.keptGroups) && order.replacesGroup === undefined;
    const leftovers = canList
      ? await leftoversAmong(this.#job, order, paths).catch(() => undefined)
      : undefined;
    const owner = plan.parts.includes("owner") ? order.owner : undefined;
    const ownershipParts = plan.parts.filter((part) => part !== "label");
    const hasLeftovers = paths?.length !== 0;
    let mark = withStatus(this.#mark, plan.parts, "leftovers");
    // Unless the root gets its IDs, it is wrong for this tree, so the mark must stay even with nothing on its list.
    if (!hasLeftovers && settles) mark = withStatus(mark, ownershipParts, undefined);
    if (ownershipParts.length > 0) mark = { ...mark, group, owner, leftovers };
    await this.#write(mark, true).catch(() => {});
  }

  /** Ignores a failure to write the mark: it was either written earlier, or cannot be written at all. */
  async #markInterrupted(settles: boolean, group: number | undefined): Promise<void> {
    const { plan, occasion } = this.#job;
    const mark = withStatus(this.#mark, plan.parts, "interrupted");
    // The next walk must spare what the pods do from now on.
    const since = this.#podsSince ?? plan.passes[0]?.pods?.since ?? systemClock.now();
    const podsStart = occasion !== "request" && (settles || this.#podsSince !== undefined);
    const unseen = occasion === "request" || mark.setgidRemoved ? undefined : anyPodSince(since);
    const pods = podsStart ? { since, users: plan.users } : (mark.pods ?? unseen);
    await this.#write({ ...mark, group, pods, setgidRemoved: mark.setgidRemoved && !settles }, true).catch(
      () => {},
    );
  }

  #noteOnPrivateEntries(count: number): string | undefined {
    const { plan, occasion } = this.#job;
    const { modes, users } = plan.passes[0] ?? {};
    const isUserUnknown = modes === "keep-private" && users?.every(({ uid }) => uid === undefined);
    if (!isUserUnknown || occasion !== "start" || count === 0) return undefined;
    const entries = counted(count, "private entry", "private entries");
    return `The pod may be unable to use ${entries}, which keep-private spared because its user is not known; set runAsUser`;
  }

  #build(state: JobState, action: PartResult["action"]): PrepareResult {
    const { plan, result, occasion, desired } = this.#job;
    const [below] = this.#reports;
    const leftAlone = this.#reports.reduce((sum, report) => sum + report.leftAlone, 0);
    if (occasion === "request" && desired.modes === "keep-private") result.warnOfPrivateEntries(leftAlone);
    const note = plan.note ?? this.#noteOnPrivateEntries(leftAlone);
    const isSweep = this.#podsSince !== undefined;
    const walked = below?.wasScanned ? "scanned" : "walked";
    const labelsUnsupported = this.#reports.some((report) => report.labelsUnsupported);
    return result.build(
      state,
      labelsUnsupported ? { ...plan.decisions, label: "unsupported" } : plan.decisions,
      action,
      {
        ...this.#course,
        ...(note && { note }),
        ...(!plan.mapping && !isSweep && { strategy: walked }),
        ...(below?.whyNotScanned && { whyNotScanned: below.whyNotScanned }),
        ...(this.#place && { mark: this.#place }),
        ...(isSweep && { sweep: { mended: this.#mismatched(), leftAlone } }),
      },
    );
  }
}
