import { execFile } from "node:child_process";
import { join } from "node:path";
import { promisify } from "node:util";
import { program } from "../support/needs.ts";
import { projectRoot } from "../support/run.ts";

/** Runs a bash script as a user would: outside any npm script, whose settings would be inherited. */
export async function bash(directory: string, script: string): Promise<string> {
  const env = Object.fromEntries(
    Object.entries(process.env).filter(([name]) => !/^npm_(life|pack|config_local)/.test(name)),
  );
  const run = promisify(execFile)("bash", ["-euo", "pipefail", "-c", script], { cwd: directory, env });
  return (await run.catch((error) => Promise.reject(new Error(`${error.message}${error.stdout}`)))).stdout;
}

/** What `npm run dist` needs for a full build. */
export const canPack = program("micromamba", "objdump", "readelf");

/**
 * Packs what is already built into `directory`, with its SHA256SUMS, and gives the archive's path.
 * One run of the tests packs each format once.
 */
export async function buildRelease(
  format: "deb" | "rpm" | "tarball" | "image",
  directory: string,
): Promise<string> {
  const shared = join(process.env.VOLREADY_PACKAGES ?? directory, format);
  const name = await bash(
    projectRoot,
    `exec 9> '${shared}.lock'; flock 9
     [[ -e '${shared}/SHA256SUMS' ]] || node_modules/.bin/tsx scripts/dist.ts --output '${shared}' ${format} >&2
     cd '${shared}'; cp * '${directory}'; ls volready*`,
  );
  return join(directory, name.trim());
}
