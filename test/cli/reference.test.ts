import { execFileSync, spawnSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import { runCli } from "../support/cli.ts";
import { describeWith, program, useScratch } from "../support/needs.ts";

/** Presses Tab in an interactive zsh, which completes only on a terminal, and prints the line that results. */
const zshTab = `
zmodload zsh/zpty
zpty shell zsh -f -i
zpty -w shell "fpath=($1 \\$fpath); autoload -U compinit; compinit -u -D; volready() { print -r -- RAN: \\$@ :END }"
zpty -w shell "$2"$'\t'
zpty -r shell output '*RAN: [a-z]*:END*'
print -r -- \${\${output##*RAN: }%% :END*}`;

describeWith([program("bash", "zsh", "fish", "groff")], "help, completion and the manual", () => {
  const scratch = useScratch();
  const helps = new Map<string, string>();
  let home: string;
  const output = (command, ...args) =>
    execFileSync(command, args, { cwd: home, env: { PATH: process.env.PATH, HOME: home }, timeout: 60_000 })
      .toString()
      .trim();

  beforeAll(async () => {
    home = scratch().dir();
    for (const shell of ["bash", "zsh", "fish"]) {
      const file = shell === "zsh" ? "_volready" : `volready.${shell}`;
      writeFileSync(join(home, file), (await runCli(["completion", shell])).stdout);
    }
    const overview = (await runCli(["--help"])).stdout;
    helps.set("", overview);
    for (const [, name] of overview
      .split("Commands:")[1]
      .split("\n\n")[0]
      .matchAll(/^ {2}(?!help)(\w+)/gm)) {
      helps.set(name, (await runCli([name, "--help"])).stdout);
    }
  });

  const complete = {
    bash: (line) =>
      output(
        "bash",
        "-c",
        'source volready.bash; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _volready; echo "$COMPREPLY"',
        "-",
        ...line.split(" "),
      ),
    zsh: (line) => output("zsh", "-fc", zshTab, "-", home, line).split(" ").at(-1),
    fish: (line) => output("fish", "-Nc", `source volready.fish; complete -C '${line}'`).split("\t")[0],
  };

  it.each(Object.keys(complete))("%s completes commands, flags and their values", (shell) => {
    const lines = [
      "volready prep",
      "volready prepare /x --dry",
      "volready check --policy on",
      "volready completion fi",
    ];
    expect(lines.map(complete[shell])).toEqual(["prepare", "--dry-run", "on-root-mismatch", "fish"]);
  });

  it("fits every help in 80 columns", () => {
    expect(
      [...helps.values()].flatMap((help) => help.split("\n")).filter((line) => line.length > 80),
    ).toEqual([]);
  });

  it("has a manual that groff accepts, with every command and flag", async () => {
    const input = (await runCli(["manual"])).stdout;
    const page = spawnSync("groff", ["-man", "-ww", "-Tascii", "-P-cbou"], { input, encoding: "utf8" });
    expect(page.stderr).toBe("");
    expect([...helps.keys()]).toContain("prepare");
    for (const [name, help] of [...helps].slice(1)) {
      const section = page.stdout.split(/^ {3}volready /m).find((part) => part.startsWith(`${name} `));
      for (const [, flag] of help.matchAll(/^ {2}(--[a-z-]+)/gm)) expect(section).toContain(flag);
    }
  });
});
