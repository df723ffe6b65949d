import { execFileSync } from "node:child_process";
import { cpSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, dirname, join, resolve } from "node:path";
import { gzipSync } from "node:zlib";
import { bundled, checkout, compiledIn, copyModule, locate, noticeOf, runtimeModules } from "./modules.ts";
import { jitlessFlags, type Runtime } from "./runtime.ts";

/** Where node-gyp-build looks, below the package's root. */
export const prebuiltAddon = (arch: string): string => `prebuilds/linux-${arch}/volready.glibc.node`;

export function write(path: string, text: string | Buffer, mode = 0o644): void {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, text, { mode });
}

export const noticesOfBundled = (): string =>
  [...bundled, ...compiledIn].map((name) => noticeOf(locate(name))).join("");

const completions = {
  bash: "share/bash-completion/completions/volready",
  zsh: "share/zsh/site-functions/_volready",
  fish: "share/fish/vendor_completions.d/volready.fish",
};

type Copy = [from: string, to: string];
const into = (directory: string, files: string[]): Copy[] =>
  files.map((file) => [file, join(directory, basename(file))]);

const systemdFiles = (pattern: RegExp): string[] =>
  readdirSync(join(checkout, "systemd"))
    .filter((name) => pattern.test(name))
    .map((name) => join("systemd", name));

/** Lays out all that a node needs, to stand at /usr, at /usr/local or anywhere else. */
export function fillPrefix(prefix: string, runtime: Runtime): void {
  const copies: Copy[] = [
    [runtime.node, "libexec/volready/bin/node"],
    ...into("libexec/volready/lib", runtime.libraries),
    [runtime.addon, `lib/volready/${prebuiltAddon(runtime.arch)}`],
    ["package.json", "lib/volready/package.json"],
    ...into("lib/volready/dist", ["dist/cli.cjs", "dist/all-commands.cjs"]),
    ...into("lib/systemd/system", systemdFiles(/\.service$/)),
    ...into("share/volready", systemdFiles(/\.(conf|yaml)$/)),
    ["monitoring", "share/volready/monitoring"],
    ["hooks.d", "share/volready/hooks.d"],
    ...into("share/doc/volready", ["README.md", "CHANGELOG.md"]),
    ["docs", "share/doc/volready/docs"],
    ["LICENSE", "share/doc/volready/copyright"],
    [runtime.licence, "share/doc/volready/LICENSE.node"],
  ];
  for (const [from, to] of copies) {
    cpSync(resolve(checkout, from), join(prefix, to), { recursive: true });
  }

  const modules = runtimeModules();
  for (const directory of modules) copyModule(directory, join(prefix, "lib/volready"));
  write(
    join(prefix, "share/doc/volready/LICENSE.modules"),
    noticesOfBundled() + modules.map(noticeOf).join(""),
  );

  const printed = (...args: string[]) =>
    `${output(process.execPath, join(checkout, "dist/cli.cjs"), ...args)}\n`;
  write(join(prefix, "share/man/man1/volready.1.gz"), gzipSync(printed("manual")));
  for (const [shell, path] of Object.entries(completions))
    write(join(prefix, path), printed("completion", shell));

  const launcher = readFileSync(join(checkout, "packaging/volready.sh"), "utf8");
  write(join(prefix, "bin/volready"), launcher.replace("@JITLESS_FLAGS@", jitlessFlags(runtime.node)), 0o755);
}

/** Root runs these files, so the builder's umask must not leave them open to others, nor hide them. */
export function normaliseModes(directory: string): void {
  execFileSync("chmod", ["-R", "u=rwX,go=rX,a-s", directory]);
}

export function staged<T>(pack: (stage: string) => T): T {
  const stage = mkdtempSync(join(tmpdir(), "volready-release-"));
  try {
    return pack(stage);
  } finally {
    rmSync(stage, { recursive: true });
  }
}

export const output = (program: string, ...args: string[]): string =>
  execFileSync(program, args, { encoding: "utf8", stdio: "pipe" }).trim();

export const tar = (...args: string[]): string =>
  output("tar", "--owner=0", "--group=0", "--numeric-owner", "--sort=name", ...args);
