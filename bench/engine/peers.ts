// The programs that volready is timed against, as command lines.
import { spawnSync } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, mkdirSync, readFileSync, renameSync } from "node:fs";
import { basename, join } from "node:path";
import { cacheDirectory as cache } from "../../test/guest/cache.ts";
import { projectRoot, run } from "../../test/support/run.ts";

const sources = join(projectRoot, "bench/peers");
const isOnPath = (program: string): boolean =>
  spawnSync("sh", ["-c", 'command -v "$0"', program]).status === 0;

export interface Peers {
  volready(...args: string[]): string[];
  today: string;
  floor: string;
  /** Absent where it is not installed and micromamba is not there to fetch it. */
  dua?: string;
}

/** Builds a C++ program below bench/, unless the cache has it, and returns its path. */
export function compile(file: string, ...flags: string[]): string {
  const source = join(projectRoot, "bench", file);
  const digest = createHash("sha256").update(readFileSync(source)).digest("hex").slice(0, 16);
  const program = join(cache, `bench-${basename(file, ".cc")}-${digest}`);
  if (!existsSync(program)) {
    mkdirSync(cache, { recursive: true });
    run("g++", "-std=gnu++20", "-O2", "-pthread", "-o", `${program}.partial`, source, ...flags);
    renameSync(`${program}.partial`, program);
  }
  return program;
}

function findDua(): string | undefined {
  if (isOnPath("dua")) return "dua";
  const dua = join(cache, "dua/bin/dua");
  if (!existsSync(dua) && isOnPath("micromamba")) {
    spawnSync("micromamba", ["create", "-qy", "-p", join(cache, "dua"), "-c", "conda-forge", "dua-cli"]);
  }
  return existsSync(dua) ? dua : undefined;
}

export function buildPeers(directory: string): Peers {
  mkdirSync(directory, { recursive: true });
  const today = join(directory, "today");
  // Debian ships the library's source in this GOPATH, so the build needs no network.
  run(
    "env",
    "GO111MODULE=off",
    "GOPATH=/usr/share/gocode",
    "go",
    "build",
    "-o",
    today,
    join(sources, "today.go"),
  );
  const cli = [process.execPath, join(projectRoot, "dist/cli.cjs")];
  const volready = (...args: string[]): string[] => [
    ...cli,
    ...args,
    "--state-dir",
    join(directory, "state"),
  ];
  return { volready, today, floor: compile("peers/floor.cc"), dua: findDua() };
}
