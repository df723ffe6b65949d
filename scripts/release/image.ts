// An OCI image of one layer, made with no base image and no container daemon. It has no shell.
import { cpSync, mkdirSync, readdirSync, rmSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import manifest from "../../package.json" with { type: "json" };
import { fillPrefix, normaliseModes, output, staged, tar, write } from "./prefix.ts";
import { architectures, isInstalled, type Runtime, toolchain } from "./runtime.ts";

/** The chart's default. No registry can be asked for it, so a node runs it only if it was loaded there. */
export const imageName: string = `localhost/volready:${manifest.version}`;

const neededOfGlibc = /^(ld-linux-.*|lib(c|dl|m|nss_dns|nss_files|pthread|resolv|rt))\.so\.\d$/;

function fillRoot(root: string, runtime: Runtime, glibc: string): void {
  fillPrefix(join(root, "usr"), runtime);
  for (const unused of [
    "lib/systemd",
    "share/volready",
    "share/man",
    "share/bash-completion",
    "share/zsh",
    "share/fish",
  ])
    rmSync(join(root, "usr", unused), { recursive: true });
  const launcher = '#!/usr/libexec/volready/bin/node\nrequire("/usr/lib/volready/dist/cli.cjs");\n';
  write(join(root, "usr/bin/volready"), launcher);

  const parts = readdirSync(glibc).filter((name) => neededOfGlibc.test(name));
  for (const name of parts) cpSync(join(glibc, name), join(root, "usr/lib64", name), { dereference: true });
  // x86-64 looks for the loader in the one, and arm64 in the other.
  for (const link of ["lib64", "lib"]) symlinkSync("usr/lib64", join(root, link));
  write(
    join(root, "usr/share/doc/volready/LICENSE.glibc"),
    `${parts.join(", ")} in /usr/lib64 are the GNU C Library, under LGPL-2.1-or-later, from conda-forge's sysroot package.\n`,
  );

  write(join(root, "etc/passwd"), "root:x:0:0::/:\n");
  write(join(root, "etc/group"), "root:x:0:\n");
  for (const directory of ["etc/volready", "run/volready", "var/lib/volready"]) {
    mkdirSync(join(root, directory), { recursive: true });
  }
  symlinkSync("../run", join(root, "var/run"));
  normaliseModes(root);
}

export async function buildImage(directory: string, runtime: Runtime): Promise<string> {
  const missing = ["micromamba", "umoci"].filter((program) => !isInstalled(program));
  if (missing.length > 0) throw new Error(`the image is built with ${missing.join(" and ")}, not found here`);
  if (runtime.libraries.length === 0) throw new Error("the image holds conda-forge's Node: leave out --node");

  const architecture = architectures[runtime.arch].debian;
  const archive = join(directory, `volready-${manifest.version}-${architecture}.oci.tar`);
  const glibc = join((await toolchain(runtime.arch)).sysroot, "lib64");
  staged((stage) => {
    const [root, layer, layout] = [join(stage, "root"), join(stage, "layer.tar"), join(stage, "layout")];
    fillRoot(root, runtime, glibc);
    tar("-cf", layer, "-C", root, ".");

    const labels = {
      title: manifest.name,
      version: manifest.version,
      description: manifest.description,
      licenses: manifest.license,
    };
    const image = `--image=${layout}:${imageName}`;
    output("umoci", "init", `--layout=${layout}`);
    output("umoci", "new", image);
    output("umoci", "raw", "add-layer", image, layer);
    output(
      "umoci",
      ...["config", image, "--no-history", "--os=linux", `--architecture=${architecture}`],
      ...["--config.env=PATH=/usr/bin", "--config.entrypoint=volready", "--config.cmd=serve"],
      ...Object.entries(labels).map(
        ([key, value]) => `--config.label=org.opencontainers.image.${key}=${value}`,
      ),
    );
    output("umoci", "gc", `--layout=${layout}`);
    tar("-cf", archive, "-C", layout, "oci-layout", "index.json", "blobs");
  });
  return archive;
}
