// Measures each volume in a process of its own. A call on a hung mount can outlast even SIGKILL, and would keep
// this process and its output open.
import { fork } from "node:child_process";
import { on } from "node:events";
import { within } from "../../platform/util/async.ts";
import type { Measurement } from "./measure.ts";

export interface Measuring {
  /** How long each volume is read for, at most. */
  seconds: number;
  /** The script and the arguments that `measure` a path, and send the parent process "started", then an `Answer`. */
  measurer(path: string): [script: string, ...args: string[]];
  onVolume?(done: number, all: number): void;
}

export type Answer = Measurement | { problem: string };

/** Node's own start, on a node that is short of processor time. It touches no volume. */
const startSeconds = 60;
/** For the root to open, and the last call to return. */
const graceSeconds = 5;

async function measureApart(path: string, { measurer, seconds }: Measuring): Promise<Answer> {
  const [script, ...args] = measurer(path);
  const child = fork(script, args, { stdio: ["ignore", "ignore", "ignore", "ipc"] });
  const messages = on(child, "message", { close: ["disconnect"] });
  const patience = seconds + graceSeconds;
  try {
    const started = await within(startSeconds * 1000, messages.next());
    if (!started) return { problem: `the process to read it did not start in ${startSeconds} s` };
    const answer = await within(patience * 1000, messages.next());
    if (!answer) return { problem: `no answer in ${patience} s; its mount may be hung` };
    return answer.done ? { problem: "the process that read it ended with no result" } : answer.value[0];
  } finally {
    child.kill("SIGKILL");
    child.channel?.unref();
    child.unref();
  }
}

/** Reads one volume at a time, which is gentle, and keeps one's timing out of another's. */
export async function measureEach(paths: string[], options: Measuring): Promise<Record<string, Answer>> {
  const distinct = [...new Set(paths)];
  const answers: Record<string, Answer> = {};
  for (const [at, path] of distinct.entries()) {
    options.onVolume?.(at, distinct.length);
    answers[path] = await measureApart(path, options);
  }
  return answers;
}
