#!/usr/bin/env node
// Node parses all of a file before it runs any. So this bundle holds only the commands that a pod may wait for,
// and all-commands.ts is built into another.
async function main(args: string[]): Promise<void> {
  const [name = ""] = args;
  if (!["prepare", "check", "usage", "hook"].includes(name)) {
    return (await import("./all-commands.ts")).runAnyCommand(args);
  }
  const { runProgram } = await import("./program.ts");
  return runProgram(args, [
    () => (name === "hook" ? import("./commands/hook.ts") : import("./commands/tree.ts")),
  ]);
}

void main(process.argv.slice(2));
