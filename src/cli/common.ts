import { writeSync } from "node:fs";
import { type Command, Option } from "commander";
import { defaultSocket } from "../schema/http.ts";
import { errnoOf } from "../util/errors.ts";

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

/** Writes straight to the descriptor, since setting up process.stdout takes longer than a skip. False if the reader has gone. */
export function printResult(flags: CommonFlags, value: unknown, plainText: string): boolean {
  let rest = Buffer.from(`${flags.json ? JSON.stringify(value) : plainText}\n`);
  try {
    while (rest.length > 0) rest = rest.subarray(writeSync(1, rest));
  } catch (error) {
    if (errnoOf(error) === "EAGAIN") process.stdout.write(rest);
    else if (errnoOf(error) === "EPIPE") return false;
    else throw error;
  }
  return true;
}

/** Names the values for help and completion. The request's schema checks them, and suggests the near one. */
export function withValues(option: Option, values: readonly string[]): Option {
  option.argChoices = [...values];
  return option;
}
