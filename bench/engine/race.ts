// Times whole commands in turns, so that a noisy machine troubles them all alike.
import { spawnSync } from "node:child_process";
import { run } from "../../test/support/run.ts";
import { median } from "../support/figures.ts";
import { freshState, type State } from "./tree.ts";

export interface Timing {
  seconds: number;
  megabytes: number;
}

export interface Race<Name extends string> {
  rounds: number;
  /** Each run is given a state that the tree is not in. */
  commands: Record<Name, (state: State) => string[]>;
  /** A command that mostly sleeps. Its time hardly varies, so it runs in one round of three. */
  sleeper?: Name;
  /** Not timed. */
  before?: () => unknown;
  /** Not timed. Throws if the run did not do its work. */
  verify: (state: State, output: string, name: Name) => void;
}

// As on a node: no locale for the peers to load, and no NODE_* setting to slow the runtime's start.
const plainEnvironment = { PATH: process.env.PATH, HOME: process.env.HOME };

/** Throws if the command fails. */
export function time(command: string[]): Timing & { output: string } {
  const start = process.hrtime.bigint();
  const done = spawnSync("time", ["-f", "%M", ...command], { encoding: "utf8", env: plainEnvironment });
  const seconds = Number(process.hrtime.bigint() - start) / 1e9;
  if (done.status !== 0) throw new Error(`${command.join(" ")}: ${done.error ?? done.stdout + done.stderr}`);
  return { seconds, megabytes: Number(done.stderr.trim().split("\n").at(-1)) / 1024, output: done.stdout };
}

/** Each command's median time and highest peak of memory. */
export function race<Name extends string>({
  rounds,
  commands,
  sleeper,
  before,
  verify,
}: Race<Name>): Record<Name, Timing> {
  const runs = new Map((Object.keys(commands) as Name[]).map((name) => [name, [] as Timing[]]));
  for (let round = 0; round < rounds; round++) {
    for (const [name, timings] of round % 2 === 0 ? runs : [...runs].reverse()) {
      if (name === sleeper && round % 3 !== 0) continue;
      const state = freshState();
      before?.();
      // No run pays for writing back another's changes.
      run("sync");
      const timing = time(commands[name](state));
      verify(state, timing.output, name);
      timings.push(timing);
    }
  }
  const summary = (timings: Timing[]): Timing => ({
    seconds: median(timings.map(({ seconds }) => seconds)),
    megabytes: Math.max(...timings.map(({ megabytes }) => megabytes)),
  });
  return Object.fromEntries([...runs].map(([name, timings]) => [name, summary(timings)])) as Record<
    Name,
    Timing
  >;
}
