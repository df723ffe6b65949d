// The packages for nodes. Each function writes one into `directory`, and gives its path.
import { execFileSync } from "node:child_process";
import { cpSync, renameSync } from "node:fs";
import { basename, join } from "node:path";
import manifest from "../../package.json" with { type: "json" };
import { checkout } from "./modules.ts";
import { fillPrefix, normaliseModes, output, staged, tar, write } from "./prefix.ts";
import { architectures, oldestGlibcFor, type Runtime } from "./runtime.ts";

// For dpkg and rpm, only a tilde puts a pre-release before its release.
const version = manifest.version.replace("-", "~");

function fillRoot(root: string, runtime: Runtime): void {
  fillPrefix(join(root, "usr"), runtime);
  cpSync(join(checkout, "systemd/config.yaml"), join(root, "etc/volready/config.yaml"));
}

/** Lists files of one directory in its SHA256SUMS. */
export function writeChecksums(directory: string, files: string[]): string {
  const path = join(directory, "SHA256SUMS");
  const names = files.map((file) => basename(file));
  write(path, execFileSync("sha256sum", names, { cwd: directory }));
  return path;
}

export function buildTarball(directory: string, runtime: Runtime): string {
  const name = `volready-${manifest.version}-linux-${runtime.arch}`;
  const archive = join(directory, `${name}.tar.gz`);
  staged((stage) => {
    fillPrefix(join(stage, name), runtime);
    normaliseModes(stage);
    tar("-czf", archive, "-C", stage, name);
  });
  return archive;
}

export function buildDeb(directory: string, runtime: Runtime): string {
  const architecture = architectures[runtime.arch].debian;
  const archive = join(directory, `volready_${version}_${architecture}.deb`);
  staged((stage) => {
    fillRoot(stage, runtime);
    // Debian's zsh looks elsewhere than all others.
    renameSync(join(stage, "usr/share/zsh/site-functions"), join(stage, "usr/share/zsh/vendor-completions"));
    cpSync(join(checkout, "packaging/debian"), join(stage, "DEBIAN"), { recursive: true });
    const control = {
      Package: "volready",
      Version: version,
      Architecture: architecture,
      Maintainer: process.env.DEB_MAINTAINER ?? "The volready maintainers",
      "Installed-Size": Number.parseInt(output("du", "-sk", stage), 10),
      Depends: `libc6 (>= ${oldestGlibcFor(runtime)}), libgcc-s1 | libgcc1, libstdc++6`,
      Section: "admin",
      Priority: "optional",
      Description: `volume preparation and usage for Kubernetes nodes\n ${manifest.description}.`,
    };
    const fields = Object.entries(control).map(([field, value]) => `${field}: ${value}\n`);
    write(join(stage, "DEBIAN/control"), fields.join(""));
    write(join(stage, "DEBIAN/conffiles"), "/etc/volready/config.yaml\n");
    normaliseModes(stage);
    output("dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", stage, archive);
  });
  return archive;
}

export function buildRpm(directory: string, runtime: Runtime): string {
  const architecture = architectures[runtime.arch].gnu;
  const name = `volready-${version}-1.${architecture}.rpm`;
  staged((stage) => {
    const root = join(stage, "root");
    fillRoot(root, runtime);
    normaliseModes(root);
    const macros = {
      _topdir: stage,
      _dbpath: join(stage, "database"),
      _rpmdir: directory,
      _rpmfilename: name,
      staged_root: root,
      volready_version: version,
      volready_description: manifest.description,
      oldest_glibc: oldestGlibcFor(runtime),
    };
    const definitions = Object.entries(macros).map(([macro, value]) => `--define=${macro} ${value}`);
    const spec = join(checkout, "packaging/rpm/volready.spec");
    output("rpmbuild", "-bb", "--quiet", `--target=${architecture}-linux`, ...definitions, spec);
  });
  return join(directory, name);
}
