// completion and manual. Both are made from the definitions of the commands, so neither can fall behind.
import { Argument, type Command } from "commander";
import { Refusal } from "../../../platform/util/errors.ts";
import { alternatives } from "../../../platform/util/format.ts";
import { didYouMean } from "../../../platform/util/nearest.ts";
import { print, withValues } from "../common.ts";

const shells = ["bash", "zsh", "fish"] as const;

const completionExamples = `
The packages install these. Otherwise:
  source <(volready completion bash)
  volready completion zsh > ~/.zfunc/_volready
  volready completion fish > ~/.config/fish/completions/volready.fish`;

export function register(program: Command): void {
  program
    .command("completion")
    .description("print a shell's completion script")
    .addArgument(withValues(new Argument("<shell>", "the shell"), shells))
    .addHelpText("after", completionExamples)
    .action(async (typed: string) => {
      const shell = shells.find((known) => known === typed);
      if (!shell) {
        throw new Refusal(
          "invalid-request",
          `the shell must be ${alternatives(shells)}${didYouMean(typed, shells)}`,
        );
      }
      const { bash, zsh, fish } = await import("../reference/completion.ts");
      print({ bash, zsh, fish }[shell](program));
    });

  program
    .command("manual")
    .description("print the manual page, in roff")
    .addHelpText("after", "\nExample:\n  volready manual | man -l -")
    .action(async () => {
      const { manualOf } = await import("../reference/manual.ts");
      print(manualOf(program));
    });
}
