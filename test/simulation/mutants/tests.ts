// Runs in a thread of runner.mjs. The tests are the planner's table, the scripts, and pinned and seeded histories.
import { readFileSync } from "node:fs";
import { parentPort } from "node:worker_threads";
import { rows } from "../../starts/plans/rows.ts";
import { faultsIn } from "../../starts/plans/table.ts";
import { current } from "../edges/current.ts";
import { historyOf } from "../history.ts";
import { play } from "../node.ts";
import { pinned } from "../pinned.ts";
import { collections } from "../transcripts/collections.ts";
import { transcriptOf } from "../transcripts/script.ts";

const seeds = Number(process.env.VOLREADY_HISTORIES ?? 3000);
/** A mutant is tried on no more of the histories that reach it, or a survivor would take minutes. */
const mostHistories = Number(process.env.VOLREADY_HISTORIES_FOR_EACH ?? 300);

/** `run` gives the fault, or throws. */
type Test = { name: string; run(): Promise<string | undefined> | string | undefined };

const examples: Test[] = [
  ...rows.map(([name, situation, expected]) => ({
    name,
    run: () => faultsIn(situation, expected)[0],
  })),
  ...Object.entries(collections).flatMap(([file, { scripts, channels }]) => {
    const expected = readFileSync(`test/simulation/transcripts/expected/${file}.txt`, "utf8")
      .trimEnd()
      .split("\n\n");
    return scripts.map((script, at) => ({
      name: expected[at].replace(/\n.*/s, ` (${file}.txt, number ${at + 1})`),
      run: async () =>
        (await transcriptOf(script, channels)) === expected[at] ? undefined : "Its transcript differs.",
    }));
  }),
];
const tests: Test[] = [
  ...examples,
  ...Array.from(pinned(2), ([name, history]) => ({ name, run: () => play(history) })),
  ...Array.from({ length: seeds }, (_, at) => ({
    name: `seed ${at + 1}`,
    run: () => play(historyOf(at + 1)),
  })),
];

/** What Stryker's instrumented code reads and writes. */
const stryker = globalThis.__stryker__;

async function faultOf(id: string): Promise<string | undefined> {
  try {
    return await tests[id].run();
  } catch (error) {
    return `${error}`;
  }
}

async function dryRun() {
  const { perTest } = stryker.mutantCoverage;
  const counts = new Map<string, number>();
  const results = [];
  for (const [at, { name }] of tests.entries()) {
    const id = `${at}`;
    stryker.currentTestId = id;
    const fault = await faultOf(id);
    if (fault) return { status: "error", errorMessage: `${name}: ${fault}` };
    for (const mutant of at < examples.length ? [] : Object.keys(perTest[id] ?? {})) {
      counts.set(mutant, (counts.get(mutant) ?? 0) + 1);
      if (counts.get(mutant) > mostHistories) delete perTest[id][mutant];
    }
    results.push({ id, name, status: 0, timeSpentMs: 10 });
  }
  return { status: "complete", tests: results, mutantCoverage: stryker.mutantCoverage };
}

async function mutantRun({ activeMutant, testFilter, hitLimit }) {
  const ids: string[] = (testFilter ?? Object.keys(tests))
    .toSorted((one, other) => one - other)
    .slice(0, examples.length + mostHistories);
  Object.assign(stryker, { activeMutant: activeMutant.id, hitCount: 0, hitLimit });
  for (const [at, id] of ids.entries()) {
    const failureMessage = await faultOf(id);
    if (stryker.hitCount > hitLimit) return { status: "timeout", reason: "It loops." };
    if (!failureMessage) continue;
    // An earlier mutant may have left something behind that makes the test fail by itself.
    Object.assign(stryker, { activeMutant: undefined });
    if (!process.env.__STRYKER_ACTIVE_MUTANT__ && (await faultOf(id)))
      return { status: "error", errorMessage: `${tests[id].name} also fails without the mutant` };
    return { status: "killed", killedBy: [id], failureMessage, nrOfTests: at + 1 };
  }
  return { status: "survived", nrOfTests: ids.length };
}

Error.stackTraceLimit = 0;
process.on("unhandledRejection", (error: Error) => current.fail?.(`nobody handles the error ${error}`));
parentPort.on("message", async (options) =>
  parentPort.postMessage(await (options ? mutantRun(options) : dryRun())),
);
