// The table of docs/modes.md. Each row's example is run, so that the manual cannot drift from the rule.
import { readFileSync } from "node:fs";
import { projectRoot, shell } from "./run.ts";

/** A script that makes `entry` as `ls -ln` shows it, as in "drwx------ 7:7". */
function scriptFor(shown: string): string {
  const [, type, bits, acl, ids] = /^(.)(.{9})(\+?) (.*)$/.exec(shown);
  const mode = Number.parseInt(bits.replace(/[a-z]/g, "1").replaceAll("-", "0"), 2).toString(8);
  const make = type === "d" ? "mkdir entry; touch entry/below" : "touch entry";
  return `${make}; chown ${ids} entry; chmod ${mode} entry${acl && "; setfacl -m u:9:r entry"}`;
}

export const modesTable = readFileSync(`${projectRoot}/docs/modes.md`, "utf8")
  .split("\n")
  .filter((line) => /^\| `/.test(line))
  .slice(1)
  .map((line) => {
    const [when, rule, users, before, after] = line.replaceAll("`", "").slice(2, -2).split(" | ");
    const [modes, situation] = when.split(", ");
    const example = { script: scriptFor(before), isDirectory: before.startsWith("d") };
    return { modes, situation, rule, users, ...example, after: after === "the same" ? before : after };
  });

export function shownEntry(directory: string): string {
  const [mode, , uid, gid] = shell(directory, "ls -ldn entry").split(/ +/);
  return `${mode} ${uid}:${gid}`;
}
