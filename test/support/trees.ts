import { closeSync, mkdirSync, openSync } from "node:fs";
import { join } from "node:path";

/** Fills `root` with directories d0, d1, … that each hold empty files f0, f1, …. Returns the count of names, with the root. */
export function fillTree(root: string, directories: number, filesEach: number): number {
  for (let directory = 0; directory < directories; directory++) {
    mkdirSync(join(root, `d${directory}`), 0o755);
    fillDirectory(join(root, `d${directory}`), filesEach);
  }
  return 1 + directories * (1 + filesEach);
}

export function fillDirectory(directory: string, files: number): void {
  for (let file = 0; file < files; file++) closeSync(openSync(`${directory}/f${file}`, "w", 0o644));
}
