import { readFileSync } from "node:fs";
import { join } from "node:path";
import { projectRoot } from "../support/run.ts";

/** The first shell command in a page of docs/ that starts with `start`, so that a test runs it as it is written. */
export function documented(page: string, start: string): string {
  const text = readFileSync(join(projectRoot, "docs", `${page}.md`), "utf8");
  const commands = [...text.matchAll(/^ *```sh\n(.*?)```/gms)].flatMap(([, block = ""]) =>
    block.replace(/ *\\\n */g, " ").split("\n"),
  );
  const command = commands.map((line) => line.trim()).find((line) => line.startsWith(start));
  if (!command) throw new Error(`docs/${page}.md has no command that starts with "${start}"`);
  return command;
}
