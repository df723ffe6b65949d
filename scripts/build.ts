// Bundles the CLI and the library. One CommonJS file starts far faster than a tree of modules,
// and a hook or a skip pays for start-up on every call.
import { build } from "esbuild";
import manifest from "../package.json" with { type: "json" };
import { bundled } from "./release/modules.ts";

await build({
  entryPoints: { cli: "src/cli/main.ts", index: "src/index.ts" },
  outdir: "dist",
  outExtension: { ".js": ".cjs" },
  bundle: true,
  format: "cjs",
  platform: "node",
  target: "node20",
  external: Object.keys(manifest.dependencies).filter((name) => !bundled.includes(name)),
  define: { "import.meta.dirname": "__dirname" },
  logLevel: "warning",
});
