import { existsSync } from "node:fs";
import { resolve } from "node:path";
import type { Command } from "commander";
import type { Guarded } from "../../../daemon/guard/guard.ts";
import type { Reloaded } from "../../../platform/schema/daemon.ts";
import { defaultSocket } from "../../../platform/schema/http.ts";
import { Refusal } from "../../../platform/util/errors.ts";
import { escapeName, quote } from "../../../platform/util/escape.ts";
import { type CommonFlags, printResult, withCommonFlags } from "../common.ts";

interface Flags extends CommonFlags {
  config?: string;
  kubeletDir?: string;
  startupTaint?: string;
}

const withConfig = (command: Command): Command =>
  command.option("--config <file>", "the daemon's config (default: /etc/volready/config.yaml)");

const withKubeletDir = (command: Command): Command =>
  withConfig(command).option("--kubelet-dir <dir>", "kubelet's directory; the config is then not read");

const configOf = async ({ config }: Flags) =>
  (await import("../../../platform/config/load.ts")).loadConfig({ config });

const kubeletDirOf = async (flags: Flags): Promise<string> =>
  flags.kubeletDir ? resolve(flags.kubeletDir) : (await configOf(flags)).kubeletDir;

/** With flags alone, the guard starts although the config is bad. */
async function guardedBy(flags: Flags): Promise<Guarded> {
  const { kubeletDir, startupTaint } = flags;
  const config: Guarded = kubeletDir
    ? { kubeletDir: resolve(kubeletDir), socket: defaultSocket }
    : await configOf(flags);
  return startupTaint ? { ...config, kubernetes: { ...config.kubernetes, startupTaint } } : config;
}

export function register(program: Command): void {
  withKubeletDir(program.command("guard"))
    .description("let kubelet reach its CSI drivers directly whenever the daemon is dead or hung")
    .option("--startup-taint <key>", "remove this taint from the node, if the daemon has not in two minutes")
    .action(async (flags: Flags) => {
      const stop = new AbortController();
      for (const signal of ["SIGTERM", "SIGINT", "SIGHUP"]) process.once(signal, () => stop.abort());
      // Node would open its debugger.
      process.on("SIGUSR1", () => {});
      const { guard } = await import("../../../daemon/guard/guard.ts");
      await guard(await guardedBy(flags), stop.signal);
    });

  withKubeletDir(withCommonFlags(program.command("detach")))
    .description("hand every CSI driver back to kubelet, until the daemon is reloaded or restarted")
    .action(async (flags: Flags) => {
      const kubeletDir = await kubeletDirOf(flags);
      if (!existsSync(kubeletDir)) {
        throw new Refusal("not-found", `there is no directory ${quote(kubeletDir)}`, {
          remedy: "name kubelet's with --config or --kubelet-dir",
        });
      }
      const detached = await (await import("../../../daemon/guard/detach.ts")).detach(kubeletDir);
      const lines = detached.map((endpoint) => `handed back ${escapeName(endpoint)}`);
      printResult(flags, { detached }, lines.join("\n") || "no driver was attached");
    });

  withConfig(withCommonFlags(program.command("reload")))
    .description("make the daemon read its config again, and undo a detach")
    .action(async (flags: Flags) => {
      const { callDaemon } = await import("../../../platform/client/http.ts");
      const socket = flags.socket || (await configOf(flags)).socket;
      const result = await callDaemon<Reloaded>(socket, "POST", "/v1/reload", { patienceSeconds: 60 });
      printResult(flags, result, `reloaded; changed: ${escapeName(result.changed.join(", ")) || "nothing"}`);
    });
}
