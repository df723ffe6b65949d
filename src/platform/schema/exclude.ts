import { namesOf } from "../util/paths.ts";

/** Why `path` names nothing that could be excluded from a tree. */
export function excludeProblem(path: string): string | undefined {
  const names = namesOf(path);
  if (path.startsWith("/") || names.includes("..")) {
    return 'may leave the tree; give a path relative to the root, without ".."';
  }
  return names.length === 0 ? "is the root itself; name something below it" : undefined;
}
