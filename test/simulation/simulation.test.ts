// Histories of one volume, played on the real daemon between faked edges, and judged against a node with kubelet alone.
// VOLREADY_HISTORIES=n plays that many, and VOLREADY_SEED=n plays only that one.
import { beforeAll, describe, expect, it } from "vitest";
import { sized } from "../support/run.ts";
import { bundle } from "./bundle.ts";
import { cases } from "./cases.ts";
import { changes } from "./changes.ts";
import { search } from "./run.ts";

const onlySeed = process.env.VOLREADY_SEED;
const ciCount = 10_000;
const count = onlySeed ? 1 : Number(process.env.VOLREADY_HISTORIES ?? sized(ciCount, 1_000_000));

/** Each must come up in one history of 200, or the histories no longer reach it. */
const covered = [
  "starts by kubelet",
  "starts by nobody",
  "starts ahead of a walk",
  "starts with a context",
  "mapped starts",
  "limited starts",
  "second publishes",
  "views of the volume",
  "views of one pod",
  "failed listings",
];

describe("the simulation", () => {
  let right: string;
  beforeAll(async () => {
    right = await bundle();
  });

  it(`keeps the promise to pods in ${count} histories`, { timeout: 60_000 + count * 50 }, async () => {
    const half = Math.floor(count / 2);
    const parts = await Promise.all(
      onlySeed
        ? [search(right, onlySeed, 1)]
        : [search(right, 1, half), search(right, 1 + half, count - half)],
    );
    for (const { story } of parts)
      if (story) expect.fail(`A history fails. Its shortest form is that of ${story}`);
    if (onlySeed) return;

    const total = (name: string): number => parts.reduce((sum, { tally }) => sum + (tally[name] ?? 0), 0);
    for (const name of covered) expect(total(name), name).toBeGreaterThan(count / 200);
    for (const [settings, most] of Object.entries({
      "default settings": 1,
      "fast starts": 10,
      "other settings": 10,
    })) {
      const percent = (100 * total(`waived with ${settings}`)) / total(`checks with ${settings}`);
      console.log(
        `${percent.toFixed(2)}% of ${total(`checks with ${settings}`)} access checks are waived with ${settings}`,
      );
      expect(percent, settings).toBeLessThan(most);
    }
  });

  it("keeps it in each pinned history", async () => {
    const { played, story } = await search(right, "--case", "", "--all");
    expect(story).toBe("");
    expect(played).toBeGreaterThan(Object.keys(cases).length);
  });

  it("plays a seed in the same way each time, whatever came before", async () => {
    const [forth, back] = await Promise.all(
      ["1,2,3,4,5,6,7,8,9", "9,8,7,6,5,4,3,2,1"].map((seeds) => search(right, "--seeds", seeds)),
    );
    expect(back.tally).toEqual(forth.tally);
  });

  it.each(changes)("finds the change by which $name", async (change) => {
    const wrong = await bundle(`change${changes.indexOf(change)}`, change);
    const { played, story } = await search(wrong, "--case", "", 1, ciCount);
    expect(story).toMatch(change.shows);
    console.log(`found after ${played} histories: ${change.name}`);
  });
});
