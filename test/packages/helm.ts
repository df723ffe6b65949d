import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { parseAllDocuments } from "yaml";
import { tool } from "../../scripts/release/tools.ts";
import { projectRoot } from "../support/run.ts";
import { documented } from "./documented.ts";

export const chart = "charts/volready";

/** Runs in the checkout. It sees no cluster but one that `--kubeconfig` names. */
export async function helm(...args: string[]): Promise<string> {
  // With no home, it would keep its cache of an API server in the checkout.
  const options = { cwd: projectRoot, env: { KUBECONFIG: "/dev/null", HOME: process.env.VOLREADY_PACKAGES } };
  return (await promisify(execFile)(await tool("helm"), args, options)).stdout;
}

/** The arguments of a Helm command as docs/install.md has it, with this checkout's chart. */
export function documentedArguments(command: "install" | "upgrade" | "uninstall"): string[] {
  const [, ...args] = documented("install", `helm ${command}`).replaceAll("'", "").split(" ");
  return args.map((word) => (word.endsWith(".tgz") ? chart : word));
}

/** The chart's objects by kind, and the parts of them that tests ask for most. */
export async function render(values: object, ...flags: string[]) {
  const text = await helm("template", "volready", chart, "--set-json", JSON.stringify(values), ...flags);
  const documents = parseAllDocuments(text).map((document) => document.toJS());
  const objects = Object.fromEntries(documents.map((object) => [object.kind, object]));
  const pod = objects.DaemonSet.spec.template.spec;
  const config: string = objects.ConfigMap.data["config.yaml"];
  return { objects, pod, config, daemon: pod.containers[0], guard: pod.initContainers?.[0] };
}
