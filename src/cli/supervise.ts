// What surrounds a long operation at the command line: signals, and progress on a terminal.
import { constants } from "node:os";
import type { Progress, WalkOptions } from "../schema/options.ts";
import { duration, grouped } from "../util/format.ts";

const quietSeconds = 0.5;
const clearLine = "\r\x1b[K";
const stopSignals = ["SIGINT", "SIGTERM"] as const;

/**
 * Runs the operation with a signal and a progress line. After SIGINT or SIGTERM the exit status is 128 + N,
 * and an operation that gave up has no result. A second signal ends the process at once.
 */
export async function supervise<T>(operation: (options: WalkOptions) => Promise<T>): Promise<T | undefined> {
  const controller = new AbortController();
  const release = (): void => {
    for (const name of stopSignals) process.off(name, stop);
  };
  const stop = (name: NodeJS.Signals): void => {
    process.exitCode = 128 + constants.signals[name];
    release();
    controller.abort();
  };
  for (const name of stopSignals) process.on(name, stop);

  let drawn = false;
  const onProgress = ({ scanned, changed, seconds }: Progress): void => {
    if (seconds < quietSeconds || !process.stderr.isTTY) return;
    const written = changed > 0 ? `, ${grouped(changed)} changed` : "";
    const line = `${grouped(scanned)} entries${written}, ${grouped(scanned / seconds)}/s, ${duration(seconds)}`;
    process.stderr.write(clearLine + line);
    drawn = true;
  };

  try {
    return await operation({ signal: controller.signal, onProgress });
  } catch (error) {
    if (controller.signal.aborted) return undefined;
    throw error;
  } finally {
    release();
    if (drawn) process.stderr.write(clearLine);
  }
}
