// The programs that volready is timed against, as command lines.
import { spawnSync } from "node:child_process";
import { existsSync, mkdirSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import { projectRoot, run } from "../../test/support/run.ts";

const cache = join(process.env.XDG_CACHE_HOME || join(homedir(), ".cache"), "volready");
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
  const [today, floor] = [join(directory, "today"), join(directory, "floor")];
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
  run("g++", "-std=gnu++20", "-O2", "-pthread", "-o", floor, join(sources, "floor.cc"));
  const cli = [process.execPath, join(projectRoot, "dist/cli.cjs")];
  const volready = (...args: string[]): string[] => [
    ...cli,
    ...args,
    "--state-dir",
    join(directory, "state"),
  ];
  return { volready, today, floor, dua: findDua() };
}
