// volready(1), in the macros of man(7).
import type { Command } from "commander";

/** A line that starts with a dot or an apostrophe would be a request, and a plain hyphen may not be pasted. */
const roff = (text: string): string =>
  text
    .replaceAll("\\", "\\e")
    .replaceAll("-", "\\-")
    .replaceAll("'", "\\(aq")
    .replaceAll("`", "\\(ga")
    .replaceAll("~", "\\(ti")
    .replace(/^\./gm, "\\&.");

const sentence = (text: string): string => `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;
const item = (term: string, text: string): string[] => [".TP", `\\fB${roff(term)}\\fR`, roff(text)];

/** What `--help` prints below the options: paragraphs, and indented lines that must stay as they are. */
function notesOf(command: Command): string[] {
  let printed = "";
  command.configureOutput({ writeOut: (text) => (printed += text) }).outputHelp();
  const notes = printed.slice(command.helpInformation().length).trim();
  return (notes.match(/(?:^ {2}.*\n?)+|(?:^\S.*\n?)+/gm) ?? []).flatMap((block) =>
    block.startsWith(" ") ? [".nf", roff(block.trimEnd()), ".fi"] : [".PP", roff(block.trimEnd())],
  );
}

function sectionOf(command: Command): string[] {
  const help = command.createHelp();
  return [
    `.SS "${roff(help.commandUsage(command))}"`,
    roff(sentence(command.description())),
    ...help.visibleArguments(command).flatMap((each) => item(each.name(), help.argumentDescription(each))),
    ...command.options
      .filter(({ hidden }) => !hidden)
      .flatMap((option) => item(option.flags, help.optionDescription(option))),
    ...notesOf(command),
  ];
}

export function manualOf(program: Command): string {
  return [
    `.TH VOLREADY 1 "" "volready ${program.version()}" "User Commands"`,
    ".nh",
    ".ad l",
    ".SH NAME",
    "volready \\- get Kubernetes volumes ready for their pods",
    ".SH SYNOPSIS",
    "\\fBvolready\\fR \\fIcommand\\fR [\\fIoptions\\fR]",
    ".SH DESCRIPTION",
    roff(program.description()),
    ...notesOf(program),
    ".SH COMMANDS",
    ...program.commands.flatMap(sectionOf),
    ".SH FILES",
    ...item("/etc/volready/config.yaml", "The daemon's config."),
    ...item("/run/volready/volready.sock", "The daemon's socket."),
    ...item("/var/lib/volready", "Its records."),
    ".SH SEE ALSO",
    ".BR chown (1),",
    ".BR chcon (1),",
    ".BR du (1)",
  ].join("\n");
}
