// The two ways off the record: `untrack`, which cleans the tree, and `detach`, which only lets go of a path.

import { describeDirectories } from "../native/quota.ts";
import type { UntrackResult } from "../schema/volumes.ts";
import { Refusal } from "../util/errors.ts";
import { escapeName, quote } from "../util/escape.ts";
import type { Context } from "./context.ts";
import { abandonPasses } from "./steps/passes.ts";
import { forget, release } from "./steps/release.ts";
import { noteFailure } from "./steps/tagging.ts";
import { isAt } from "./store/place.ts";
import type { Tracked } from "./store/tracked.ts";
import type { Asker } from "./types.ts";

export async function untrack(context: Context, path: string, { caller }: Asker): Promise<UntrackResult> {
  const volume = await recordedAt(context, path);
  if (!volume) {
    if (context.vanished.delete(path)) return { path: escapeName(path), state: "released", warnings: [] };
    throw new Refusal("not-found", `${quote(path)} is not tracked`, {
      path,
      remedy: "`volready volumes` lists what is",
    });
  }
  const askedBefore = volume.state === "releasing";
  if (volume.state === "tagging") await abandonPasses(context, volume);
  return volume.work.run(async () => {
    const result = await release(context, volume, caller).catch((error: unknown) => {
      if (volume.state === "releasing") noteFailure(context, volume, "release", error);
      throw error;
    });
    if (result.state === "releasing" && askedBefore) {
      await forget(context, volume);
      return {
        ...result,
        state: "released",
        warnings: ["its filesystem keeps the project's IDs and limits"],
      };
    }
    if (volume.entry.source === "discover" && volume.seen) {
      result.warnings.push("it will be tracked again for as long as it matches `discover`");
    }
    return result;
  });
}

/** By its path, or else by its inode, so that any spelling serves. */
async function recordedAt({ store }: Context, path: string): Promise<Tracked | undefined> {
  const named = store.at(path);
  if (named.length > 0) return named.find((volume) => volume.seen) ?? named[0];
  const [directory] = await describeDirectories([path]);
  return store
    .all()
    .find(
      ({ entry: { place }, seen }) =>
        place.inode && isAt(place, directory) && seen?.directory.device === directory.device,
    );
}

export async function detach(context: Context, path: string): Promise<void> {
  const { store, walker } = context;
  for (const volume of store.at(path)) {
    const wasWriting = volume.writing?.path === path;
    if (wasWriting) await abandonPasses(context, volume);
    if (wasWriting || !volume.writing) await volume.work.idle();
    // Out of sight, it gets no new walk.
    if (volume.seen?.path === path) volume.lostSight();
    await walker.abandon(volume, path);

    const isLast = volume.entry.paths.length === 1;
    const leave = isLast
      ? () => volume.entry.source === "csi" && volume.work.run(() => forget(context, volume))
      : () =>
          store.update(volume, (entry) => {
            const [first, ...rest] = entry.paths.filter((each) => each !== path);
            return first ? { ...entry, paths: [first, ...rest] } : entry;
          });
    try {
      await leave();
    } catch (error) {
      // A full state directory must not keep a pod from ending.
      noteFailure(context, volume, "release", error);
    }
  }
}
