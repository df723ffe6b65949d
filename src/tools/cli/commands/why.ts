import type { Command } from "commander";
import type { ClusterFlags } from "../../../platform/kubernetes/one-off.ts";
import { Refusal } from "../../../platform/util/errors.ts";
import { quote } from "../../../platform/util/escape.ts";
import { printUnfitted } from "../common.ts";
import { describeWhy } from "../text/why.ts";

const details = `
Run it wherever you have a kubeconfig that may read the pod and its events. It
says more if it may also read claims, PersistentVolumes and volready's pods.`;

export function register(program: Command): void {
  program
    .command("why")
    .description("say who prepared each volume of a pod, how long that took, and what to do next")
    .argument("<pod>", "NAMESPACE/POD")
    .option("--kubeconfig <file>", "default: $KUBECONFIG, or ~/.kube/config")
    .option("--context <name>", "the kubeconfig's context")
    .option("--json", "print the result as JSON")
    .addHelpText("after", details)
    .action(async (pod: string, flags: ClusterFlags & { json?: boolean }) => {
      const [, namespace, name] = /^([a-z0-9][a-z0-9-]*)\/([a-z0-9][a-z0-9.-]*)$/.exec(pod) ?? [];
      if (!namespace || !name) {
        throw new Refusal("invalid-request", `${quote(pod)} is not the name of a pod`, {
          remedy: "give NAMESPACE/POD, as in default/postgres-0",
        });
      }
      const { readEvidence } = await import("../../why/evidence.ts");
      const { explainPod } = await import("../../why/explain.ts");
      const result = explainPod(await readEvidence(namespace, name, flags));
      printUnfitted(flags, result, describeWhy(result));
    });
}
