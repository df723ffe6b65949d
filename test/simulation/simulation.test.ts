// Seeded histories of one volume, played on the real workers and planner, and judged by a model of kubelet alone.
// VOLREADY_HISTORIES=n plays that many, and VOLREADY_SEED=n plays only that one.
import { execFile } from "node:child_process";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import { build } from "esbuild";
import { describe, expect, it } from "vitest";
import { projectRoot, sized } from "../support/run.ts";
import { oldFaults } from "./old-faults.ts";

const onlySeed = process.env.VOLREADY_SEED;
const count = onlySeed ? 1 : Number(process.env.VOLREADY_HISTORIES ?? sized(100_000, 1_000_000));

/** Bundles search.ts, with a fault put into the product's source if one is given. */
async function searcher(name: string, fault?: (typeof oldFaults)[number]) {
  const outfile = join(projectRoot, "node_modules/.cache/simulation", `${name}.mjs`);
  const withFault = async ({ path }) => {
    const source = await readFile(path, "utf8");
    expect(source.split(fault.right), `${fault.file} has the code to replace`).toHaveLength(2);
    return { contents: source.replace(fault.right, fault.wrong), loader: "ts" };
  };
  await build({
    entryPoints: [join(projectRoot, "test/simulation/search.ts")],
    outfile,
    bundle: true,
    platform: "node",
    format: "esm",
    packages: "external",
    plugins: fault
      ? [
          {
            name: "fault",
            setup: ({ onLoad }) => onLoad({ filter: new RegExp(`${fault.file}$`) }, withFault),
          },
        ]
      : [],
  });
  return async (first: number, count: number) => {
    const args = ["--max-semi-space-size=64", outfile, `${first}`, `${count}`];
    const { stdout, stderr } = await promisify(execFile)(process.execPath, args);
    return { ...JSON.parse(stdout), story: stderr };
  };
}

describe("the simulation", () => {
  it(`keeps the promise to pods in ${count} histories`, { timeout: 60_000 + count * 20 }, async () => {
    const search = await searcher("right");
    const half = Math.floor(count / 2);
    const halves = onlySeed
      ? [search(Number(onlySeed), 1)]
      : [search(1, half), search(1 + half, count - half)];
    for (const { seed, story, coverage } of await Promise.all(halves)) {
      if (seed !== undefined) expect.fail(`VOLREADY_SEED=${seed} fails. Its shortest form is:\n${story}`);
      if (onlySeed) continue;
      const cases = [
        "byKubelet",
        "early",
        "mapped",
        "ownViews",
        "contexts",
        "turnedAway",
        "stoodAside",
        "leftovers",
      ];
      for (const name of cases) expect(coverage[name], name).toBeGreaterThan(count / 100);
    }
  });

  it.each([
    ["a pod of the last group comes to a stage that is mapped for another", 131_522],
    ["a pod with no group is labelled while a sweep is owed", 233_452],
    ["two daemons in a row die while they change a context", 477_013],
  ])("keeps it in the rare history where %s", async (_, seed) => {
    const search = await searcher("right");
    expect((await search(seed, 1)).story).toBe("");
  });

  it.each(oldFaults)("finds the fault that $name, and replays it", async (fault) => {
    const search = await searcher(`fault${oldFaults.indexOf(fault)}`, fault);
    const { seed, played, story } = await search(1, 20_000);
    expect(story).toMatch(fault.shows);
    expect((await search(seed, 1)).story).toBe(story);
    console.log(`found after ${played} histories: ${fault.name}`);
  });
});
