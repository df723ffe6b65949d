import { peekAddon } from "../native/peek.ts";
import type { Root } from "../tree/root.ts";
import { quote } from "../util/escape.ts";
import type { ResultBuilder } from "./result.ts";

/** A mistyped exclude protects nothing, and the walk would not show that. */
export async function warnOfIdleExcludes(
  root: Root,
  exclude: string[],
  result: ResultBuilder,
): Promise<void> {
  if (exclude.length === 0) return;
  for (const path of await peekAddon().absentPaths(root.handle, exclude)) {
    const hint = /[*?[]/.test(path.toString())
      ? "it takes no wildcards"
      : "it is a path from the root, not a name";
    result.warn(`exclude ${quote(path)} matches nothing; ${hint}`);
  }
}
