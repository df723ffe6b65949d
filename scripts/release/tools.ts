// The programs that a release needs and Debian lacks. Each is fetched from conda-forge at its first use.
import { join } from "node:path";
import { cached } from "./cache.ts";

const packages = {
  actionlint: "actionlint=1",
  // The flags that keep it away from Sigstore's public services differ between minor versions.
  cosign: "cosign>=3.0.4,<3.1",
  helm: "kubernetes-helm=4",
  syft: "syft=1",
};

/** The program's path. */
export async function tool(name: keyof typeof packages): Promise<string> {
  return join(
    await cached(name, join(import.meta.dirname, "recipes/tool.sh"), [], [name, packages[name]]),
    name,
  );
}
