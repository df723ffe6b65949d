// The software bill of materials of an image. The packages hold the same software, less the system's libraries.
import { execFileSync } from "node:child_process";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import manifest from "../../package.json" with { type: "json" };
import { write } from "./prefix.ts";
import { tool } from "./tools.ts";

const packageTypes: Record<string, string> = { "LICENSE.modules": "npm", "LICENSE.node": "conda" };

/**
 * A scanner cannot recognise a module inside the bundle, or a library without its package's record.
 * The licence notices in `directory` name them all, so this repeats those names there as CycloneDX.
 */
export function listComponents(directory: string): void {
  const notices = readdirSync(directory).filter((name) => name.startsWith("LICENSE."));
  const components = notices.flatMap((file) =>
    [...readFileSync(join(directory, file), "utf8").matchAll(/^==== (\S+) (\S+) \((.*)\)$/gm)].map(
      ([, name = "", version, licence]) => ({
        type: "library",
        name,
        version,
        licenses: [{ license: { name: licence } }],
        purl: `pkg:${packageTypes[file] ?? "generic"}/${name.replace("@", "%40")}@${version}`,
      }),
    ),
  );
  const list = { bomFormat: "CycloneDX", specVersion: "1.5", version: 1, components };
  write(join(directory, "components.cdx.json"), JSON.stringify(list));
}

/** Writes the SBOM of an image's archive as SPDX. */
export async function writeSbom(image: string, path: string): Promise<string> {
  const args = [
    ...["scan", `oci-archive:${image}`, "--quiet", `--output=spdx-json=${path}`],
    "--override-default-catalogers=sbom-cataloger,binary-classifier-cataloger",
    ...[`--source-name=${manifest.name}`, `--source-version=${manifest.version}`],
  ];
  const env = { ...process.env, SYFT_CHECK_FOR_APP_UPDATE: "false" };
  execFileSync(await tool("syft"), args, { env, stdio: "pipe" });
  return path;
}
