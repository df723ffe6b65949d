import { cpSync, existsSync, readdirSync, readFileSync } from "node:fs";
import { dirname, join, relative } from "node:path";

export const checkout: string = join(import.meta.dirname, "../..");

/** Inside dist/, since every command needs them. */
export const bundled: string[] = ["@exodus/bytes", "commander", "leven", "node-gyp-build", "zod"];
/** Inside the addon. */
export const compiledIn: string[] = ["node-addon-api"];

interface Manifest {
  name: string;
  version: string;
  license?: string;
  dependencies?: Record<string, string>;
}

export const manifestOf = (directory: string): Manifest =>
  JSON.parse(readFileSync(join(directory, "package.json"), "utf8"));

export function locate(name: string, from: string = checkout): string {
  for (let directory = from; directory !== "/"; directory = dirname(directory)) {
    const candidate = join(directory, "node_modules", name);
    if (existsSync(candidate)) return candidate;
  }
  throw new Error(`${name} is not installed: run scripts/setup`);
}

/** The directories of all that the daemon loads from node_modules, in the versions that were tested. */
export function runtimeModules(): string[] {
  const needsOf = (directory: string): string[] =>
    Object.keys(manifestOf(directory).dependencies ?? {}).filter((name) => !name.startsWith("@types/"));
  const direct = needsOf(checkout).filter((name) => ![...bundled, ...compiledIn].includes(name));
  const found = new Set(direct.map((name) => locate(name)));
  for (const directory of found) for (const name of needsOf(directory)) found.add(locate(name, directory));
  return [...found].sort();
}

const neverLoaded = /^(node_modules|tests?|docs|examples?|benchmarks?|\.github)$|\.(bare|map|md|[cm]?ts)$/;

export function copyModule(directory: string, packageDirectory: string): void {
  cpSync(directory, join(packageDirectory, relative(checkout, directory)), {
    recursive: true,
    filter: (source) => !neverLoaded.test(relative(directory, source)),
  });
}

export function noticeOf(directory: string): string {
  const { name, version, license } = manifestOf(directory);
  const texts = readdirSync(directory, { withFileTypes: true })
    .filter((entry) => entry.isFile() && /^(licen[cs]e|copying|notice)/i.test(entry.name))
    .map((entry) => readFileSync(join(directory, entry.name), "utf8"));
  return [`==== ${name} ${version} (${license ?? "see below"})`, ...texts, ""].join("\n\n");
}
