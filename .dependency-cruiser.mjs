// The layers of src/, from the bottom. Each may import only those before it.
const layers = [
  "package.ts",
  ...["util", "schema", "config", "native", "client", "tree", "host", "kubernetes"].map(below("platform")),
  ...["quota", "prepare", "usage", "operations.ts", "records", "jobs", "services", "tracking", "workers"].map(
    below("core"),
  ),
  ...["attach", "api", "csi", "nri", "hook"].map(below("adapters")),
  "daemon",
  ...["survey", "why", "doctor", "cli"].map(below("tools")),
  "index.ts",
];

function below(group) {
  return (name) => `${group}/${name}`;
}

const anyOf = (names) => `^src/(${names.join("|")})(/|$)`;

// An import that no line allows is an error, so a new folder must be given its place in the list.
export default {
  allowedSeverity: "error",
  allowed: [
    { from: {}, to: { pathNot: "^src/" } },
    ...layers.map((layer, at) => ({
      from: { path: anyOf([layer]) },
      to: { path: anyOf(layers.slice(0, at + 1)) },
    })),
  ],
  options: { doNotFollow: "node_modules", tsPreCompilationDeps: true },
};
