import type { RawDifference, RawOwnership } from "../native/engine.ts";
import { rememberCount, withEstimates } from "../quota/estimate.ts";
import type { PrepareOptions } from "../schema/options.ts";
import type { CheckResult, EntryState } from "../schema/results.ts";
import type { Root } from "../tree/root.ts";
import { refuseSystemDirectory } from "../tree/system-dirs.ts";
import { runWalk } from "../tree/walk.ts";
import { escapeName } from "../util/escape.ts";
import { type Decision, decide, orderFor } from "./decide.ts";
import type { DesiredState } from "./desired.ts";
import { warnOfIdleExcludes } from "./excludes.ts";
import { Mark } from "./mark.ts";
import { ResultBuilder } from "./result.ts";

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

const evenIfRootMatches = (decision?: Decision): Decision | undefined =>
  decision === "root-matches" ? "walk" : decision;

/** The result's parts say what `prepare` would decide at the root; the walk goes ahead regardless. */
export async function checkRoot(
  root: Root,
  desired: DesiredState,
  given: PrepareOptions = {},
): Promise<CheckResult> {
  refuseSystemDirectory(root);
  const options = withEstimates(root, given);
  const result = new ResultBuilder(root, options);
  const decisions = decide(root, desired, await Mark.read(root, options.stateDir));
  const compared = {
    ownership: evenIfRootMatches(decisions.ownership),
    label: evenIfRootMatches(decisions.label),
  };
  const order = orderFor(desired.rootOnly ? "check-root" : "check", root, compared, desired, options);

  await options.beforeWalk?.().catch((error: unknown) => {
    if (!options.signal?.aborted) throw error;
  });
  await warnOfIdleExcludes(root, desired.exclude, result);
  const report = await runWalk(root, order, options).catch((error: unknown) => result.fail("walk", error));
  if (report) result.add(report);
  const finished = result.hasFailed ? "failed" : "done";
  return {
    ...rememberCount(
      root,
      result.build(options.signal?.aborted ? "cancelled" : finished, decisions, "applied"),
    ),
    differing: report?.differing ?? 0,
    ...(report && { differingBy: report.differingBy }),
    differences: (report?.differences ?? [])
      .sort((a, b) => Buffer.compare(a.path, b.path))
      .slice(0, 100)
      .map((difference) => toDifference(difference, desired.label)),
  };
}
