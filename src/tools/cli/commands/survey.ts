import { resolve } from "node:path";
import { type Command, Option } from "commander";
import * as z from "zod/mini";
import { version } from "../../../package.ts";
import { absolutePath, decimalNumber } from "../../../platform/config/values.ts";
import { parseRequest } from "../../../platform/schema/request.ts";
import { explanationOf } from "../../../platform/util/errors.ts";
import { counted } from "../../../platform/util/format.ts";
import { defaultKubeletDir } from "../../../platform/util/paths.ts";
import type { Answer, Measuring } from "../../survey/apart.ts";
import { print, printUnfitted } from "../common.ts";
import { StatusLine, supervise } from "../supervise.ts";

interface Flags {
  kubeletDir: string;
  kubeconfig?: string;
  seconds: string;
  json?: boolean;
  cluster?: boolean;
  selector?: string;
  context?: string;
  namespace: string;
  image: string;
  pullSecret?: string;
  timeout: string;
  /** The survey passes these three to the processes and pods that it starts. */
  measure?: string;
  report?: boolean;
  claim: string[];
}

const flagsSchema = z.object({
  kubeletDir: absolutePath,
  kubeconfig: z.optional(absolutePath),
  seconds: decimalNumber(0.001, 3600),
  timeout: decimalNumber(1, 86_400),
});
type Settings = z.infer<typeof flagsSchema>;

const details = `
It needs no daemon and changes no volume. Run it as root on a node, or with
--cluster wherever you have a kubeconfig. That runs one pod on each node, and
removes it again.

Examples:
  volready survey --cluster --image registry.example.com/volready:${version}
  volready survey --kubelet-dir /var/lib/k0s/kubelet --json`;

const ofCluster = (flags: string, meaning: string): Option =>
  new Option(flags, meaning).implies({ cluster: true });

export function register(program: Command): void {
  program
    .command("survey")
    .description("say what each claim of this node or of a cluster would gain, and which settings it needs")
    .option("--kubelet-dir <dir>", "kubelet's --root-dir", defaultKubeletDir)
    .option("--kubeconfig <file>", "default: kubelet's, or yours with --cluster")
    .option("--seconds <n>", "read each volume for at most this long", "5")
    .option("--json", "print the result as JSON")
    .option("--cluster", "survey every node, through the API server")
    .addOption(ofCluster("--selector <labels>", "only the nodes that match this selector"))
    .addOption(ofCluster("--context <name>", "the kubeconfig's context"))
    .addOption(ofCluster("--namespace <name>", "where the pods run").default("kube-system"))
    .addOption(ofCluster("--image <name>", "the pods' image").default(`localhost/volready:${version}`))
    .addOption(ofCluster("--pull-secret <name>", "the secret to pull it with"))
    .addOption(ofCluster("--timeout <seconds>", "give up on a node after this long").default("300"))
    .addOption(new Option("--measure <path>").hideHelp())
    .addOption(new Option("--report").hideHelp())
    .addOption(
      new Option("--claim <path>")
        .argParser((path, earlier: string[]) => [...earlier, path])
        .default([])
        .hideHelp(),
    )
    .addHelpText("after", details)
    .action(run);
}

async function run(flags: Flags): Promise<void> {
  const settings = parseRequest(flagsSchema, {
    kubeletDir: flags.kubeletDir && resolve(flags.kubeletDir),
    kubeconfig: flags.kubeconfig && resolve(flags.kubeconfig),
    seconds: flags.seconds,
    timeout: flags.timeout,
  });
  if (flags.measure) return answerParent(flags.measure, settings.seconds);
  if (flags.cluster) return runOnCluster(flags, settings);

  const measuring: Measuring = {
    seconds: settings.seconds,
    measurer: (path) => [process.argv[1] ?? "", "survey", "--measure", path, "--seconds", flags.seconds],
  };
  if (flags.report) {
    const { reportNode } = await import("../../survey/cluster/report.ts");
    print(JSON.stringify(await reportNode(settings.kubeletDir, flags.claim, measuring)));
    return;
  }

  const { survey } = await import("../../survey/survey.ts");
  const { describeSurvey } = await import("../text/survey.ts");
  const status = new StatusLine();
  const result = await survey({
    ...settings,
    ...measuring,
    onVolume: (done, all) => status.show(`Reading volume ${done + 1} of ${all}`),
  }).finally(() => status.clear());
  printUnfitted(flags, result, describeSurvey(result));
}

async function runOnCluster(flags: Flags, settings: Settings): Promise<void> {
  const { surveyCluster } = await import("../../survey/cluster/cluster.ts");
  const { describeClusterSurvey } = await import("../text/survey.ts");
  const status = new StatusLine();
  const tell = (text: string): void => {
    if (process.stderr.isTTY) status.show(text);
    else process.stderr.write(`${text}\n`);
  };
  const result = await supervise(({ signal }) =>
    surveyCluster({
      ...flags,
      ...settings,
      timeoutSeconds: settings.timeout,
      signal,
      onStart: (all) => tell(`Surveying ${counted(all, "node")}`),
      onNode: ({ name, volumes = 0, problem }, done, all) =>
        tell(`${done} of ${all}, ${name}: ${problem ?? counted(volumes, "volume")}`),
    }).finally(() => status.clear()),
  );
  if (!result) return;
  printUnfitted(flags, result, describeClusterSurvey(result));
  if (result.nodes.some(({ problem }) => problem)) process.exitCode ??= 1;
}

async function answerParent(path: string, seconds: number): Promise<void> {
  const { measure } = await import("../../survey/measure.ts");
  process.send?.("started");
  const answer: Answer = await measure(path, seconds).catch((error) => ({ problem: explanationOf(error) }));
  process.send?.(answer);
}
