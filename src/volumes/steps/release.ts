// Releasing, in the order that makes a crash harmless: record, limits, root, tree, shared files, record.
// The caller holds the volume's `work`.

import { quotaAddon } from "../../native/quota.ts";
import { markFor } from "../../quota/mark.ts";
import type { Caller } from "../../schema/jobs.ts";
import type { UntrackResult } from "../../schema/volumes.ts";
import { withRoot } from "../../tree/root.ts";
import { escapeName } from "../../util/escape.ts";
import type { Context } from "../context.ts";
import { locate, withRecordedRoot } from "../store/place.ts";
import type { Tracked } from "../store/tracked.ts";
import { daemonCaller, passUntilSettled, whyUnsettled } from "./passes.ts";

const mostVanished = 10_000;

export async function release(context: Context, volume: Tracked, caller: Caller): Promise<UntrackResult> {
  const { project } = volume.entry;
  const result = { path: escapeName(volume.path), projectId: project?.id, warnings: [] as string[] };
  if (project && context.store.has(volume)) {
    await context.store.updateProject(volume, { phase: "releasing" });
    volume.measureBy(undefined);
    const found = await locate(volume.entry);
    if (found.is === "unmounted") {
      await unlist(context, volume);
      result.warnings.push(
        "its filesystem is not mounted, so its limits and project IDs will be cleared when it returns; " +
          "untrack it again to forget it now",
      );
      return { ...result, state: "releasing" };
    }
    if (found.is === "gone") await clearLimitsOfGone(volume, found.mountPoint, project.id);
    else result.warnings.push(...(await untag(context, volume, found.path, caller)));
  }
  await forget(context, volume);
  return { ...result, state: "released" };
}

/** Releases a volume if its directory no longer exists. */
export async function releaseVanished(context: Context, volume: Tracked): Promise<void> {
  const { vanished, store } = context;
  if (!store.has(volume) || (await locate(volume.entry)).is !== "gone") return;
  for (const path of volume.entry.paths) vanished.add(path);
  for (const path of vanished) {
    if (vanished.size <= mostVanished) break;
    vanished.delete(path);
  }
  await release(context, volume, daemonCaller);
}

function clearLimitsOfGone({ entry }: Tracked, mountPoint: string, id: number): Promise<void> {
  return withRoot(mountPoint, async (root) => {
    const { filesystem, quota } = await quotaAddon().projectFacts(root.handle);
    if (filesystem !== entry.place.filesystem) throw new Error("its filesystem was just unmounted");
    if (quota.counting) await quotaAddon().setLimits(root.handle, id, 0, 0);
  });
}

/** Takes the project's limits and IDs off the tree. Returns warnings. */
export async function untag(
  context: Context,
  volume: Tracked,
  path: string,
  caller: Caller,
): Promise<string[]> {
  const { project, place } = volume.entry;
  if (!project) return [];
  const addon = quotaAddon();
  const ids = project.replaces ? [project.id, project.replaces] : [project.id];
  const realPath = await withRecordedRoot(path, place, async (root, facts) => {
    if (root.facts.readOnly) return undefined;
    if (facts.quota.counting) await addon.setLimits(root.handle, project.id, 0, 0);
    // The root goes first, so that nobody reads the quota of a tree that is half untagged.
    if (ids.includes(facts.projectId)) await addon.clearRootProject(root.handle);
    // Removing the mark at the end, and syncing that, commits the journal and all the walk's changes in it.
    // A full disk has no room for a mark, and is the very place where untracking must work.
    await addon.setProjectMark(root.handle, markFor(project.id)).catch(() => {});
    return root.facts.realPath.toString();
  });
  if (!realPath) return ["the mount is read-only, so the tree keeps its project ID and its limits"];

  const warnings: string[] = [];
  for (const replaces of ids) {
    const passes = { realPath, project: { id: 0, replaces }, caller, allowOutsideLinks: true };
    const trouble = whyUnsettled((await passUntilSettled(context, volume, passes)).last);
    if (trouble)
      warnings.push(`some entries keep project ID ${replaces}, which is not reused meanwhile: ${trouble}`);
  }
  await withRecordedRoot(path, place, (root) => addon.setProjectMark(root.handle, undefined));
  return warnings;
}

/** Takes the volume out of the shared files and off the record. The tree is not touched. */
export async function forget(context: Context, volume: Tracked): Promise<void> {
  const { store, walker, log } = context;
  if (!store.has(volume)) return;
  if (volume.entry.project) {
    await store.updateProject(volume, { phase: "releasing" });
    await unlist(context, volume);
  }
  await store.remove(volume);
  await walker.abandon(volume);
  log.info({ path: escapeName(volume.path), projectId: volume.entry.project?.id }, "volume released");
}

async function unlist({ files }: Context, { entry }: Tracked): Promise<void> {
  if (entry.project) files.retire(entry.project.id, entry.paths[0]);
  await files.sync();
}
