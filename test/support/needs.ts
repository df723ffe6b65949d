// A suite that cannot run here is skipped with its reason; with CI=true it fails instead.
//
//   describeWith([root, disk("xfs"), program("getfattr")], "labels", () => {
//     const scratch = useScratch();
//     it("…", () => { const tree = scratch().dir(); … });
//   });
import { spawnSync } from "node:child_process";
import { existsSync } from "node:fs";
import { afterAll, describe, it } from "vitest";
import { type DiskType, mountDisk, mountTmpfs } from "./mounts.ts";
import { Scratch } from "./scratch.ts";

/** Gives the reason why a test cannot run here, or nothing if it can. */
export type Need = () => string | undefined;

const firstUnmet = (needs: Need[]): string | undefined =>
  needs.reduce<string | undefined>((reason, need) => reason ?? need(), undefined);

export const root: Need = () => (process.getuid?.() === 0 ? undefined : "needs root");

export const program =
  (...names: string[]): Need =>
  () => {
    const missing = names.find((name) => spawnSync("sh", ["-c", 'command -v "$0"', name]).status !== 0);
    return missing && `needs the program ${missing}`;
  };

const tried = new Map<string, string | undefined>();

/** Root in a container may still be unable to mount, and only trying tells. */
function tryMount(what: string, mount: (scratch: Scratch) => unknown): string | undefined {
  if (!tried.has(what)) {
    const scratch = new Scratch();
    try {
      mount(scratch);
      tried.set(what, undefined);
    } catch (error) {
      tried.set(what, `cannot mount ${what}: ${String(error).trim().split("\n").pop()}`);
    }
    void scratch.dispose();
  }
  return tried.get(what);
}

export const mounts: Need = () => root() ?? tryMount("tmpfs", mountTmpfs);

export const disk =
  (type: DiskType): Need =>
  () =>
    firstUnmet([root, program(`mkfs.${type}`)]) ?? tryMount(type, (scratch) => mountDisk(scratch, type));

export const fuse: Need = () =>
  firstUnmet([mounts, program("g++")]) ?? (existsSync("/dev/fuse") ? undefined : "needs /dev/fuse");

export function describeWith(needs: Need[], name: string, body: () => void): void {
  const reason = firstUnmet(needs);
  if (reason === undefined) {
    describe(name, body);
  } else if (process.env.CI === "true") {
    it(name, () => {
      throw new Error(`cannot run, and CI allows no skip: ${reason}`);
    });
  } else {
    it(`${name} (${reason})`, (context) => context.skip(reason));
  }
}

/** A scratch directory for the enclosing suite, made at first use and removed after its last test. */
export function useScratch(): () => Scratch {
  let scratch: Scratch | undefined;
  afterAll(() => scratch?.dispose(), 300_000);
  return () => {
    scratch ??= new Scratch();
    return scratch;
  };
}
