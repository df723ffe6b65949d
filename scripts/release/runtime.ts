import { execFileSync, spawnSync } from "node:child_process";
import { existsSync, realpathSync } from "node:fs";
import { join } from "node:path";

/** The Node that runs the build is the one that ships. */
export const runtime: string = realpathSync(process.execPath);

export const runtimeLicence: string | undefined = ["LICENSE", "share/doc/nodejs/LICENSE"]
  .map((name) => join(runtime, "../..", name))
  .find(existsSync);

const headersOf = (binary: string): string => execFileSync("objdump", ["-p", binary], { encoding: "utf8" });
const onEveryNode = /^(ld-linux|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so)/;

export const librariesOf = (binary: string): string[] =>
  [...headersOf(binary).matchAll(/NEEDED\s+(\S+)/g)].map((match) => match[1] ?? "");

export function oldestGlibcFor(binaries: string[]): string {
  const minors = binaries.flatMap((binary) => [...headersOf(binary).matchAll(/GLIBC_2\.(\d+)/g)]);
  return `2.${Math.max(...minors.map((match) => Number(match[1])))}`;
}

export function whyRuntimeCannotShip(): string | undefined {
  const unusual = librariesOf(runtime).filter((library) => !onEveryNode.test(library));
  const remedy = "build with a Node from nodejs.org";
  if (unusual.length > 0) return `${runtime} needs ${unusual.join(", ")}, which a node may lack: ${remedy}`;
  if (!runtimeLicence) return `the licence of ${runtime} is not beside it: ${remedy}`;
  return undefined;
}

/** Some versions warn at every start unless WebAssembly is turned off too; others lack that flag. */
export function jitlessFlags(): string {
  const both = ["--jitless", "--no-expose-wasm"];
  return spawnSync(runtime, [...both, "-e", "0"]).status === 0 ? both.join(" ") : "--jitless";
}
