// Usage: npm run dist [-- [--output DIR] [tarball] [deb]]
// Builds the packages for nodes, which have neither a compiler nor Node, and a file of their checksums.
import { execFileSync } from "node:child_process";
import { mkdirSync, writeFileSync } from "node:fs";
import { basename, join, resolve } from "node:path";
import { parseArgs } from "node:util";
import { buildDeb, buildTarball } from "./release/archives.ts";

const builders = new Map([
  ["tarball", buildTarball],
  ["deb", buildDeb],
]);

try {
  const { values, positionals } = parseArgs({
    options: { output: { type: "string", default: "release" } },
    allowPositionals: true,
  });
  const directory = resolve(values.output);
  const archives = (positionals.length > 0 ? positionals : [...builders.keys()]).map((format) => {
    const build = builders.get(format);
    if (!build) throw new Error(`no such format as "${format}"; there are: tarball, deb`);
    mkdirSync(directory, { recursive: true });
    return build(directory);
  });
  const names = archives.map((archive) => basename(archive));
  writeFileSync(join(directory, "SHA256SUMS"), execFileSync("sha256sum", names, { cwd: directory }));
  console.log(archives.join("\n"));
} catch (error) {
  console.error(`dist: ${error instanceof Error ? error.message : error}`);
  process.exitCode = 1;
}
