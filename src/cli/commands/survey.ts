import { resolve } from "node:path";
import { type Command, Option } from "commander";
import * as z from "zod/mini";
import { absolutePath, decimalNumber } from "../../config/values.ts";
import { parseRequest } from "../../schema/request.ts";
import type { Answer } from "../../survey/survey.ts";
import { explanationOf } from "../../util/errors.ts";
import { defaultKubeletDir } from "../../util/paths.ts";
import { printResult } from "../common.ts";
import { StatusLine } from "../supervise.ts";

interface Flags {
  kubeletDir: string;
  kubeconfig?: string;
  seconds: string;
  json?: boolean;
  measure?: string;
}

const flagsSchema = z.object({
  kubeletDir: absolutePath,
  kubeconfig: z.optional(absolutePath),
  seconds: decimalNumber(0.001, 3600),
});

const details = `
It needs no daemon and writes nothing. Run it as root, on a node.

Examples:
  volready survey
  volready survey --kubelet-dir /var/lib/k0s/kubelet --json`;

export function register(program: Command): void {
  program
    .command("survey")
    .description("estimate kubelet's wait for each volume on this node, and list what could go wrong")
    .option("--kubelet-dir <dir>", "kubelet's --root-dir", defaultKubeletDir)
    .option("--kubeconfig <file>", "to read the pods with (default: kubelet's)")
    .option("--seconds <n>", "read each volume for at most this long", "5")
    .option("--json", "print the result as JSON")
    .addOption(new Option("--measure <path>").hideHelp())
    .addHelpText("after", details)
    .action(run);
}

async function run(flags: Flags): Promise<void> {
  const settings = parseRequest(flagsSchema, {
    kubeletDir: flags.kubeletDir && resolve(flags.kubeletDir),
    kubeconfig: flags.kubeconfig && resolve(flags.kubeconfig),
    seconds: flags.seconds,
  });
  if (flags.measure) return answerParent(flags.measure, settings.seconds);

  const { survey } = await import("../../survey/survey.ts");
  const { describeSurvey } = await import("../text/survey.ts");
  const status = new StatusLine();
  const result = await survey({
    ...settings,
    measurer: (path) => [process.argv[1] ?? "", "survey", "--measure", path, "--seconds", flags.seconds],
    onVolume: (done, all) => status.show(`Reading volume ${done + 1} of ${all}`),
  }).finally(() => status.clear());
  printResult(flags, result, describeSurvey(result));
}

async function answerParent(path: string, seconds: number): Promise<void> {
  const { measure } = await import("../../survey/measure.ts");
  process.send?.("started");
  const answer: Answer = await measure(path, seconds).catch((error) => ({ problem: explanationOf(error) }));
  process.send?.(answer);
}
