import type { RawDifference, RawOwnership } from "../../platform/native/engine.ts";
import type { PrepareOptions } from "../../platform/schema/options.ts";
import type { CheckResult, EntryState } from "../../platform/schema/results.ts";
import { escapeName } from "../../platform/util/escape.ts";
import type { DesiredState } from "./desired.ts";
import { plan } from "./plan.ts";
import { podsOfRequest } from "./prepare.ts";
import { mostListed, ResultBuilder } from "./result.ts";
import type { Tree } from "./tree.ts";

/** The fields of `state` that `other` does not share. */
function differingFields(state: RawOwnership, other: RawOwnership): EntryState {
  return {
    ...(state.uid !== other.uid && { owner: state.uid }),
    ...(state.gid !== other.gid && { group: state.gid }),
    ...(state.mode !== other.mode && { mode: state.mode.toString(8).padStart(4, "0") }),
  };
}

function toDifference(
  { path, have, want, wrongLabel }: RawDifference,
  label?: string,
): CheckResult["differences"][0] {
  const stored = wrongLabel?.at(-1) === 0 ? wrongLabel.subarray(0, -1) : wrongLabel;
  return {
    path: escapeName(path),
    have: {
      ...differingFields(have, want),
      ...(stored && { label: stored.length > 0 ? escapeName(stored) : null }),
    },
    want: { ...differingFields(want, have), ...(stored && { label }) },
  };
}

/** The result's parts say what `prepare` would decide at the root. Every entry is compared regardless. */
export async function checkTree(
  tree: Tree,
  desired: DesiredState,
  options: PrepareOptions = {},
): Promise<CheckResult> {
  const result = new ResultBuilder(tree, options);
  const observed = await tree.observe(desired);
  const planFor = (policy: DesiredState["policy"]) =>
    plan(
      observed,
      { ...desired, policy, rootOnly: false, project: options.project },
      podsOfRequest(observed),
    );
  const [atRoot, whole] = [planFor(desired.policy), planFor("always")];
  const order = whole.action === "walk" ? whole.passes[0] : {};

  await options.beforeWalk?.().catch((error: unknown) => {
    if (!options.signal?.aborted) throw error;
  });
  await result.warnOfIdleExcludes(desired.exclude);
  const report = await tree
    .walk({ ...order, task: desired.rootOnly ? "check-root" : "check" }, desired, options)
    .catch((error: unknown) => result.fail("walk", error));
  if (report) {
    result.add(report);
    result.warnOfPrivateEntries(report.leftAlone);
  }
  const state = options.signal?.aborted ? "cancelled" : result.hasFailed ? "failed" : "done";
  const details = report?.whyNotScanned && { whyNotScanned: report.whyNotScanned };
  return {
    ...result.build(state, "decisions" in atRoot ? atRoot.decisions : {}, "applied", details),
    differing: report?.differing ?? 0,
    ...(report && { differingBy: report.differingBy }),
    differences: (report?.differences ?? [])
      .sort((a, b) => Buffer.compare(a.path, b.path))
      .slice(0, mostListed)
      .map((difference) => toDifference(difference, desired.label)),
  };
}
