// What would this node gain, and what could go wrong?
import { readdir } from "node:fs/promises";
import { withDefaultKubeconfig } from "../../platform/config/csi.ts";
import { readAccess } from "../../platform/kubernetes/access.ts";
import { ApiClient } from "../../platform/kubernetes/client.ts";
import { findNodeName } from "../../platform/kubernetes/node-name.ts";
import { messageOf } from "../../platform/util/errors.ts";
import { escapeName } from "../../platform/util/escape.ts";
import { withAdvice } from "./advice.ts";
import { type Measuring, measureEach } from "./apart.ts";
import { type PodFacts, readPods } from "./pods.ts";
import { findTargets, nodeRootOf, type Target } from "./targets.ts";
import { annotateCommands, configFor } from "./values.ts";
import { type SurveyedVolume, surveyedVolume } from "./volume.ts";

interface SurveyOptions extends Measuring {
  kubeletDir: string;
  kubeconfig?: string;
}

export interface Survey {
  /** The worst wait first. */
  volumes: SurveyedVolume[];
  /** A config in YAML, unless there is nothing to gain. */
  config?: string;
  /** Shell commands that annotate the claims which need a setting. */
  commands?: string[];
  warnings: string[];
}

const patienceMs = 10_000;
const assumption =
  "a pod that could not be read is taken to have an fsGroup and no fsGroupChangePolicy, and its hostPath claims are not listed";

/** kubelet names a pod's log directory NAMESPACE_NAME_UID, which takes no credentials to read. */
async function namesFromLogs(nodeRoot: string): Promise<Map<string | undefined, PodFacts>> {
  const directories = await readdir(`${nodeRoot}/var/log/pods`).catch(() => []);
  return new Map(
    directories.map((directory) => {
      const [namespace = "", name = "", uid] = escapeName(directory).split("_");
      return [uid, { pod: { namespace, name } }];
    }),
  );
}

/** Adds the hostPath claims to `mounted`, and gives the facts of each target, as far as the API server tells them. */
async function askApiServer(mounted: Target[], { kubeletDir, kubeconfig }: SurveyOptions) {
  const { env } = process;
  const where = { ...withDefaultKubeconfig({ kubeconfig }, kubeletDir, env), kubeletDir };
  const client = new ApiClient(() => readAccess(where, { env, root: "" }), env);
  const signal = AbortSignal.timeout(patienceMs);
  try {
    const node = await findNodeName(env.NODE_NAME?.trim() || undefined, client)(signal);
    const { hostPaths, factsOf, problems } = await readPods(client, node, signal);
    const targets = [...mounted, ...hostPaths];
    const facts = await Promise.all(targets.map(factsOf));
    if (facts.includes(undefined))
      problems.add(`node ${escapeName(node)} has no running pod for some volumes`);
    return { targets, facts, problem: [...problems][0] };
  } catch (error) {
    return { targets: mounted, facts: [], problem: mounted.length > 0 ? messageOf(error) : undefined };
  } finally {
    client.close();
  }
}

export async function survey(options: SurveyOptions): Promise<Survey> {
  const nodeRoot = nodeRootOf(options.kubeletDir);
  const { targets, facts, problem } = await askApiServer(await findTargets(options.kubeletDir), options);
  const fromLogs = await namesFromLogs(nodeRoot);
  const pathOf = ({ source, path }: Target): string => (source === "hostPath" ? nodeRoot + path : path);
  const answers = await measureEach(targets.map(pathOf), options);
  const volumes = withAdvice(
    targets.map((target, at) =>
      surveyedVolume(target, answers[pathOf(target)], facts[at] ?? fromLogs.get(target.podUid)),
    ),
  );
  return {
    volumes,
    config: configFor(volumes, options.kubeletDir.slice(nodeRoot.length)),
    commands: annotateCommands(volumes),
    warnings: problem ? [`${assumption}: ${problem}`] : [],
  };
}
