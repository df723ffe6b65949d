// Brings a tree to the desired state: observe, plan, take the step, and again until the plan is a skip or a walk.
import type { PrepareOptions } from "../../platform/schema/options.ts";
import type { PrepareResult } from "../../platform/schema/results.ts";
import { explanationOf, MountLost, Refusal } from "../../platform/util/errors.ts";
import type { DesiredState } from "./desired.ts";
import { worstOf } from "./mark-format.ts";
import type { Observed, Plan, Pods, Skip, View, ViewChange, ViewStep } from "./model.ts";
import { plan } from "./plan.ts";
import { ResultBuilder } from "./result.ts";
import type { Tree } from "./tree.ts";
import { type EarlyStart, Walking } from "./walking.ts";

/** What a volume's worker knows of its pods, and wants to be told. */
export interface PodHooks extends EarlyStart {
  /** Awaited before the mount is replaced. */
  beforeRemount(intended: View): Promise<void>;
  /** Called once a change of view has ended, whether or not it worked. */
  afterRemount(view: View, failed?: { change: ViewChange; warning: string }): Promise<void>;
}

/** A pod that the volume's view would deny. It must not start. */
export class ViewInTheWay extends Refusal {
  constructor(problem: string) {
    super("conflict", problem);
  }
}

/** Whoever has the tree mounted may be a running pod, of which a request knows nothing more. */
export const podsOfRequest = ({ podMounts }: Observed): Pods => ({
  occasion: "request",
  served: [],
  others: podMounts.map(() => ({ group: "unknown", users: undefined, since: 0 })),
});

const mostSteps = 20;

const writes = (step: Plan): boolean =>
  step.action === "walk" || "dropsLastMapping" in step || ("mark" in step && step.mark !== undefined);

export async function prepareTree(
  tree: Tree,
  desired: DesiredState,
  options: PrepareOptions = {},
  hooks?: PodHooks,
): Promise<PrepareResult> {
  const result = new ResultBuilder(tree, options);
  const wanted = { ...desired, project: options.project };
  const observe = (): Promise<Observed> => tree.observe(desired, hooks?.start);
  let observed = await observe();
  tree.refuseOtherWriters();
  for (let steps = 0; ; steps++) {
    // A fault in the planner must not go on replacing a mount for good.
    if (steps > mostSteps)
      throw new Refusal("unavailable", "volready could not settle on a view of the volume");
    const pods = hooks ? hooks.podsOf(observed) : podsOfRequest(observed);
    const step = plan(observed, wanted, pods);
    if (step.action === "walk" && !tree.isLocked) {
      tree.refuseWithoutPrivilege(step.decisions, desired);
      // A proxy's excludes are meant for all its volumes, and few hold each of them.
      if (pods.occasion === "request") await result.warnOfIdleExcludes(desired.exclude);
    }
    if (writes(step) && !tree.isLocked) {
      await tree.lock();
      // Another writer may have come and gone since the root was read.
      observed = { ...(await observe()), usualOwner: observed.usualOwner };
    } else if (step.action === "skip") {
      return skip(tree, step, result);
    } else if (step.action === "walk") {
      return new Walking({
        tree,
        desired,
        plan: step,
        options,
        result,
        occasion: pods.occasion,
        observed,
        hooks,
      }).run();
    } else if (step.action === "sample-owners") {
      observed = { ...observed, usualOwner: await tree.usualOwner(step.except).catch(() => null) };
    } else if (step.action === "wait" || !hooks) {
      throw new ViewInTheWay(step.action === "wait" ? step.problem : "only a pod's mount is ever replaced");
    } else {
      await changeView(tree, step, observed, pods, hooks, result);
      observed = await observe();
    }
  }
}

async function skip(
  tree: Tree,
  { decisions, mapping, mark, note, dropsLastMapping }: Skip,
  result: ResultBuilder,
): Promise<PrepareResult> {
  // The old mark claims no more than the new one, so it may stay if it cannot be replaced.
  if (mark) await tree.writeMark(mark, true).catch(() => {});
  if (dropsLastMapping) await tree.writeLastMapping(undefined).catch(() => {});
  return result.build("skipped", decisions, "skipped", {
    strategy: mapping ? "mapped" : "skipped",
    ...(mapping && { mapping }),
    ...(note && { note }),
  });
}

/** The order makes a crash harmless: a new mapping's sweep is owed before the root names that mapping. */
async function changeView(
  tree: Tree,
  step: Extract<ViewStep, { action: "map" | "remount" }>,
  observed: Observed,
  { view: recordedView = {}, start }: Pods,
  hooks: PodHooks,
  result: ResultBuilder,
): Promise<void> {
  // After a crash during the last change, the mount may still have the context that it had before.
  const { context } = observed.mount;
  const view =
    context && context === recordedView.formerContext ? { ...recordedView, context } : recordedView;
  const change = step.action === "map" ? "mapping" : step.change;
  const next: View =
    step.action === "map"
      ? { context: view.context, mapping: step.mapping }
      : { context: change === "context" ? step.context : view.context };
  let isNamedOnRoot = false;
  try {
    const recorded = hooks.beforeRemount({ ...view, ...next, formerContext: view.context });
    // Without the record, a crash could hide the change from the next daemon. A locked-out pod would be worse.
    const isNeeded =
      step.action === "map" ? step.isForced : step.context === undefined || change === "mapping";
    await (isNeeded ? recorded.catch(() => {}) : recorded);
    if (step.action === "remount") {
      await tree.remount(step.context, view, start?.subPaths);
    } else {
      if (step.mark) {
        await tree.writeMark(step.mark, false);
        isNamedOnRoot = true;
        await tree.writeLastMapping(step.mapping);
      }
      await tree.map(step.mapping);
    }
  } catch (error) {
    if (error instanceof MountLost) throw error;
    const warning = `the mount's ${change} could not be changed: ${explanationOf(error)}`;
    result.warn(warning);
    // No pod has started on the new mapping, so its sweep is not owed either.
    const takeBack = () =>
      tree.writeLastMapping(observed.lastMapping).then(() => tree.writeMark(worstOf(observed.marks), false));
    if (isNamedOnRoot) await takeBack().catch(() => {});
    return hooks.afterRemount(view, { change, warning });
  }
  await hooks.afterRemount(next);
}
