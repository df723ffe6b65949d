// One writer a tree, across processes. Each writer locks first and looks for others after, so two cannot both
// miss each other. native/sys/filesystem.h describes the locks.

import { engine } from "../native/engine.ts";
import { messageOf, Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import type { Root } from "./root.ts";
import { isSystemDirectory } from "./system-dirs.ts";

const attempts = 4;

/** No job has a system directory as its root, so a lock there is some local user's mischief. */
function otherWriterOf(root: Root): string | undefined {
  return root.facts.otherWriters.find((path) => !isSystemDirectory(path, root.mounts));
}

export function refuseOtherWriters(root: Root): void {
  const other = otherWriterOf(root);
  if (other === undefined) return;
  const where = quote(Buffer.from(other, "latin1"));
  throw new Refusal("conflict", `another job is writing at or below ${where}`, {
    remedy: "try again when it has ended",
  });
}

/** Holds the tree until the root is closed, and refreshes the root's facts. */
export async function lockTree(root: Root): Promise<void> {
  const [widest] = root.spellings;
  const widestPath = widest === undefined ? root.facts.realPath : Buffer.from(widest, "latin1");
  for (let attempt = 1; ; attempt++) {
    try {
      root.facts = await engine().lockRoot(root.handle, widestPath);
      if (otherWriterOf(root) === undefined) return;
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
}
