// Surveys many nodes at once through the API server, with one short-lived pod on each.
import { setMaxListeners } from "node:events";
import type { V1Node } from "@kubernetes/client-node";
import { type ApiClient, requestLimitMs } from "../../../platform/kubernetes/client.ts";
import {
  type ClusterFlags,
  connectAsUser,
  listAll,
  refusalOf,
  withTimeLimit,
} from "../../../platform/kubernetes/one-off.ts";
import { messageOf, Refusal } from "../../../platform/util/errors.ts";
import { escapeName, quote } from "../../../platform/util/escape.ts";
import { withAdvice } from "../advice.ts";
import { readPods } from "../pods.ts";
import { annotateCommands, helmValuesFor } from "../values.ts";
import { type SurveyedVolume, surveyedVolume } from "../volume.ts";
import { hostPathInPod, type PodOptions } from "./pod.ts";
import { SurveyRun } from "./run.ts";

interface ClusterOptions extends PodOptions, ClusterFlags {
  /** A label selector for the nodes. */
  selector?: string;
  /** Where the pods run. */
  namespace: string;
  /** Ends the survey early. It then removes its pods, and gives what it has. */
  signal?: AbortSignal;
  onNode?(node: SurveyedNode, done: number, all: number): void;
  onStart?(all: number): void;
}

export interface SurveyedNode {
  name: string;
  /** How many volumes it has; absent where there is a `problem`. */
  volumes?: number;
  problem?: string;
}

export interface ClusterSurvey {
  nodes: SurveyedNode[];
  /** The worst wait first. */
  volumes: SurveyedVolume[];
  /** Helm values in YAML, unless there is nothing to gain. */
  values?: string;
  /** Shell commands that annotate the claims which need a setting. */
  commands?: string[];
  warnings: string[];
}

/** A node whose log never comes holds one until its time is up, so there must be many more than such nodes. */
const sockets = 128;

async function surveyNode(client: ApiClient, run: SurveyRun, node: V1Node, signal: AbortSignal) {
  const name = node.metadata?.name ?? "";
  const isReady = node.status?.conditions?.some(({ type, status }) => type === "Ready" && status === "True");
  if (!isReady) throw new Error("it is not Ready");

  const { hostPaths, factsOf, problems } = await readPods(client, name, signal);
  const mounted = [...new Set(hostPaths.map(({ path }) => path))];
  const { targets, answers } = await run.report(name, mounted, signal);
  const rows = [...targets, ...hostPaths].map(async (target): Promise<SurveyedVolume> => {
    const pathInPod =
      target.source === "hostPath" ? hostPathInPod(mounted.indexOf(target.path)) : target.path;
    return { node: escapeName(name), ...surveyedVolume(target, answers[pathInPod], await factsOf(target)) };
  });
  return { volumes: await Promise.all(rows), problems };
}

/** Refuses what would fail on every node, before any pod exists. */
async function nodesToSurvey(client: ApiClient, run: SurveyRun, options: ClusterOptions): Promise<V1Node[]> {
  const signal = withTimeLimit(options.signal, 3 * requestLimitMs);
  const labelSelector = ["kubernetes.io/os!=windows", options.selector ?? []].flat().join();
  const nodes = await listAll<V1Node>(client, "/api/v1/nodes", { labelSelector }, signal).catch((error) => {
    throw refusalOf(error, "use a kubeconfig that may list nodes");
  });
  if (nodes.length === 0) {
    throw new Refusal("not-found", `no Linux node matches ${quote(options.selector ?? "")}`);
  }
  await run.checkAdmission(signal).catch((error) => {
    throw refusalOf(error, "give --namespace one where you may create privileged pods");
  });
  return nodes;
}

export async function surveyCluster(options: ClusterOptions): Promise<ClusterSurvey> {
  const { context, namespace, timeoutSeconds } = options;
  const client = await connectAsUser(options, sockets);
  const run = new SurveyRun(client, namespace, options);
  const nodes: SurveyedNode[] = [];
  const volumes: SurveyedVolume[] = [];
  const warnings = new Set<string>();
  try {
    const chosen = await nodesToSurvey(client, run, options);
    options.onStart?.(chosen.length);
    const signal = withTimeLimit(options.signal, timeoutSeconds * 1000);
    setMaxListeners(0, signal);
    const whyStopped = (): string =>
      options.signal?.aborted
        ? "the survey was stopped before it had finished"
        : `it did not finish in ${timeoutSeconds} s`;

    const surveys = chosen.map(async (node) => {
      const result: SurveyedNode = { name: escapeName(node.metadata?.name ?? "") };
      try {
        const found = await surveyNode(client, run, node, signal);
        result.volumes = found.volumes.length;
        volumes.push(...found.volumes);
        const [problem] = found.problems;
        if (problem)
          warnings.add(`some facts about the volumes of node ${result.name} are missing: ${problem}`);
      } catch (error) {
        result.problem = signal.aborted ? whyStopped() : messageOf(error);
      }
      nodes.push(result);
      options.onNode?.(result, nodes.length, chosen.length);
    });
    await Promise.all(surveys);
  } finally {
    run.close();
    client.close();
  }
  if (run.leftBehind.length > 0) {
    const command = `kubectl delete pods -n ${escapeName(namespace)} -l ${run.selector} --force`;
    warnings.add(`some of the survey's pods are left (${run.leftBehind[0]}); remove them with: ${command}`);
  }
  const advised = withAdvice(volumes);
  return {
    nodes: nodes.sort((a, b) => (a.name < b.name ? -1 : 1)),
    volumes: advised,
    values: helmValuesFor(advised, options),
    commands: annotateCommands(advised, context),
    warnings: [...warnings],
  };
}
