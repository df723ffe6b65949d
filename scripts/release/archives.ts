import { execFileSync } from "node:child_process";
import { cpSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import manifest from "../../package.json" with { type: "json" };
import { checkout } from "./modules.ts";
import { builtAddon, fillPrefix, normaliseModes, write } from "./prefix.ts";
import { oldestGlibcFor, runtime } from "./runtime.ts";

const output = (program: string, ...args: string[]): string =>
  execFileSync(program, args, { encoding: "utf8" }).trim();

function staged(pack: (stage: string) => void): void {
  const stage = mkdtempSync(join(tmpdir(), "volready-release-"));
  try {
    pack(stage);
  } finally {
    rmSync(stage, { recursive: true });
  }
}

export function buildTarball(directory: string): string {
  const name = `volready-${manifest.version}-linux-${process.arch}`;
  const archive = join(directory, `${name}.tar.gz`);
  staged((stage) => {
    fillPrefix(join(stage, name));
    normaliseModes(stage);
    output(
      "tar",
      "-czf",
      archive,
      "--owner=0",
      "--group=0",
      "--numeric-owner",
      "--sort=name",
      "-C",
      stage,
      name,
    );
  });
  return archive;
}

export function buildDeb(directory: string): string {
  const architecture = output("dpkg", "--print-architecture");
  // In Debian's order, only a tilde puts a pre-release before its release.
  const version = manifest.version.replace("-", "~");
  const archive = join(directory, `volready_${version}_${architecture}.deb`);
  staged((stage) => {
    fillPrefix(join(stage, "usr"));
    cpSync(join(checkout, "systemd/config.yaml"), join(stage, "etc/volready/config.yaml"));
    cpSync(join(checkout, "packaging/debian"), join(stage, "DEBIAN"), { recursive: true });
    const control = {
      Package: "volready",
      Version: version,
      Architecture: architecture,
      Maintainer: process.env.DEB_MAINTAINER ?? "The volready maintainers",
      "Installed-Size": Number.parseInt(output("du", "-sk", stage), 10),
      Depends: `libc6 (>= ${oldestGlibcFor([runtime, builtAddon])}), libgcc-s1, libstdc++6`,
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
