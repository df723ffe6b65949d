// Plays many histories, and shrinks those that fail. It runs only as bundle.ts builds it, in a process of its own.
//
//   search.mjs FIRST-SEED COUNT   plays seeded histories until one fails
//   search.mjs --seeds LIST       plays those seeds, which commas part
//   search.mjs --case TEXT        plays the pinned histories that have the text in their names, with several timings
//
//   --all     goes on after a failure, and tells one story of each kind
//   --log     adds the daemon's log and the root's xattrs to a story
//   --quiet   neither shrinks a failure nor tells it
//   --save    adds the shrunk form of each failure to found.jsonl
//   --walks   adds each walk of the addon, with the tree that it began on, to the outcome
//
// Stories go to standard error, and the outcome to standard output as JSON.
import { parseArgs } from "node:util";
import { current } from "./edges/current.ts";
import { type History, historyOf, simpler } from "./history.ts";
import { play } from "./node.ts";
import type { Tally } from "./oracle.ts";
import { pinned, saveFound, unusualIn } from "./pinned.ts";

const flag = { type: "boolean" } as const;
const { values: flags, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    case: { type: "string" },
    seeds: { type: "string" },
    all: flag,
    log: flag,
    quiet: flag,
    save: flag,
    walks: flag,
  },
});
const timings = 12;

function* histories(): Generator<[name: string, History]> {
  const [first = 1, count = 0] = positionals.map(Number);
  for (const [name, history] of flags.case === undefined ? [] : pinned(timings))
    if (name.includes(flags.case)) yield [name, history];
  for (const seed of flags.seeds?.match(/\d+/g) ?? []) yield [`seed ${seed}`, historyOf(Number(seed))];
  for (let seed = first; seed < first + count; seed++) yield [`seed ${seed}`, historyOf(seed)];
}

/** A fault without its names and numbers. */
const kindOf = (fault: string | undefined) => fault?.replace(/(dir|file)\d+\/?|\d+|\.| or \d.*/g, "");

async function shrunk(history: History, fault: string): Promise<History> {
  for (const candidate of simpler(history))
    if (kindOf(await play(candidate)) === kindOf(fault)) return shrunk(candidate, fault);
  return history;
}

async function storyOf(history: History): Promise<string> {
  const story: string[] = [];
  const fault = await play(history, {}, { story, hasLog: flags.log });
  const isTree = (line: string) => line.startsWith("    ");
  const told = story.filter((line, at) => !isTree(line) || line !== story.slice(0, at).findLast(isTree));
  return [JSON.stringify(Object.fromEntries(unusualIn(history))), ...told, `FAULT: ${fault}`].join("\n");
}

/** The settings and the injected faults that a shrunk history needs. */
function causesOf(history: History): string {
  const settings = unusualIn(history).flatMap(([key, value]) =>
    /^(timing|ms)/.test(key) ? [] : typeof value === "string" ? value : key,
  );
  const faults = history.steps
    .map(({ does }) => does)
    .filter((does) => /^(?!start d).* |reload|detach/.test(does));
  return [...settings, ...new Set(faults.sort())].join(", ");
}

const tally: Tally = {};
const failed: string[] = [];
const walks: object[] = [];
const stories = new Map<string, string[]>();
let played = 0;

Error.stackTraceLimit = flags.log ? 10 : 0;
// The daemon would crash.
process.on("unhandledRejection", (error: Error) => current.fail(`nobody handles the error ${error?.stack}`));
if (flags.walks) {
  current.onWalk = ({ order }, mapping) => {
    const entries = current.kernel.volume.entries.map((entry) => ({ ...entry, parent: entry.parent?.id }));
    walks.push({
      order: { ...order, pods: order.pods && { ...order.pods }, only: order.only?.map(String) },
      mapping,
      entries,
    });
  };
}

for (const [name, history] of histories()) {
  played++;
  const fault = await play(history, tally);
  if (!fault) continue;
  failed.push(name);
  if (!flags.quiet) {
    const shortest = await shrunk(history, fault);
    if (flags.save) saveFound(shortest);
    const kind = `${kindOf(fault)} (${causesOf(shortest)})`;
    stories.set(kind, [...(stories.get(kind) ?? []), `${name}: ${await storyOf(shortest)}`]);
  }
  if (!flags.all) break;
}
for (const [kind, told] of stories) {
  const [shortest] = told.sort((one, other) => one.length - other.length);
  console.error(flags.all ? `=== ${told.length} times: ${kind}\n${shortest}\n` : shortest);
}
console.log(JSON.stringify({ played, failed, tally, walks }));
process.exitCode = failed.length > 0 ? 1 : 0;
