// One writer a tree, across processes. Each writer locks first and looks for others after, so two cannot both
// miss each other. native/sys/mounts/filesystem.h describes the locks.

import { engine } from "../native/engine.ts";
import { messageOf, Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import type { Root } from "./root.ts";
import { isSystemDirectory, locateSystemDirectories, refuseSystemDirectory } from "./system-dirs.ts";

const attempts = 4;

/** No job has a system directory as its root, so a lock there is some local user's mischief. */
function otherWriterOf(root: Root): string | undefined {
  return root.facts.otherWriters.find((path) => !isSystemDirectory(path));
}

export function refuseOtherWriters(root: Root): void {
  const other = otherWriterOf(root);
  if (other === undefined) return;
  const where = quote(Buffer.from(other, "latin1"));
  throw new Refusal("conflict", `another job is writing at or below ${where}`, {
    remedy: "try again when it has ended",
  });
}

/** Holds the tree until the root is closed, and refreshes the root's facts from a new reading of all mounts. */
export async function lockTree(root: Root): Promise<void> {
  for (let attempt = 1; ; attempt++) {
    try {
      await locateSystemDirectories();
      root.facts = await engine().lockRoot(root.handle);
      if (otherWriterOf(root) === undefined) break;
      await engine().unlockRoot(root.handle);
    } catch (error) {
      throw new Refusal("unavailable", `cannot lock ${quote(root.path)}: ${messageOf(error)}`, {
        path: root.path,
        remedy: "try again",
      });
    }
    if (attempt === attempts) return refuseOtherWriters(root);
    // Two that locked at the same moment have both let go.
    await new Promise((resume) => setTimeout(resume, Math.random() * 10 * attempt));
  }
  // A skip may rest on mounts and symlinks as they last were. A write may not.
  refuseSystemDirectory(root);
}
