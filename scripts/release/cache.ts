import { execFile } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, mkdirSync, readFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import { promisify } from "node:util";

export const cacheDirectory: string = join(
  process.env.XDG_CACHE_HOME || join(homedir(), ".cache"),
  "volready",
);

// Runs under a lock. The finished directory appears in one rename, so a killed build is never used.
const buildOnce = `
  target=$1; shift
  [ ! -d "$target" ] || exit 0
  rm -rf --one-file-system "$target.partial"
  mkdir "$target.partial"
  (cd "$target.partial" && "$@")
  mv "$target.partial" "$target"`;

/**
 * The directory that the bash script `recipe` fills when run inside it. It is built on first use,
 * and again whenever the recipe, its `args` or one of the files in `inputs` changes.
 */
export async function cached(
  name: string,
  recipe: string,
  inputs: string[] = [],
  args: string[] = [],
): Promise<string> {
  const hash = createHash("sha256").update(args.join("\0"));
  for (const file of [recipe, ...inputs]) hash.update(readFileSync(file));
  const target = join(cacheDirectory, `${name}-${hash.digest("hex").slice(0, 16)}`);
  if (existsSync(target)) return target;

  mkdirSync(cacheDirectory, { recursive: true });
  await promisify(execFile)(
    "flock",
    [`${target}.lock`, "bash", "-ec", buildOnce, name, target, "bash", recipe, ...args],
    { env: { ...process.env, PATH: `${process.env.PATH}:/usr/sbin:/sbin` }, maxBuffer: 64 << 20 },
  ).catch((error) => {
    throw new Error(`could not build ${name}:\n${error.stderr || error.message}`);
  });
  return target;
}
