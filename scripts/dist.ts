// Usage: npm run dist [-- [--output DIR] [--arch x64|arm64] [--node FILE] [tarball] [deb] [rpm] [image]]
// Builds the packages for nodes, which have neither a compiler nor Node, and a file of their checksums.
import { mkdirSync } from "node:fs";
import { resolve } from "node:path";
import { parseArgs } from "node:util";
import { buildDeb, buildRpm, buildTarball, writeChecksums } from "./release/archives.ts";
import { buildImage } from "./release/image.ts";
import { architectures, isInstalled, runtimeFor } from "./release/runtime.ts";

const builders = { tarball: buildTarball, deb: buildDeb, rpm: buildRpm, image: buildImage };

function oneOf<T extends object>(table: T, what: string, name: string): keyof T {
  if (Object.hasOwn(table, name)) return name as keyof T;
  throw new Error(`no such ${what} as "${name}"; there are: ${Object.keys(table).join(", ")}`);
}

function defaultFormats(): string[] {
  if (isInstalled("rpmbuild")) return ["tarball", "deb", "rpm"];
  console.error("dist: rpmbuild is not installed, so there will be no RPM");
  return ["tarball", "deb"];
}

try {
  const { values, positionals } = parseArgs({
    options: {
      output: { type: "string", default: "release" },
      arch: { type: "string", default: process.arch },
      node: { type: "string" },
    },
    allowPositionals: true,
  });
  const directory = resolve(values.output);
  const formats = (positionals.length > 0 ? positionals : defaultFormats()).map((name) =>
    oneOf(builders, "format", name),
  );
  const runtime = await runtimeFor(oneOf(architectures, "architecture", values.arch), values.node);
  mkdirSync(directory, { recursive: true });
  const archives: string[] = [];
  for (const format of formats) archives.push(await builders[format](directory, runtime));
  writeChecksums(directory, archives);
  console.log(archives.join("\n"));
} catch (error) {
  console.error(`dist: ${error instanceof Error ? error.message : error}`);
  process.exitCode = 1;
}
