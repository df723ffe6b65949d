// The machine code that a package holds: a Node, and the addon.
import { execFileSync, spawnSync } from "node:child_process";
import { existsSync, readdirSync, realpathSync } from "node:fs";
import { join } from "node:path";
import { cached } from "./cache.ts";
import { checkout } from "./modules.ts";

/** By Node's name for each. OCI uses Debian's names, and RPM uses GNU's. */
export const architectures = {
  x64: { debian: "amd64", gnu: "x86_64", conda: "linux-64" },
  arm64: { debian: "arm64", gnu: "aarch64", conda: "linux-aarch64" },
} as const;
export type Architecture = keyof typeof architectures;

export interface Runtime {
  arch: Architecture;
  node: string;
  /** Those that ship with `node`. */
  libraries: string[];
  licence: string;
  addon: string;
}

export const builtAddon: string = join(checkout, "build/Release/volready.node");
export const isInstalled = (program: string): boolean => spawnSync(program, ["--version"]).status === 0;

const recipe = (name: string): string => join(import.meta.dirname, "recipes", `${name}.sh`);
const filesIn = (directory: string): string[] =>
  readdirSync(directory, { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile())
    .map((entry) => join(entry.parentPath, entry.name))
    .sort();

/** `tools` is the start of each program's path, and `sysroot` holds glibc 2.28. */
export async function toolchain(
  arch: Architecture,
): Promise<Record<"tools" | "sysroot" | "kernelHeaders", string>> {
  const { conda, gnu } = architectures[arch];
  const directory = await cached(`toolchain-${arch}`, recipe("toolchain"), [], [conda]);
  const target = `${gnu}-conda-linux-gnu`;
  return {
    tools: join(directory, "gcc/bin", `${target}-`),
    sysroot: join(directory, "gcc", target, "sysroot"),
    kernelHeaders: join(directory, "kernel", target, "sysroot/usr/include"),
  };
}

async function condaNode(arch: Architecture): Promise<string> {
  const args = [architectures[arch].conda, (await toolchain(arch)).tools];
  return cached(`node-${arch}`, recipe("node"), [], args).catch((error: Error) => {
    throw new Error(
      `${error.message}\nconda-forge gave no Node 24 for ${arch}; name another with --node (for a release, --node-${arch})`,
    );
  });
}

async function portableAddon(arch: Architecture): Promise<string> {
  const { tools, kernelHeaders } = await toolchain(arch);
  // Node-API's headers are the same for every architecture.
  const headers = await condaNode(process.arch as Architecture);
  const inputs = [
    join(import.meta.dirname, "old-glibc.h"),
    ...["binding.gyp", "node_modules/node-addon-api/package.json"].map((name) => join(checkout, name)),
    ...filesIn(join(checkout, "native")),
  ];
  const args = [arch, tools, kernelHeaders, headers];
  return join(await cached(`addon-${arch}`, recipe("addon"), inputs, args), "volready.node");
}

const headersOf = (binary: string): string => execFileSync("objdump", ["-p", binary], { encoding: "utf8" });

export const librariesOf = (binary: string): string[] =>
  [...headersOf(binary).matchAll(/NEEDED\s+(\S+)/g)].map((match) => match[1] ?? "");

export function oldestGlibcFor({ node, libraries, addon }: Runtime): string {
  const minors = [node, ...libraries, addon].flatMap((file) => [
    ...headersOf(file).matchAll(/GLIBC_2\.(\d+)/g),
  ]);
  return `2.${Math.max(...minors.map((match) => Number(match[1])))}`;
}

function givenNode(arch: Architecture, path: string): Omit<Runtime, "addon"> {
  const node = realpathSync(path);
  const { gnu } = architectures[arch];
  const machine = /Machine:\s+(.*)/.exec(execFileSync("readelf", ["-h", node], { encoding: "utf8" }))?.[1];
  if (!machine?.toLowerCase().replace("-", "_").includes(gnu)) {
    throw new Error(`${node} is for ${machine}, not for ${arch}`);
  }
  const licence = ["LICENSE", "share/doc/nodejs/LICENSE", "share/doc/nodejs/copyright"]
    .map((name) => join(node, "../..", name))
    .find(existsSync);
  if (!licence) throw new Error(`the licence of ${node} is not beside it: take a Node from nodejs.org`);

  const onEveryNode = /^(ld-linux|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so)/;
  const unusual = librariesOf(node).filter((library) => !onEveryNode.test(library));
  if (unusual.length > 0) console.error(`dist: ${node} needs ${unusual.join(", ")}, which a node may lack`);
  return { arch, node, libraries: [], licence };
}

/** From conda-forge, unless a `node` is given. Without micromamba, what this machine runs is what ships. */
export async function runtimeFor(arch: Architecture, node?: string): Promise<Runtime> {
  if (!isInstalled("micromamba")) {
    if (arch !== process.arch) throw new Error(`a build for ${arch} needs micromamba`);
    console.error("dist: micromamba is not installed, so the packages need a glibc as new as this machine's");
    return { ...givenNode(arch, node ?? process.execPath), addon: builtAddon };
  }
  if (node) return { ...givenNode(arch, node), addon: await portableAddon(arch) };
  const directory = await condaNode(arch);
  return {
    arch,
    node: join(directory, "runtime/bin/node"),
    libraries: filesIn(join(directory, "runtime/lib")),
    licence: join(directory, "LICENSE"),
    addon: await portableAddon(arch),
  };
}

/** Some versions warn at every start unless WebAssembly is turned off too; others lack that flag. */
export function jitlessFlags(node: string): string {
  const both = ["--jitless", "--no-expose-wasm"];
  return spawnSync(node, [...both, "-e", "0"]).status === 0 ? both.join(" ") : "--jitless";
}
