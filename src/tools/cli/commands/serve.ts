import { type Command, Option } from "commander";
import type { ConfigFlags } from "../../../platform/config/load.ts";
import { print } from "../common.ts";

export function register(program: Command): void {
  program
    .command("serve")
    .description("run the daemon")
    .option("--config <file>", "YAML config (default: /etc/volready/config.yaml, if it exists)")
    .addOption(new Option("--socket <path>", "overrides the config's socket").env("VOLREADY_SOCKET"))
    .addOption(new Option("--state-dir <dir>", "overrides the config's stateDir").env("VOLREADY_STATE_DIR"))
    .option("--threads <n>", "overrides the config's threads")
    .option("--check", "check the config, print it with its defaults as JSON, and exit")
    .option("--json", "print a refusal to start as JSON; the log always is")
    .addHelpText("after", "\nExamples:\n  volready serve --config ./config.yaml\n  volready serve --check")
    .action(run);
}

async function run(flags: ConfigFlags & { check?: boolean }): Promise<void> {
  const { loadConfig } = await import("../../../platform/config/load.ts");
  const config = await loadConfig(flags);
  if (flags.check) return void print(JSON.stringify(config, undefined, 2));

  const stopRequested = new Promise<string>((resolve) => {
    for (const signal of ["SIGTERM", "SIGINT", "SIGHUP"]) process.once(signal, resolve);
  });
  // Node would open its debugger on a loopback port, and so hand root to every local user.
  process.on("SIGUSR1", () => {});
  const { serve } = await import("../../../daemon/serve.ts");
  await serve(config, stopRequested, () => loadConfig(flags));
  // Calls stuck on a dead mount, and clients that stay connected, would keep the process alive.
  process.exit(0);
}
