// What surrounds a long operation at the command line: signals, and progress on a terminal.
import { constants } from "node:os";
import type { Progress, WalkOptions } from "../../platform/schema/options.ts";
import { duration, grouped } from "../../platform/util/format.ts";
import { describeShare } from "./text/results.ts";

const quietSeconds = 0.5;
const clearLine = "\r\x1b[K";
const stopSignals = ["SIGINT", "SIGTERM"] as const;

/** One line on standard error that is drawn over, if that is a terminal. */
export class StatusLine {
  #drawn = false;

  show(text: string): void {
    if (!process.stderr.isTTY) return;
    // A line that wraps could not be cleared.
    process.stderr.write(clearLine + text.slice(0, (process.stderr.columns || 80) - 1));
    this.#drawn = true;
  }

  clear(): void {
    if (this.#drawn) process.stderr.write(clearLine);
  }
}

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

  const status = new StatusLine();
  const onProgress = (progress: Progress): void => {
    const { scanned, changed, seconds } = progress;
    if (seconds < quietSeconds) return;
    const parts = [
      `${grouped(scanned)} entries`,
      changed > 0 && `${grouped(changed)} changed`,
      `${grouped(scanned / seconds)}/s`,
      describeShare(progress) ?? duration(seconds),
    ];
    status.show(parts.filter(Boolean).join(", "));
  };

  try {
    return await operation({ signal: controller.signal, onProgress });
  } catch (error) {
    if (controller.signal.aborted) return undefined;
    throw error;
  } finally {
    release();
    status.clear();
  }
}
