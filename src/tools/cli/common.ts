import { fstatSync, writeSync } from "node:fs";
import { type Argument, type Command, Option } from "commander";
import { defaultSocket } from "../../platform/schema/http.ts";
import { errnoOf } from "../../platform/util/errors.ts";
import { wrap } from "../../platform/util/wrap.ts";

export interface CommonFlags {
  json?: boolean;
  socket?: string;
  stateDir?: string;
}

export function withCommonFlags(command: Command): Command {
  return command
    .option("--json", "print the result as JSON")
    .addOption(new Option("--socket <path>", "the daemon's socket").env("VOLREADY_SOCKET"))
    .addOption(new Option("--state-dir <dir>", "where volready keeps its records").env("VOLREADY_STATE_DIR"));
}

/** For commands that always ask the daemon. */
export function socketOf(flags: CommonFlags): string {
  return flags.socket || defaultSocket;
}

/** A terminal would break a long line in the middle of a word. A pipe gets whole lines, for grep. */
export function fitted(text: string, stream: "stdout" | "stderr"): string {
  // node:tty would load all of streams and sockets, only to find a pipe.
  const columns = fstatSync(stream === "stdout" ? 1 : 2).isCharacterDevice() && process[stream].columns;
  if (!columns) return text;
  return text.replace(/^( *)(.*)$/gm, (line, indent: string, words: string) =>
    line.length <= columns ? line : indent + wrap(words, columns, `${indent}  `),
  );
}

export function printResult(flags: CommonFlags, value: unknown, plainText: string): boolean {
  return print(flags.json ? JSON.stringify(value) : fitted(plainText, "stdout"));
}

/** For text that holds commands to paste, whose lines must not be broken to fit a terminal. */
export const printUnfitted = (flags: CommonFlags, value: unknown, plainText: string): boolean =>
  print(flags.json ? JSON.stringify(value) : plainText);

/** Writes straight to the descriptor, since setting up process.stdout takes longer than a skip. False if the reader has gone. */
export function print(text: string): boolean {
  let rest = Buffer.from(`${text}\n`);
  try {
    while (rest.length > 0) rest = rest.subarray(writeSync(1, rest));
  } catch (error) {
    if (errnoOf(error) === "EAGAIN") process.stdout.write(rest);
    else if (errnoOf(error) === "EPIPE") return false;
    else throw error;
  }
  return true;
}

/** Names the values for help and completion. They are checked later, where the near one can be suggested. */
export function withValues<Input extends Option | Argument>(input: Input, values: readonly string[]): Input {
  input.argChoices = [...values];
  return input;
}
