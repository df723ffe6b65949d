// Under `modes: needed` a walk may leave the root as it was, so the root cannot show that the tree was walked. One
// file in `served/` of the state directory does. Losing it only costs a walk, so it is not synced.
import { join } from "node:path";
import type { Root } from "../../platform/tree/root.ts";
import { fileFor } from "./mark-record.ts";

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

// Imported on use, since the CLI never needs it.
const loadFs = () => import("node:fs/promises");

/** A file that is damaged, or of a later version, counts as none. */
export async function readServed(root: Root, stateDir: string): Promise<Served | undefined> {
  const fs = await loadFs();
  const file = await fileFor(join(stateDir, "served"), root.durableKey());
  try {
    const { version, group, keptGroups, keptRoot } = JSON.parse(await fs.readFile(file, "utf8"));
    await fs.utimes(file, new Date(), new Date());
    return version === 1 ? { group, keptGroups: [...keptGroups], keptRoot } : undefined;
  } catch {
    return undefined;
  }
}

export async function writeServed(root: Root, stateDir: string, served: Served): Promise<void> {
  const fs = await loadFs();
  const directory = join(stateDir, "served");
  const file = await fileFor(directory, root.durableKey());
  if (served.keptRoot === undefined && served.keptGroups.length === 0) return fs.rm(file, { force: true });
  await fs.mkdir(directory, { recursive: true, mode: 0o700 });
  await fs.writeFile(file, `${JSON.stringify({ version: 1, ...served })}\n`, { mode: 0o600 });
  for (const name of await fs.readdir(directory)) {
    const other = join(directory, name);
    if ((await fs.stat(other)).mtimeMs < Date.now() - lifetimeMs) await fs.rm(other, { force: true });
  }
}
