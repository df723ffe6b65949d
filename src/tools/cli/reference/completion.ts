// Completion scripts. They are static, so a press of Tab starts no process.
import type { Command, Option } from "commander";

/** What may follow a flag or a command. */
type Value = { choices: readonly string[] } | "files" | "other";

const pathNames = /[<[](path|dir|file)[>\]]/;

function valueAfter({ argChoices, flags, required }: Option): Value | undefined {
  if (argChoices) return { choices: argChoices };
  if (!required) return undefined;
  return pathNames.test(flags) ? "files" : "other";
}

function operandOf({ registeredArguments: [first] }: Command): Value | undefined {
  if (first?.argChoices) return { choices: first.argChoices };
  return first && (first.name() === "path" ? "files" : "other");
}

const optionsOf = (command: Command): Option[] => command.createHelp().visibleOptions(command);
const commandsOf = (program: Command): Command[] => program.createHelp().visibleCommands(program);
const flagsOf = (command: Command): string[] => optionsOf(command).flatMap(({ long }) => long ?? []);

export function bash(program: Command): string {
  const offer = (value?: Value): string => {
    if (value === "files") return "compopt -o default 2> /dev/null";
    return typeof value === "object" ? `words="${value.choices.join(" ")}"` : ":";
  };
  const cases = commandsOf(program).flatMap((command) => [
    ...optionsOf(command)
      .filter(valueAfter)
      .map((option) => `"${command.name()} ${option.long} "*) ${offer(valueAfter(option))} ;;`),
    `"${command.name()} "*" -") words="${flagsOf(command).join(" ")}" ;;`,
    `"${command.name()} "*) ${offer(operandOf(command))} ;;`,
  ]);
  const first = [...commandsOf(program).map((command) => command.name()), ...flagsOf(program)];
  return `_volready() {
  local current=\${COMP_WORDS[COMP_CWORD]} previous=\${COMP_WORDS[COMP_CWORD - 1]} words=
  # bash splits --flag=value into three words.
  if [[ $current == = ]]; then current=; elif [[ $previous == = ]]; then previous=\${COMP_WORDS[COMP_CWORD - 2]}; fi
  if ((COMP_CWORD == 1)); then
    words="${first.join(" ")}"
  else
    case "\${COMP_WORDS[1]} $previous \${current:0:1}" in
      ${cases.join("\n      ")}
    esac
  fi
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}
complete -F _volready volready`;
}

export function zsh(program: Command): string {
  const quoted = (text: string): string => `'${text.replaceAll("'", "'\\''")}'`;
  const action = (value: Value): string => {
    if (value === "files") return "_files";
    return value === "other" ? " " : `(${value.choices.join(" ")})`;
  };
  const specOf = (option: Option): string => {
    const value = valueAfter(option);
    const description = option.description.replace(/[[\]:\\]/g, "\\$&");
    const repeats = option.description.includes("(repeats)") ? "*" : "";
    return `${repeats}${option.long}${value ? "=" : ""}[${description}]${value ? `:value:${action(value)}` : ""}`;
  };
  const cases = commandsOf(program).map((command) => {
    const operand = operandOf(command);
    const specs = [...optionsOf(command).map(specOf), ...(operand ? [`1:argument:${action(operand)}`] : [])];
    return `${command.name()}) _arguments \\\n      ${specs.map(quoted).join(" \\\n      ")} ;;`;
  });
  const commands = commandsOf(program).map((command) => quoted(`${command.name()}:${command.description()}`));
  return `#compdef volready
_volready() {
  if ((CURRENT == 2)); then
    local -a commands=(
      ${commands.join("\n      ")}
    )
    _describe command commands
    return
  fi
  shift words
  ((CURRENT--))
  case $words[1] in
    ${cases.join("\n    ")}
  esac
}
# Autoloaded from fpath, this file is itself the function's first run.
if [[ $funcstack[1] == _volready ]]; then _volready "$@"; else compdef _volready volready; fi`;
}

export function fish(program: Command): string {
  const quoted = (text: string): string => `'${text.replace(/['\\]/g, "\\$&")}'`;
  const offer = (value?: Value): string => {
    if (value === "files") return " -F";
    return typeof value === "object" ? ` -a ${quoted(value.choices.join(" "))}` : "";
  };
  const lines = commandsOf(program).flatMap((command) => {
    const within = `-n '__fish_seen_subcommand_from ${command.name()}'`;
    const operand = offer(operandOf(command));
    return [
      `-n __fish_use_subcommand -a ${command.name()} -d ${quoted(command.description())}`,
      ...(operand ? [within + operand] : []),
      ...optionsOf(command).map((option) => {
        const value = valueAfter(option);
        const takes = value ? `${value === "files" ? " -r" : " -x"}${offer(value)}` : "";
        return `${within} -l ${option.long?.slice(2)}${takes} -d ${quoted(option.description)}`;
      }),
    ];
  });
  return ["-f", ...lines].map((line) => `complete -c volready ${line}`).join("\n");
}
