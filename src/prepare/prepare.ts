import { rememberCount, withEstimates } from "../quota/estimate.ts";
import type { Course, PrepareOptions } from "../schema/options.ts";
import type { PrepareResult } from "../schema/results.ts";
import { lockTree, refuseOtherWriters } from "../tree/lock.ts";
import type { Root } from "../tree/root.ts";
import { refuseSystemDirectory } from "../tree/system-dirs.ts";
import type { DesiredState } from "./desired.ts";
import { warnOfIdleExcludes } from "./excludes.ts";
import { planFor } from "./plan.ts";
import { Preparation } from "./preparation.ts";
import { refuseWithoutPrivilege } from "./privilege.ts";
import { ResultBuilder } from "./result.ts";

export async function prepareRoot(
  root: Root,
  desired: DesiredState,
  given: PrepareOptions = {},
): Promise<PrepareResult> {
  refuseSystemDirectory(root);
  refuseOtherWriters(root);
  const options = withEstimates(root, given);
  const course: Course = {};
  const assignment = {
    root,
    desired,
    options,
    course,
    result: new ResultBuilder(root, options),
    startedAt: Date.now(),
  };
  let plan = planFor(await Preparation.of(assignment));
  if (plan.strategy.writes) {
    refuseWithoutPrivilege(root, plan.preparation.decisions, desired);
    // A proxy's excludes are meant for all its volumes, and few hold each of them.
    if (!options.start) await warnOfIdleExcludes(root, desired.exclude, assignment.result);
  }
  for (;;) {
    if (plan.strategy.writes) {
      await lockTree(root);
      // Another writer may have come and gone since the root was read.
      plan = planFor(await Preparation.of(assignment));
    }
    // A volume that was mapped has gone that way, whatever follows.
    course.strategy = course.mapping ? "mapped" : plan.strategy.name;
    course.whyNotFaster = course.mapping && plan.strategy.name !== "walked" ? undefined : plan.whyNotFaster;
    options.onPlanned?.({ ...course });
    const outcome = await plan.strategy.run(plan.preparation);
    if (outcome) return rememberCount(root, outcome);
  }
}
