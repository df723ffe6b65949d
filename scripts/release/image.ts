// An OCI image of one layer, made with no base image and no container daemon. It has no shell.
import { createHash } from "node:crypto";
import { cpSync, existsSync, mkdirSync, readdirSync, readFileSync, rmSync, symlinkSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import manifest from "../../package.json" with { type: "json" };
import { fillPrefix, normaliseModes, output, staged, tar, write } from "./prefix.ts";
import { architectures, isInstalled, librariesOf, type Runtime, toolchain } from "./runtime.ts";
import { listComponents } from "./sbom.ts";

/** The chart's default. No registry can be asked for it, so a node runs it only if it was loaded there. */
export const imageName: string = `localhost/volready:${manifest.version}`;

const neededOfGlibc = /^(ld-linux-.*|lib(c|dl|m|nss_dns|nss_files|pthread|resolv|rt))\.so\.\d$/;

/** The libraries that a package expects of its node. Those in the tree of a Node that was named with --node come first. */
function systemLibraries({ arch, node, libraries, addon }: Runtime, sysroot: string): string[] {
  const besideNode = join(node, "../../lib", `${architectures[arch].gnu}-linux-gnu`);
  const places = [besideNode, join(sysroot, "lib64"), join(sysroot, "../lib")];
  function find(name: string): string {
    const path = places.map((place) => join(place, name)).find(existsSync);
    if (!path) throw new Error(`the image needs ${name}, which is not in ${places.join(", ")}`);
    return path;
  }
  const shipped = [node, ...libraries, addon];
  const glibc = readdirSync(dirname(find("libc.so.6"))).filter((name) => neededOfGlibc.test(name));
  const all = new Set([...shipped, ...glibc.map(find)]);
  for (const file of all) {
    for (const name of librariesOf(file)) {
      if (!libraries.some((library) => basename(library) === name)) all.add(find(name));
    }
  }
  return [...all].slice(shipped.length);
}

function fillRoot(root: string, runtime: Runtime, sysroot: string): void {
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

  const libraries = systemLibraries(runtime, sysroot);
  for (const file of libraries) cpSync(file, join(root, "usr/lib64", basename(file)), { dereference: true });
  // Debian's Node keeps some of its built-in modules in files.
  const builtIns = join(runtime.node, "../../share/nodejs");
  if (existsSync(builtIns)) output("cp", "-a", builtIns, join(root, "usr/share"));
  // x86-64 looks for the loader in the one, and arm64 in the other.
  for (const link of ["lib64", "lib"]) symlinkSync("usr/lib64", join(root, link));

  const docs = join(root, "usr/share/doc/volready");
  const libc = readFileSync(join(root, "usr/lib64/libc.so.6"), "latin1");
  const glibcParts = libraries.map((file) => basename(file)).filter((name) => neededOfGlibc.test(name));
  write(
    join(docs, "LICENSE.glibc"),
    `==== glibc ${/release version (\d+\.\d+)/.exec(libc)?.[1]} (LGPL-2.1-or-later)\n\n` +
      `${glibcParts.join(", ")} in /usr/lib64 are the GNU C Library.\n`,
  );
  listComponents(docs);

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

  const architecture = architectures[runtime.arch].debian;
  const archive = join(directory, `volready-${manifest.version}-${architecture}.oci.tar`);
  const { sysroot } = await toolchain(runtime.arch);
  staged((stage) => {
    const [root, layer, layout] = [join(stage, "root"), join(stage, "layer.tar"), join(stage, "layout")];
    fillRoot(root, runtime, sysroot);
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

/** Puts the images of several architectures under one OCI index, and gives that index's digest. */
export function joinImages(images: Map<Runtime, string>, archive: string): string {
  return staged((layout) => {
    const manifests = [...images].map(([{ arch }, image]) => {
      tar("-xf", image, "-C", layout);
      const { mediaType, digest, size } = JSON.parse(readFileSync(join(layout, "index.json"), "utf8"))
        .manifests[0];
      return { mediaType, digest, size, platform: { os: "linux", architecture: architectures[arch].debian } };
    });
    const mediaType = "application/vnd.oci.image.index.v1+json";
    const indexOf = (entries: object[]) =>
      JSON.stringify({ schemaVersion: 2, mediaType, manifests: entries });
    const index = indexOf(manifests);
    const hash = createHash("sha256").update(index).digest("hex");
    write(join(layout, "blobs/sha256", hash), index);

    const digest = `sha256:${hash}`;
    const annotations = { "org.opencontainers.image.ref.name": imageName };
    write(join(layout, "index.json"), indexOf([{ mediaType, digest, size: index.length, annotations }]));
    tar("-cf", archive, "-C", layout, "oci-layout", "index.json", "blobs");
    return digest;
  });
}
