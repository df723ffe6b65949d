// The last release, built from this repository's history.
import { spawnSync } from "node:child_process";
import { join } from "node:path";
import { cached } from "../guest/cache.ts";
import type { Need } from "../support/needs.ts";
import { projectRoot } from "../support/run.ts";

const commit = "b386aa8";
export const releasedVersion = "0.1.0";

export const hasHistory: Need = () =>
  spawnSync("git", ["-C", projectRoot, "cat-file", "-e", commit]).status === 0
    ? undefined
    : `needs the commit ${commit}, which this clone lacks`;

/** Its checkout, with dist/, the addon and node_modules/, and the .deb and the tarball in release/. */
export const releasedCheckout = (): Promise<string> =>
  cached("released", join(import.meta.dirname, "recipes/released.sh"), [], [commit]);
