import { realpath } from "node:fs/promises";
import { resolve } from "node:path";

/** Spells `path` for a process with another working directory, naming what the kernel would find here. */
export async function absolutePath(path: string): Promise<string> {
  // Resolving an empty path would name the working directory. It is left to be refused.
  if (path === "") return path;
  const names = path.split("/");
  const afterDots = names.lastIndexOf("..") + 1;
  if (afterDots === 0) return resolve(path);
  // After a symlink, ".." leads elsewhere than its spelling suggests.
  const head = await realpath(names.slice(0, afterDots).join("/")).catch(() => undefined);
  if (head) return resolve(head, ...names.slice(afterDots));
  return path.startsWith("/") ? path : `${process.cwd()}/${path}`;
}
