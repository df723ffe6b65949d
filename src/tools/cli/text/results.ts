// Results in plain words. Names in a result are already escaped.
import type { Progress } from "../../../platform/schema/options.ts";
import { causeOf, obstacleOf } from "../../../platform/schema/reasons.ts";
import type { PrepareRequest } from "../../../platform/schema/request.ts";
import type {
  CheckResult,
  EntryState,
  PrepareResult,
  SkipReason,
  UsageResult,
} from "../../../platform/schema/results.ts";
import { counted, duration, grouped, roughly, size } from "../../../platform/util/format.ts";

const mostShown = 10;

const reasons: Record<SkipReason, string> = {
  "root-matches": "the root already matches",
  "super-privileged": "spc_t needs no label",
  "context-mount": "the mount's context= option already gives it",
  unsupported: "this filesystem holds no labels",
};

function listed(lines: string[], total: number, most = mostShown): string[] {
  const shown = lines.slice(0, most).map((line) => `  ${line}`);
  return total > shown.length ? [...shown, `  and ${grouped(total - shown.length)} more`] : shown;
}

export function problems({
  failures = [],
  failed = 0,
  mountsSkipped = [],
}: PrepareResult | UsageResult): string[] {
  const failureLines = failures.map(({ path, op, code }) => `${path}: ${op} ${code}`);
  const mountLines = mountsSkipped.map((path) => `${path}: a mount or subvolume, left out`);
  return [...listed(failureLines, failed), ...listed(mountLines, mountLines.length)];
}

function partsOf(result: PrepareResult): { walked: string; skips: string[]; canForce: boolean } {
  const asked = (["ownership", "label"] as const).filter((name) => result[name]);
  const withReason = (reason?: string): string =>
    asked.filter((name) => result[name]?.reason === reason).join(" and ");
  const skips = Object.entries(reasons)
    .filter(([reason]) => withReason(reason))
    .map(([reason, words]) => `${withReason(reason)} (${words})`);
  return { walked: withReason(undefined), skips, canForce: withReason("root-matches") !== "" };
}

type Asked = Pick<PrepareRequest, "group" | "modes">;

/** kubelet's modes would widen a database's 0700 directory, and the database would then refuse to start. */
function howToForce({ group, modes = group === undefined ? "keep" : "kubelet" }: Asked): string {
  return modes.startsWith("kubelet")
    ? "\nTo go through every entry, add --policy always --modes keep-private."
    : "\nTo go through every entry, add --policy always.";
}

export function describeShare({ shareDone, secondsLeft }: Partial<Progress>): string | undefined {
  if (shareDone === undefined) return undefined;
  const left = secondsLeft === undefined ? "" : `, about ${roughly(Math.max(secondsLeft, 1))} left`;
  return `${Math.floor(shareDone * 100)}% done${left}`;
}

/** What was done, and why. */
export function describeStrategy(result: PrepareResult): string | undefined {
  const { state, strategy } = result;
  const way = strategy === "walked" && state === "running" ? "walking" : strategy;
  const cause = causeOf(result);
  return way && [cause ? `${way}, as ${cause}` : way, obstacleOf(result)].filter(Boolean).join("; ");
}

export const warningLines = ({ warnings }: PrepareResult): string[] =>
  listed(
    warnings.map((warning) => `warning: ${warning}`),
    warnings.length,
  );

export function describePrepare(result: PrepareResult, asked: Asked = {}): string {
  const { path, state, scanned, changed, vanished, failed, seconds, cause } = result;
  const { walked, skips, canForce } = partsOf(result);
  const skipped = `skipped ${skips.join(" and ")}.${canForce ? howToForce(asked) : ""}`;
  if (state === "skipped") return `${path}: ${skipped}`;

  const gone = vanished > 0 ? `, ${grouped(vanished)} vanished` : "";
  const work = `changed ${grouped(changed)} of ${counted(scanned, "entry", "entries")}${gone} in ${duration(seconds)}`;
  const lines: string[] = [];
  if (state === "done") lines.push(`${path}: ${walked || "project"} done; ${work}.`);
  else if (state === "failed")
    lines.push(`${path}: ${counted(failed, "failure")}; ${work}.`, `Cause: ${cause}.`);
  else lines.push(`${path}: ${state}${cause ? ` (${cause})` : ""}; ${work}. Run it again to finish.`);
  if (skips.length > 0) lines.push(`It ${skipped}`);
  else if (result.whyNotFaster) lines.push(`It was ${describeStrategy(result)}.`);
  return [...lines, ...problems(result), ...warningLines(result)].join("\n");
}

function describeDifference({ path, have, want }: CheckResult["differences"][0]): string {
  const fields = Object.keys(want) as (keyof EntryState)[];
  return `${path}: ${fields.map((field) => `${field} ${have[field] ?? "none"}, want ${want[field]}`).join("; ")}`;
}

export function describeCheck(result: CheckResult, asked: Asked): string {
  const { path, state, scanned, differing, differences } = result;
  const { walked, skips, canForce } = partsOf(result);
  const entries = counted(scanned, "entry", "entries");
  const found = differing > 0 ? `${grouped(differing)} of ${entries} differ` : `none of ${entries} differs`;
  const kinds = Object.entries(result.differingBy ?? {}).flatMap(([kind, count]) =>
    count > 0 ? `${grouped(count)} in ${kind}` : [],
  );
  const steps = [walked && `apply ${walked}`, skips.length > 0 && `skip ${skips.join(" and ")}`].filter(
    Boolean,
  );
  return [
    `${path}: ${found}${state === "done" ? "" : `, but the check is incomplete (${result.cause ?? state})`}.`,
    ...listed(differences.map(describeDifference), differing, differences.length),
    ...problems(result),
    ...warningLines(result),
    ...(kinds.length > 0 ? [`By kind: ${kinds.join(", ")}.`] : []),
    `prepare would ${steps.join(", and ")}.${canForce && differing > 0 ? howToForce(asked) : ""}`,
  ].join("\n");
}

export function describeDryRun(result: CheckResult, asked: Asked): string {
  const report = result.state === "skipped" ? describePrepare(result, asked) : describeCheck(result, asked);
  return `${report}\nThis was a dry run: nothing was changed.`;
}

const figure = ({ bytes, inodes }: { bytes: number; inodes: number }): string =>
  `${size(bytes)} (${counted(bytes, "byte")}), ${counted(inodes, "inode")}`;

export function describeUsage(result: UsageResult): string {
  const { path, method, projectId, limitBytes, limitInodes, compare, failed } = result;
  const notes = [
    `by ${method}`,
    projectId !== undefined && `project ${projectId}`,
    limitBytes !== undefined && `limit ${size(limitBytes)}`,
    limitInodes !== undefined && `limit ${counted(limitInodes, "inode")}`,
    failed !== undefined && `too low, as ${counted(failed, "entry", "entries")} could not be read`,
  ].filter(Boolean);
  const comparison = compare
    ? [`  quota: ${figure(compare.quota)}`, `  walk:  ${figure(compare.walk)}`, compare.explanation]
    : [];
  return [`${path}: ${figure(result)}; ${notes.join(", ")}.`, ...comparison, ...problems(result)].join("\n");
}
