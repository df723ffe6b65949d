import { Refusal } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import { matchesName, namesOf, splitPattern } from "../../platform/util/paths.ts";

export interface AllowedPaths {
  /** Throws a `Refusal` unless `path` lies at or below a match. Only `trustedPrefix` may hold symlinks. */
  admit(path: string): { trustedPrefix: string };
}

/** Judges by spelling alone, so a refused path is never touched. Opening the root enforces the rest. */
export function allowPaths(patterns: readonly string[]): AllowedPaths {
  const rules = patterns
    .map((pattern) => ({ globs: namesOf(pattern), trustedPrefix: splitPattern(pattern).fixedPrefix }))
    // The operator vouched for each fixed prefix, so of several matches the longest one counts.
    .sort((a, b) => b.trustedPrefix.length - a.trustedPrefix.length);
  const allowed = patterns.map(quote).join(", ") || "it is empty";

  return {
    admit(path: string): { trustedPrefix: string } {
      if (!path.startsWith("/")) {
        throw new Refusal("invalid-request", `path: ${quote(path)} must be absolute`);
      }
      const names = namesOf(path);
      if (names.includes("..")) {
        throw new Refusal("forbidden-path", `${quote(path)} holds ".."`, {
          path,
          remedy: "spell the path without it",
        });
      }
      const rule = rules.find(
        ({ globs }) =>
          globs.length <= names.length && globs.every((glob, at) => matchesName(glob, names[at] ?? "")),
      );
      if (rule) return { trustedPrefix: rule.trustedPrefix };
      throw new Refusal("forbidden-path", `${quote(path)} is outside allowedPaths (${allowed})`, {
        path,
        remedy: "add a pattern for it to the daemon's config",
      });
    },
  };
}
