// Bundles the CLI and the library. One CommonJS file starts far faster than a tree of modules,
// and a hook or a skip pays for start-up on every call.
import { build, type Plugin } from "esbuild";
import manifest from "../package.json" with { type: "json" };
import { bundled } from "./release/modules.ts";

// commander loads node:child_process, and with it all of streams and sockets, for a feature that is not used here.
const childProcessOnDemand: Plugin = {
  name: "on-demand",
  setup(bundler) {
    bundler.onResolve({ filter: /^node:child_process$/ }, ({ path, importer }) =>
      importer.includes("/commander/") ? { path, namespace: "on-demand" } : undefined,
    );
    bundler.onLoad({ filter: /./, namespace: "on-demand" }, ({ path }) => ({
      contents: `module.exports = new Proxy({}, { get: (_, name) => require("${path}")[name] });`,
    }));
  },
};

// esbuild would leave an external import() as it is, and that starts Node's slower loader of ES modules.
const allCommandsApart: Plugin = {
  name: "apart",
  setup(bundler) {
    bundler.onResolve({ filter: /^\.\/all-commands\.ts$/ }, ({ path }) => ({ path, namespace: "apart" }));
    bundler.onResolve({ filter: /./, namespace: "apart" }, ({ path }) => ({ path, external: true }));
    bundler.onLoad({ filter: /./, namespace: "apart" }, () => ({
      contents: 'module.exports = require("./all-commands.cjs");',
    }));
  },
};

await build({
  entryPoints: {
    cli: "src/tools/cli/main.ts",
    "all-commands": "src/tools/cli/all-commands.ts",
    index: "src/index.ts",
  },
  outdir: "dist",
  outExtension: { ".js": ".cjs" },
  bundle: true,
  format: "cjs",
  platform: "node",
  target: "node20",
  external: Object.keys(manifest.dependencies).filter((name) => !bundled.includes(name)),
  define: { "import.meta.dirname": "__dirname" },
  plugins: [childProcessOnDemand, allCommandsApart],
  // Less to parse. Names stay, for stack traces.
  minifyWhitespace: true,
  minifySyntax: true,
  lineLimit: 200,
  logLevel: "warning",
});
