// The daemon's log, on standard error. A log that nobody reads, or that cannot be written, must not stop the work.
import { type Logger, pino, stdTimeFunctions } from "pino";
import type { Config } from "../platform/config/schema.ts";

const maxBacklogBytes = 1024 * 1024;

let lost = 0;

export const linesLost = (): number => lost;

/** Node writes to a pipe or a socket at once where there is room, so a crash loses no line, and queues the rest. */
export function createLog({ logLevel }: Pick<Config, "logLevel">): Logger {
  const { stderr } = process;
  let reported = 0;
  const write = (line: string): void => {
    if (stderr.writableLength > maxBacklogBytes) lost++;
    else stderr.write(line, (error) => error && lost++);
  };
  const formatters = { level: (level: string): object => ({ level }) };
  const log = pino(
    { level: logLevel, base: null, timestamp: stdTimeFunctions.isoTime, formatters },
    { write },
  );
  stderr.on("error", () => {});
  stderr.on("drain", () => {
    const lines = lost - reported;
    reported = lost;
    if (lines > 0) log.warn({ lines }, "log lines were lost, because the log was not read");
  });
  return log;
}
