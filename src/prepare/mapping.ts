// The note of the last ID mapping that a pod started with, in the xattr `trusted.volready.mapping` of the root.
// A mapping leaves the root's group as it was, so the note stands in for what kubelet would have put there.
// Version 1 is the groups, on disk and shown, and then any users: `v1:2000>3000` or `v1:2000>3000,999>1000`.
import type { ProxyEntry } from "../config/csi.ts";
import { startsAddon } from "../native/starts.ts";
import type { IdMapping } from "../schema/results.ts";
import { readMounts } from "../tree/mountinfo.ts";
import type { Root } from "../tree/root.ts";
import { errnoOf, explanationOf, Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { isAtOrBelow, splitPattern } from "../util/paths.ts";

export function formatMapping({ group, owner }: IdMapping): string {
  return `v1:${[group, owner].flatMap((swap) => (swap ? `${swap.onDisk}>${swap.shown}` : []))}`;
}

/** A note that is damaged, or from before the root got a third group, counts as none. */
export function lastMappingOf({ facts }: Root): IdMapping | undefined {
  const match = /^v1:(\d{1,10})>(\d{1,10})(?:,(\d{1,10})>(\d{1,10}))?$/.exec(facts.lastMapping ?? "");
  const swapAt = (at: number): IdMapping["group"] => ({
    onDisk: Number(match?.[at]),
    shown: Number(match?.[at + 1]),
  });
  const group = swapAt(1);
  if (facts.gid !== group.onDisk && facts.gid !== group.shown) return undefined;
  return { group, ...(match?.[3] && { owner: swapAt(3) }) };
}

export const mapsMounts = (entry: ProxyEntry): boolean =>
  [entry, ...entry.rules].some(({ idmap = "off" }) => idmap !== "off");

/** Why this process cannot map the mounts below these path patterns, if it cannot. Changes nothing. */
export async function whyMountsCannotBeMapped(patterns: readonly string[]): Promise<Refusal | undefined> {
  const remedy = "install the drop-in idmap.conf, or set the chart's fastStarts; see docs/fast-starts.md";
  try {
    await startsAddon().probeMapping();
  } catch (error) {
    const isOld = errnoOf(error) === "ENOSYS";
    return new Refusal("unsupported", `mounts cannot be mapped (${explanationOf(error)})`, {
      remedy: isOld ? "use Linux 5.12 or later" : remedy,
    });
  }
  // A mount that only receives propagation would be replaced for this process alone, and not for the pod.
  const mounts = readMounts();
  for (const { fixedPrefix } of patterns.map(splitPattern)) {
    const above = mounts.filter(({ mountPoint }) => isAtOrBelow(fixedPrefix, mountPoint));
    if (above.sort((a, b) => a.mountPoint.length - b.mountPoint.length).at(-1)?.isSlave) {
      return new Refusal(
        "unsupported",
        `mounts that this process makes below ${quote(fixedPrefix)} would not reach kubelet`,
        { remedy },
      );
    }
  }
  return undefined;
}
