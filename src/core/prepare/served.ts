// Under `modes: needed` a walk may leave the root as it was, so the root cannot show that the tree was walked. One
// file in `served/` of the state directory does. Losing it only costs a walk, so it is not synced.
import { stat, utimes } from "node:fs/promises";
import { join } from "node:path";
import type { Root } from "../../platform/tree/root.ts";
import { fileFor, filesIn, readJson, removeJson, writeJson } from "../../platform/util/state-files.ts";

/** The last walk that saw every entry. */
export interface Served {
  group: number;
  /** The groups of other pods, whose entries it left alone. */
  keptGroups: number[];
  /** Present if it left the root as it was: all that this depended on. */
  keptRoot?: string;
}

/** Nothing tells when a volume is deleted, so a file goes when no pod has used it for this long. */
const lifetimeMs = 180 * 24 * 3600 * 1000;

/** A file that is damaged, or of a later version, counts as none. */
export async function readServed(root: Root, stateDir: string): Promise<Served | undefined> {
  const file = fileFor(join(stateDir, "served"), root.durableKey());
  try {
    const { version, group, keptGroups, keptRoot } = await readJson(file);
    await utimes(file, new Date(), new Date());
    return version === 1 ? { group, keptGroups: [...keptGroups], keptRoot } : undefined;
  } catch {
    return undefined;
  }
}

export async function writeServed(root: Root, stateDir: string, served: Served): Promise<void> {
  const directory = join(stateDir, "served");
  const file = fileFor(directory, root.durableKey());
  if (served.keptRoot === undefined && served.keptGroups.length === 0) return removeJson(file);
  await writeJson(file, { version: 1, ...served });
  for (const other of await filesIn(directory)) {
    if ((await stat(other)).mtimeMs < Date.now() - lifetimeMs) await removeJson(other);
  }
}
