import { execFileSync } from "node:child_process";
import { fileURLToPath } from "node:url";

export const projectRoot: string = fileURLToPath(new URL("../..", import.meta.url));

/** VOLREADY_STRESS=1 turns on the full sizes. */
export const stress: boolean = process.env.VOLREADY_STRESS === "1";
export const sized = <T>(quick: T, full: T): T => (stress ? full : quick);

/** Runs a program to its end and returns its raw output. A failure throws, with its standard error. */
export const runBytes = (command: string, ...args: string[]): Buffer =>
  execFileSync(command, args, { maxBuffer: 2 ** 30, stdio: ["ignore", "pipe", "pipe"] });

export const run = (command: string, ...args: string[]): string => runBytes(command, ...args).toString();

/** Runs a bash script in a directory, stopping at its first error. */
export const shell = (directory: string, script: string): string =>
  run("bash", "-euo", "pipefail", "-c", `cd "$0"; umask 022; ${script}`, directory);

/** Polls until `probe` gives something truthy, and returns it. */
export async function until<T>(
  what: string,
  probe: () => T | Promise<T>,
  timeoutMs = 60_000,
): Promise<NonNullable<T>> {
  for (const deadline = Date.now() + timeoutMs; Date.now() < deadline; ) {
    const value = await probe();
    if (value) return value;
    await new Promise((resolve) => setTimeout(resolve, 10));
  }
  throw new Error(`timed out waiting until ${what}`);
}
