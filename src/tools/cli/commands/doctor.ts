import type { Command } from "commander";
import { type CommonFlags, printResult, withCommonFlags } from "../common.ts";

export function register(program: Command): void {
  withCommonFlags(program.command("doctor"))
    .description("show what this node or a volume's filesystem supports, and how to fix what it lacks")
    .argument("[path]", "a volume to examine too; nothing in it is changed")
    .option("--config <file>", "the daemon's config (default: /etc/volready/config.yaml)")
    .addHelpText("after", "\nExamples:\n  volready doctor\n  volready doctor /mnt/data --json > report.json")
    .action(async (path: string | undefined, flags: CommonFlags & { config?: string }) => {
      const { examine, renderReport } = await import("../../doctor/report.ts");
      const report = await examine(path, flags);
      printResult(flags, report, renderReport(report, process.stdout.columns));
      process.exitCode = report.ok ? 0 : 1;
      // A call stuck on a dead mount would keep the process alive.
      process.stdout.write("", () => process.exit());
    });
}
