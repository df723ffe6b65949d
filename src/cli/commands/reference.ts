// completion and manual. Both are made from the definitions of the commands, so neither can fall behind.
import { Argument, type Command } from "commander";
import { printResult } from "../common.ts";

const completionExamples = `
The packages install these. Otherwise:
  source <(volready completion bash)
  volready completion zsh > ~/.zfunc/_volready
  volready completion fish > ~/.config/fish/completions/volready.fish`;

export function register(program: Command): void {
  program
    .command("completion")
    .description("print a shell's completion script")
    .addArgument(new Argument("<shell>", "the shell").choices(["bash", "zsh", "fish"]))
    .addHelpText("after", completionExamples)
    .action(async (shell: "bash" | "zsh" | "fish") => {
      const scripts = await import("../reference/completion.ts");
      printResult({}, undefined, scripts[shell](program));
    });

  program
    .command("manual")
    .description("print the manual page, in roff")
    .addHelpText("after", "\nExample:\n  volready manual | man -l -")
    .action(async () => {
      const { manualOf } = await import("../reference/manual.ts");
      printResult({}, undefined, manualOf(program));
    });
}
