import type { PrepareOptions } from "../schema/options.ts";
import type { PrepareResult } from "../schema/results.ts";
import { lockTree, refuseOtherWriters } from "../tree/lock.ts";
import type { Root } from "../tree/root.ts";
import { refuseSystemDirectory } from "../tree/system-dirs.ts";
import type { DesiredState } from "./desired.ts";
import { planFor } from "./plan.ts";
import { Preparation } from "./preparation.ts";
import { refuseWithoutPrivilege } from "./privilege.ts";
import { ResultBuilder } from "./result.ts";

export async function prepareRoot(
  root: Root,
  desired: DesiredState,
  options: PrepareOptions = {},
): Promise<PrepareResult> {
  refuseSystemDirectory(root);
  refuseOtherWriters(root);
  const result = new ResultBuilder(root, options);
  let plan = planFor(await Preparation.of(root, desired, options, result));
  if (plan.strategy.writes) {
    refuseWithoutPrivilege(root, plan.preparation.decisions, desired);
    await lockTree(root);
    // Another writer may have come and gone since the root was opened.
    plan = planFor(await Preparation.of(root, desired, options, result));
  }
  return plan.strategy.run(plan.preparation);
}
