// released.txt is recorded from the last release, which passed this test against the one before it. After the next
// release, record it again with `vitest --update`.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, it } from "vitest";
import { hasHistory, lastRelease, releasedBuild } from "../packages/released.ts";
import { describeWith, disk, program } from "../support/needs.ts";
import { projectRoot } from "../support/run.ts";
import { withScratch } from "../support/scratch.ts";
import { surfaceOf } from "./surface.ts";

const record = join(import.meta.dirname, "released.txt");
/** CHANGELOG.md gives the upgrade step for each. */
const changedOnPurpose = ["config default of nri .nri.modes = keep-private"];
const needs = [disk("xfs"), program("chattr", "getfattr")];

describeWith([...needs, hasHistory], "the last release", () => {
  it("has exactly what is recorded of it", async () => {
    const checkout = await releasedBuild(lastRelease);
    const lines = await withScratch((scratch) => surfaceOf(scratch, checkout));
    await expect(`${lines.join("\n")}\n`).toMatchFileSnapshot(record);
  });
});

describeWith(needs, "this checkout", () => {
  it("has every released flag, export, route, JSON field, exit code, config key and metric", async () => {
    const lines = new Set(await withScratch((scratch) => surfaceOf(scratch, projectRoot)));
    const released = readFileSync(record, "utf8").trimEnd().split("\n");
    expect(released.filter((line) => !lines.has(line))).toEqual(changedOnPurpose);
  });
});
