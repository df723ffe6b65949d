// What every installed form of volready is checked for.
import { expect } from "vitest";
import { notPreparedFor } from "../support/oracle.ts";
import type { Scratch } from "../support/scratch.ts";
import { bash } from "./release.ts";

export const group = process.getuid?.() === 0 ? 2000 : Number(process.getgid?.());

export async function newTree(scratch: Scratch): Promise<string> {
  const tree = scratch.dir();
  await bash(tree, "mkdir -m 700 sub; install -m 400 /dev/null sub/key; ln -s sub link");
  expect(notPreparedFor(tree, group)).not.toEqual([]);
  return tree;
}

export async function expectMainJob(scratch: Scratch, volready: string, flags = ""): Promise<void> {
  const tree = await newTree(scratch);
  const prepare = `${volready} prepare ${tree} --group ${group} --json ${flags || `--state-dir ${scratch.dir()}`}`;
  expect(JSON.parse(await bash("/", prepare))).toMatchObject({ state: "done", scanned: 4 });
  expect(notPreparedFor(tree, group)).toEqual([]);
  expect(JSON.parse(await bash("/", prepare))).toMatchObject({ state: "skipped" });
}

/** Each ELF file below `directory`, with what it asks of the loader. */
export async function binariesIn(directory: string) {
  const files = await bash(directory, "grep -rlzaP '\\A\\x7fELF' . | LC_ALL=C sort");
  return Promise.all(
    files
      .trim()
      .split("\n")
      .map(async (file) => {
        const text = await bash(directory, `readelf --wide --file-header --dynamic --version-info ${file}`);
        const all = (pattern: RegExp) => [...text.matchAll(pattern)].map((match) => match[1]);
        return {
          file,
          machine: all(/Machine:\s+(.*)/g)[0],
          glibcMinor: Math.max(0, ...all(/Name: GLIBC_2\.(\d+)/g).map(Number)),
          searched: all(/Library r(?:un)?path: \[(.*)\]/g).flatMap((path) => path.split(":")),
        };
      }),
  );
}
