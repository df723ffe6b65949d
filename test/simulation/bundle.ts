// Bundles search.ts with the product, and puts the simulation's modules in place of those that reach the world.
//
//   node --import tsx test/simulation/bundle.ts            # prints the bundle's path
//   node --import tsx test/simulation/bundle.ts mutants    # bundles that entry of `otherEntries` instead
import { readFile } from "node:fs/promises";
import { join, resolve } from "node:path";
import { build, type Plugin } from "esbuild";

const here = import.meta.dirname;
const top = resolve(here, "../..");

const otherEntries: Record<string, string> = {
  mutants: "mutants/tests.ts",
  transcripts: "transcripts/print.ts",
};

/** By a package's name or a path in src/: the file in modules/ that stands in for it. */
const standIns: Record<string, string> = {
  "node:fs": "fs.ts",
  "node:fs/promises": "fs-promises.ts",
  "node:timers/promises": "timers-promises.ts",
  "node:crypto": "crypto.ts",
  "node:os": "os.ts",
  "node:net": "net.ts",
  "prom-client": "prom-client.ts",
  "src/platform/native/addon.ts": "addon.ts",
  "src/platform/kubernetes/client.ts": "api-client.ts",
  "src/adapters/csi/upstream.ts": "upstream.ts",
  "src/adapters/csi/relay.ts": "relay.ts",
  "src/adapters/nri/connection.ts": "nri-connection.ts",
};

/** A change to the product's source. `right` must occur exactly once in `file`. */
export interface Change {
  file: string;
  right: string;
  wrong: string;
}

const replacesEdges: Plugin = {
  name: "edges",
  setup: ({ onResolve }) =>
    onResolve({ filter: /./ }, ({ path, importer, resolveDir }) => {
      if (!importer.startsWith(join(top, "src/"))) return undefined;
      const standIn = standIns[path.startsWith(".") ? resolve(resolveDir, path).slice(top.length + 1) : path];
      return standIn ? { path: join(here, "modules", standIn) } : undefined;
    }),
};

export async function bundle(name = "search", change?: Change): Promise<string> {
  const outfile = join(top, "build/simulation", `${name}.mjs`);
  const plugins = [replacesEdges];
  if (change) {
    const parts = (await readFile(join(top, change.file), "utf8")).split(change.right);
    if (parts.length !== 2)
      throw new Error(
        `${change.file} has ${JSON.stringify(change.right)} ${parts.length - 1} times, not once`,
      );
    const load = () => ({ contents: parts.join(change.wrong), loader: "ts" as const });
    plugins.push({
      name: "change",
      setup: ({ onLoad }) => onLoad({ filter: new RegExp(`${change.file}$`) }, load),
    });
  }
  const entryPoints = [join(here, otherEntries[name] ?? "search.ts")];
  await build({
    entryPoints,
    outfile,
    bundle: true,
    platform: "node",
    format: "esm",
    packages: "external",
    plugins,
  });
  return outfile;
}

if (process.argv[1] === import.meta.filename) console.log(await bundle(process.argv[2]));
