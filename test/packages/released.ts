// The earlier releases, built from this repository's history.
import { spawnSync } from "node:child_process";
import { join } from "node:path";
import { cached } from "../guest/cache.ts";
import type { Need } from "../support/needs.ts";
import { projectRoot } from "../support/run.ts";

/** The version of each released commit. */
export const releases = { b386aa8: "0.1.0", a327e90: "0.2.0", "2791717": "0.3.0" } as const;
export type ReleasedCommit = keyof typeof releases;
export const releasedCommits = Object.keys(releases) as ReleasedCommit[];
export const lastRelease: ReleasedCommit = "2791717";

export const hasHistory: Need = () => {
  const missing = releasedCommits.find(
    (commit) => spawnSync("git", ["-C", projectRoot, "cat-file", "-e", commit]).status !== 0,
  );
  return missing && `needs the commit ${missing}, which this clone lacks`;
};

const recipe = (name: string): string => join(import.meta.dirname, "recipes", `${name}.sh`);

/** That commit's checkout, with dist/, the addon and node_modules/. */
export const releasedBuild = (commit: ReleasedCommit): Promise<string> =>
  cached(`released-${commit}`, recipe("released"), [], [commit]);

/** A directory that holds one package of that commit, made by its own scripts. */
export const releasedPackage = async (
  commit: ReleasedCommit,
  format: "deb" | "rpm" | "tarball" | "image",
): Promise<string> =>
  cached(
    `released-${commit}-${format}`,
    recipe("released-package"),
    [],
    [await releasedBuild(commit), format],
  );
