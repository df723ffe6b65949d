// What the npm package needs beyond the bundle: the addon ready built, type declarations and licences.
import { execFileSync } from "node:child_process";
import { cpSync, rmSync } from "node:fs";
import { join } from "node:path";
import { checkout, locate } from "./release/modules.ts";
import { noticesOfBundled, prebuiltAddon, write } from "./release/prefix.ts";
import { builtAddon } from "./release/runtime.ts";

cpSync(builtAddon, join(checkout, prebuiltAddon(process.arch)));
write(join(checkout, "dist/LICENSE.modules"), noticesOfBundled());

const types = join(checkout, "dist/types");
rmSync(types, { recursive: true, force: true });
execFileSync(process.execPath, [join(locate("typescript"), "bin/tsc"), "-p", "tsconfig.build.json"], {
  cwd: checkout,
  stdio: ["ignore", process.stderr, process.stderr],
});
// They describe a CommonJS bundle, so that both `import` and `require` check.
write(join(types, "package.json"), '{ "type": "commonjs" }\n');
