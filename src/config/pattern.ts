import { namesOf } from "../tree/paths.ts";

/** Whether `name` fits a glob whose only wildcard is `*`. Linear, where a regular expression could backtrack. */
export function matchesName(glob: string, name: string): boolean {
  if (glob === "*") return true;
  const [first = "", ...middle] = glob.split("*");
  const last = middle.pop();
  if (last === undefined) return name === first;
  if (!name.startsWith(first)) return false;
  let at = first.length;
  for (const piece of middle) {
    const found = name.indexOf(piece, at);
    if (found < 0) return false;
    at = found + piece.length;
  }
  return name.length - last.length >= at && name.endsWith(last);
}

/** Splits a pattern before its first name with a wildcard. */
export function splitPattern(pattern: string): { fixedPrefix: string; globs: string[] } {
  const names = namesOf(pattern);
  const firstGlob = names.findIndex((name) => name.includes("*"));
  const fixed = firstGlob < 0 ? names.length : firstGlob;
  return { fixedPrefix: `/${names.slice(0, fixed).join("/")}`, globs: names.slice(fixed) };
}
