import { execFile } from "node:child_process";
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

/** Packs what is already built, and gives the archive's path. */
export async function buildRelease(
  format: "deb" | "rpm" | "tarball" | "image",
  directory: string,
  flags = "",
): Promise<string> {
  const command = `node_modules/.bin/tsx scripts/dist.ts --output '${directory}' ${flags} ${format}`;
  return (await bash(projectRoot, command)).trim();
}
