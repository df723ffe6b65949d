import { execFileSync } from "node:child_process";
import { cpSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { bundled, checkout, compiledIn, copyModule, locate, noticeOf, runtimeModules } from "./modules.ts";
import { jitlessFlags, runtime, runtimeLicence, whyRuntimeCannotShip } from "./runtime.ts";

export const builtAddon: string = join(checkout, "build/Release/volready.node");
/** Where node-gyp-build looks, below the package's root. */
export const prebuiltAddon: string = `prebuilds/linux-${process.arch}/volready.glibc.node`;

export function write(path: string, text: string, mode = 0o644): void {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, text, { mode });
}

export const noticesOfBundled = (): string =>
  [...bundled, ...compiledIn].map((name) => noticeOf(locate(name))).join("");

/** Lays out all that a node needs, to stand at /usr, at /usr/local or anywhere else. */
export function fillPrefix(prefix: string): void {
  const problem = whyRuntimeCannotShip();
  if (problem || !runtimeLicence) throw new Error(problem);

  const copies: [from: string, to: string][] = [
    [runtime, "libexec/volready/node"],
    [builtAddon, `lib/volready/${prebuiltAddon}`],
    ...["package.json", "dist/cli.cjs"].map((name): [string, string] => [name, `lib/volready/${name}`]),
    ["systemd/volready.service", "lib/systemd/system/volready.service"],
    ["systemd/config.yaml", "share/volready/config.yaml"],
    ["monitoring", "share/volready/monitoring"],
    ["hooks.d", "share/volready/hooks.d"],
    ["README.md", "share/doc/volready/README.md"],
    ["docs", "share/doc/volready/docs"],
    ["LICENSE", "share/doc/volready/copyright"],
    [runtimeLicence, "share/doc/volready/LICENSE.node"],
  ];
  for (const [from, to] of copies) {
    cpSync(from.startsWith("/") ? from : join(checkout, from), join(prefix, to), { recursive: true });
  }

  const modules = runtimeModules();
  for (const directory of modules) copyModule(directory, join(prefix, "lib/volready"));
  write(
    join(prefix, "share/doc/volready/LICENSE.modules"),
    noticesOfBundled() + modules.map(noticeOf).join(""),
  );

  const launcher = readFileSync(join(checkout, "packaging/volready.sh"), "utf8");
  write(join(prefix, "bin/volready"), launcher.replace("@JITLESS_FLAGS@", jitlessFlags()), 0o755);
}

/** Root runs these files, so the builder's umask must not leave them open to others, nor hide them. */
export function normaliseModes(directory: string): void {
  execFileSync("chmod", ["-R", "u=rwX,go=rX,a-s", directory]);
}
