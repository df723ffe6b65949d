// Builds every artefact of a release for both architectures, and signs them with cosign.
import { execFileSync } from "node:child_process";
import { mkdirSync, rmSync } from "node:fs";
import { join, resolve } from "node:path";
import { parseArgs } from "node:util";
import manifest from "../package.json" with { type: "json" };
import { buildDeb, buildRpm, buildTarball, writeChecksums } from "./release/archives.ts";
import { packageChart } from "./release/chart.ts";
import { buildImage, joinImages } from "./release/image.ts";
import { output } from "./release/prefix.ts";
import { architectures, isInstalled, type Runtime, runtimeFor } from "./release/runtime.ts";
import { writeSbom } from "./release/sbom.ts";
import { tool } from "./release/tools.ts";

const usage = `Usage: npm run release -- --key KEY [FLAGS]

  --key KEY           cosign's private key: a file, env://VARIABLE or the URI of a KMS key
  --push REPOSITORY   push the image there, sign it, and pin the chart to its digest
  --output DIR        where the files go (default: release)
  --arch ARCH         build only for x64 or for arm64 (default: both)
  --node-x64 FILE     ship this Node instead of conda-forge's
  --node-arm64 FILE   the same for arm64`;

/** The key alone vouches for a release, so nothing about a private build is sent to a public log. */
const withoutPublicServices = ["--use-signing-config=false", "--tlog-upload=false", "--yes"];

const say = (text: string): void => console.error(`release: ${text}`);

async function cosign(...args: string[]): Promise<void> {
  // It may ask for the key's password.
  execFileSync(await tool("cosign"), args, { stdio: ["inherit", "ignore", "inherit"] });
}

async function buildFiles(
  directory: string,
  runtimes: Runtime[],
): Promise<{ files: string[]; image: string; digest: string }> {
  const files: string[] = [];
  const images = new Map<Runtime, string>();
  for (const runtime of runtimes) {
    const architecture = architectures[runtime.arch].debian;
    say(`building the packages and the image for ${architecture}`);
    for (const build of [buildTarball, buildDeb, buildRpm]) files.push(build(directory, runtime));
    const image = await buildImage(directory, runtime);
    images.set(runtime, image);
    files.push(
      await writeSbom(image, join(directory, `volready-${manifest.version}-${architecture}.spdx.json`)),
    );
  }
  const image = join(directory, `volready-${manifest.version}.oci.tar`);
  const digest = joinImages(images, image);
  for (const part of images.values()) rmSync(part);
  return { files: [...files, image], image, digest };
}

async function release(): Promise<string[]> {
  const text = { type: "string" } as const;
  const { values } = parseArgs({
    options: {
      key: text,
      push: text,
      output: text,
      arch: text,
      "node-x64": text,
      "node-arm64": text,
      help: { type: "boolean" },
    },
  });
  if (values.help) return [usage];
  const { key, push: repository } = values;
  if (!key) throw new Error(`name the key to sign with; "cosign generate-key-pair" makes one\n\n${usage}`);
  if (repository !== undefined && !/^[^/@\s]+\/[a-z0-9._/-]+$/.test(repository)) {
    throw new Error("--push takes a repository with no tag, such as registry.example.com/volready");
  }
  const chosen = (["x64", "arm64"] as const).filter((arch) => arch === (values.arch ?? arch));
  if (chosen.length === 0) throw new Error("--arch takes x64 or arm64");
  const missing = ["micromamba", "dpkg-deb", "rpmbuild", "umoci", ...(repository ? ["skopeo"] : [])].filter(
    (program) => !isInstalled(program),
  );
  if (missing.length > 0) throw new Error(`install ${missing.join(" and ")} first`);
  // A wrong key or password should not cost a whole build.
  await cosign("public-key", `--key=${key}`);

  const runtimes: Runtime[] = [];
  for (const arch of chosen) runtimes.push(await runtimeFor(arch, values[`node-${arch}`]));
  const directory = resolve(values.output ?? "release");
  mkdirSync(directory, { recursive: true });
  const { files, image, digest } = await buildFiles(directory, runtimes);
  files.push(await packageChart(directory, repository ? { repository, digest } : undefined));

  const checksums = writeChecksums(directory, files);
  const signature = `${checksums}.sigstore.json`;
  await cosign("sign-blob", `--key=${key}`, ...withoutPublicServices, `--bundle=${signature}`, checksums);
  if (!repository) return [...files, checksums, signature];

  // Last, so that a build that fails publishes nothing.
  say(`pushing to ${repository}`);
  const tagged = `docker://${repository}:${manifest.version}`;
  output(
    "skopeo",
    "--insecure-policy",
    "copy",
    "--all",
    "--preserve-digests",
    `oci-archive:${image}`,
    tagged,
  );
  await cosign("sign", `--key=${key}`, ...withoutPublicServices, `${repository}@${digest}`);
  return [...files, checksums, signature, `${repository}@${digest}`];
}

try {
  console.log((await release()).join("\n"));
} catch (error) {
  say(error instanceof Error ? error.message : String(error));
  process.exitCode = 1;
}
