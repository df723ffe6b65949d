// The tree is prepared for another group, so its mount is replaced by one that swaps the two. The IDs on disk
// stay, and the old pod and the new one can both write.
import { labelsAgree } from "../../host/selinux.ts";
import { startsAddon } from "../../native/starts.ts";
import type { IdMapping, WhyNotFaster } from "../../schema/results.ts";
import { explanationOf, Refusal } from "../../util/errors.ts";
import { quote } from "../../util/escape.ts";
import { missingModeBits, ownershipParts } from "../decide.ts";
import { formatMapping, lastMappingOf } from "../mapping.ts";
import type { Preparation } from "../preparation.ts";
import type { Strategy } from "./strategy.ts";

/** The share of a sample, root's entries aside, that one user must own to count as the previous pod's. */
const clearMajority = 0.9;

function obstacle({
  root,
  desired,
  options: { start },
  decisions,
  mark,
  course,
}: Preparation): WhyNotFaster | undefined {
  const { facts } = root;
  if (course.whyNotFaster === "mapping-failed") return "mapping-failed";
  if (!start || start.idmap === "off") return "idmap-off";
  if (start.idmapUnavailable) return "idmap-unavailable";
  // The runtime maps such a pod's volumes itself, and a mount cannot be mapped twice.
  if (start.inUserNamespace) return "user-namespace";
  if (facts.gid === 0 || desired.group === 0) return "id-zero";

  const status = mark.unfinished([
    ...ownershipParts(desired),
    ...(decisions.label === "walk" ? (["label"] as const) : []),
  ])?.status;
  if (status === "interrupted" || status === "leftovers") return status;
  // The note vouches for a root whose mode the driver has reset.
  if (missingModeBits(root, desired) !== 0 && lastMappingOf(root)?.group.onDisk !== facts.gid)
    return "root-unprepared";
  if (decisions.label === "walk" && !labelsAgree(facts.label, desired.label ?? "")) return "needs-relabel";
  const canSwapOwner = start.idmap === "group-and-owner" && facts.uid !== 0 && desired.owner !== 0;
  if ((desired.owner ?? facts.uid) !== facts.uid && !canSwapOwner) return "needs-owner";
  if (!facts.isMountRoot || !facts.isDirectory || root.hasMountsBelow) return "not-a-mount";
  return undefined;
}

async function previousUser({ root, desired }: Preparation, user: number): Promise<number | undefined> {
  if (desired.owner !== undefined) return root.facts.uid;
  const last = lastMappingOf(root)?.owner;
  if (last?.shown === user) return last.onDisk;
  const owners = (await startsAddon().sampleOwners(root.handle))
    .filter((uid) => uid !== 0)
    .sort((a, b) => a - b);
  const median = owners[owners.length >> 1];
  return owners.filter((uid) => uid === median).length >= owners.length * clearMajority ? median : undefined;
}

async function chooseMapping(preparation: Preparation): Promise<IdMapping> {
  const { root, desired, options } = preparation;
  const group = { onDisk: root.facts.gid, shown: desired.group ?? root.facts.gid };
  const shown =
    options.start?.idmap === "group-and-owner" ? (desired.owner ?? options.start.runAsUser) : undefined;
  const onDisk = shown && (await previousUser(preparation, shown));
  return shown && onDisk && onDisk !== shown ? { group, owner: { onDisk, shown } } : { group };
}

/** In the order that makes a crash harmless: the sweep is owed before the note lets later starts skip it. */
async function replaceMount(preparation: Preparation): Promise<IdMapping> {
  const { root, desired, mark, options, startedAt } = preparation;
  const mapping = await chooseMapping(preparation);
  const note = formatMapping(mapping);
  if (note !== root.facts.lastMapping && !options.start?.running) {
    // Storage that can hold no note cannot be mapped either, and must not be left marked for nothing.
    if (root.facts.markError !== undefined && root.facts.markError !== "ENODATA") {
      throw new Error(`the root cannot hold a note (${root.facts.markError})`);
    }
    const dueAt = startedAt + (options.start?.backgroundAfterSeconds ?? 0) * 1000;
    await mark.set(ownershipParts(desired), "sweep", Math.floor(Math.max(dueAt, Date.now())));
    await startsAddon().setLastMapping(root.handle, note);
  }
  await options.beforeRemount?.();
  await startsAddon().mapMount(root.handle, mapping);
  return mapping;
}

export const map: Strategy = {
  name: "mapped",
  writes: true,
  applies(preparation) {
    const { root, desired, options } = preparation;
    const regroups = desired.group !== undefined && desired.group !== root.facts.gid;
    return options.start !== undefined && regroups && (obstacle(preparation) ?? true);
  },
  async run(preparation) {
    const { root, course, result } = preparation;
    try {
      course.mapping = await replaceMount(preparation);
    } catch (error) {
      if ((error as { syscall?: string }).syscall === "remount") {
        const problem = `the mount at ${quote(root.path)} could not be put back (${explanationOf(error)})`;
        throw new Refusal("unavailable", problem, { path: root.path, remedy: "it must be published again" });
      }
      course.whyNotFaster = "mapping-failed";
      result.warn(`the mount could not be mapped, so the tree is walked: ${explanationOf(error)}`);
      await startsAddon()
        .setLastMapping(root.handle, root.facts.lastMapping)
        .catch(() => {});
    }
    return undefined;
  },
};
