// What the survey's pod prints on a node, and the command that started it reads from the pod's log.
import { version } from "../../../package.ts";
import { printable } from "../../../platform/util/escape.ts";
import { type Answer, type Measuring, measureEach } from "../apart.ts";
import { findTargets, type Target } from "../targets.ts";

export interface NodeReport {
  /** The two ends may be different builds, and only the same version is sure to agree on these fields. */
  version: string;
  targets: Target[];
  /** By the path in the pod. */
  answers: Record<string, Answer>;
}

/** `hostPaths` are the places where the pod has the node's hostPath claims. */
export async function reportNode(
  kubeletDir: string,
  hostPaths: string[],
  measuring: Measuring,
): Promise<NodeReport> {
  const targets = await findTargets(kubeletDir);
  const answers = await measureEach([...targets.map(({ path }) => path), ...hostPaths], measuring);
  return { version, targets, answers };
}

/** A node's report goes to a terminal, so it may hold no control character even if that node was broken into. */
export function checkedReport(log: unknown): NodeReport {
  const report = JSON.parse(JSON.stringify(log), (_, value: unknown) =>
    typeof value === "string" ? printable(value) : value,
  );
  if (report?.version === version) return report;
  throw new Error(
    `the image is volready ${report?.version ?? "of another version"}, and this command is ${version}`,
  );
}
