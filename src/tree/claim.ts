// One writer a tree, across processes. Writers claim first and look for rivals after, so two cannot both miss
// each other. native/sys/filesystem.h says what a claim is.
import { messageOf, Refusal } from "../errors.ts";
import { quote } from "../escape.ts";
import { engine } from "../native/engine.ts";
import type { Root } from "./root.ts";
import { isSystemDirectory } from "./system-dirs.ts";

const attempts = 4;

/** No job has a system directory as its root, so a claim there is some local user's mischief. */
function rivalOf(root: Root): string | undefined {
  return root.facts.rivals.find((path) => !isSystemDirectory(path, root.mounts));
}

export function refuseRivals(root: Root): void {
  const rival = rivalOf(root);
  if (rival === undefined) return;
  const where = quote(Buffer.from(rival, "latin1"));
  throw new Refusal("conflict", `another job is writing at or below ${where}; try again when it has ended`);
}

/** Holds the tree until the root is closed, and refreshes the root's facts. */
export async function claimTree(root: Root): Promise<void> {
  const [widest] = root.spellings;
  const widestPath = widest === undefined ? root.facts.realPath : Buffer.from(widest, "latin1");
  for (let attempt = 1; ; attempt++) {
    try {
      root.facts = await engine().claimRoot(root.handle, widestPath);
      if (rivalOf(root) === undefined) return;
      await engine().dropClaim(root.handle);
    } catch (error) {
      throw new Refusal("unavailable", `cannot claim ${quote(root.path)}: ${messageOf(error)}; try again`);
    }
    if (attempt === attempts) return refuseRivals(root);
    // Two that claimed at the same moment have both let go.
    await new Promise((resume) => setTimeout(resume, Math.random() * 10 * attempt));
  }
}
