import { Command, CommanderError } from "commander";
import { version } from "../../package.ts";
import { messageOf, Refusal, refusalKinds } from "../../platform/util/errors.ts";
import { escapeName } from "../../platform/util/escape.ts";
import { fitted, print, printResult } from "./common.ts";

export type Commands = () => Promise<{ register(program: Command): void }>;

const overview = `
Examples:
  volready survey --cluster                 see what a cluster would gain
  volready why shop/postgres-0              learn why a pod waits, or waited
  volready prepare /mnt/data --group 2000   give a volume to a pod's group
  volready check /mnt/data --group 2000     see what differs
  volready usage /mnt/data                  bytes and inodes

Exit status: 0 done or skipped; 1 failures or differences; 2 refused, nothing
changed; 75 try again later; 128+N stopped by signal N.`;

function refusalOf(error: unknown): Refusal | undefined {
  if (error instanceof Refusal) return error;
  if (!(error instanceof CommanderError)) return undefined;
  const message = error.message.replace(/^error: /, "").replace(/\n\(Did you/, " (did you");
  return new Refusal("invalid-request", `${escapeName(message)}`, { remedy: "see --help" });
}

function report(error: unknown, json: boolean): number {
  if (error instanceof CommanderError && (error.exitCode === 0 || error.code === "commander.help")) {
    return error.exitCode === 0 ? 0 : 2;
  }
  const refusal = refusalOf(error);
  const message = refusal?.message ?? escapeName(messageOf(error));
  if (json) printResult({ json }, refusal ?? { error: { code: "internal", message } }, "");
  else process.stderr.write(fitted(`volready: ${message}\n`, "stderr"));
  return refusal ? refusalKinds[refusal.code].exit : 1;
}

export async function runProgram(args: string[], modules: Commands[]): Promise<void> {
  const program = new Command("volready")
    .description("Gets Kubernetes volumes ready: group, modes and SELinux label in one parallel pass.")
    .version(version)
    .addHelpText("after", overview)
    .configureOutput({ writeOut: (text) => print(text.replace(/\n$/, "")), outputError: () => {} })
    .exitOverride();
  try {
    for (const load of modules) (await load()).register(program);
    await program.parseAsync(args, { from: "user" });
  } catch (error) {
    process.exitCode = report(error, args.includes("--json"));
  }
}
