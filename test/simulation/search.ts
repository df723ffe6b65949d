// Plays many seeded histories, and shrinks the first that fails. simulation.test.ts bundles this file and runs it in
// a process of its own, since vitest's loader would make it several times slower.
//
//   node --import tsx test/simulation/search.ts FIRST-SEED COUNT
import { type History, historyOf, simpler } from "./history.ts";
import { type Coverage, play } from "./node.ts";

/** They share each turn of the event loop, and nothing else. */
const atOnce = 50;

async function shrunk(history: History): Promise<History> {
  const candidates = simpler(history);
  const faults = await Promise.all(candidates.map((candidate) => play(candidate)));
  const smaller = candidates.find((_, at) => faults[at]);
  return smaller ? shrunk(smaller) : history;
}

async function storyOf(history: History): Promise<string> {
  const lines: string[] = [];
  const fault = await play(history, {}, lines);
  const isTree = (line: string) => line.startsWith(" ");
  const told = lines.filter((line, at) => !isTree(line) || line !== lines.slice(0, at).findLast(isTree));
  return [JSON.stringify(history.setting), ...told, `FAULT: ${fault}`].join("\n");
}

async function search(first: number, count: number) {
  const coverage: Partial<Coverage> = {};
  for (let from = first; from < first + count; from += atOnce) {
    const seeds = Array.from({ length: Math.min(atOnce, first + count - from) }, (_, at) => from + at);
    const faults = await Promise.all(seeds.map((seed) => play(historyOf(seed), coverage)));
    const seed = seeds.find((_, at) => faults[at]);
    if (seed !== undefined)
      return {
        played: seed - first + 1,
        coverage,
        seed,
        story: await storyOf(await shrunk(historyOf(seed))),
      };
  }
  return { played: count, coverage };
}

Error.stackTraceLimit = 0;
const [first = 1, count = 1] = process.argv.slice(2).map(Number);
search(first, count).then(({ story, ...outcome }) => {
  if (story) console.error(story);
  console.log(JSON.stringify(outcome));
});
