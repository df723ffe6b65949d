// The histories that are played whatever the seeds: those of cases.ts, and the shrunk forms of those that a search
// once found to fail, which are in found.jsonl. `search.mjs --save` adds to that file.
import { appendFileSync, readFileSync } from "node:fs";
import { cases } from "./cases.ts";
import { type History, plainSetting } from "./history.ts";

/** From the top of the checkout. */
const foundFile = "test/simulation/found.jsonl";

export const unusualIn = ({ setting }: History) =>
  Object.entries(setting).filter(([key, value]) => value !== plainSetting[key]);

export function saveFound(history: History): void {
  const line = JSON.stringify({ setting: Object.fromEntries(unusualIn(history)), steps: history.steps });
  appendFileSync(foundFile, `${line}\n`);
}

/** A change to the product shifts the order of its calls, so each history is played with several timings. */
export function* pinned(timings: number): Generator<[name: string, History]> {
  const lines = readFileSync(foundFile, "utf8").trim().split("\n");
  const found = lines.map((line, at) => [`line ${at + 1} of found.jsonl`, JSON.parse(line)]);
  for (let shift = 0; shift < timings; shift++) {
    for (const [name, { setting, steps }] of [...Object.entries(cases), ...found]) {
      const timing = (setting.timing ?? 1) + shift;
      yield [`"${name}"`, { setting: { ...plainSetting, ...setting, timing }, steps }];
    }
  }
}
