import { execFile } from "node:child_process";
import type { Tally } from "./oracle.ts";

export interface Outcome {
  played: number;
  failed: string[];
  tally: Tally;
  walks: object[];
  /** Empty unless a history failed. */
  story: string;
}

/** Runs a bundle of search.ts, which has the arguments. */
export function search(bundled: string, ...args: (string | number)[]): Promise<Outcome> {
  return new Promise((resolve, reject) => {
    const command = ["--max-semi-space-size=64", bundled, ...args.map(String)];
    execFile(process.execPath, command, { maxBuffer: 2 ** 28 }, (error, stdout, story) =>
      stdout ? resolve({ ...JSON.parse(stdout), story }) : reject(error),
    );
  });
}
