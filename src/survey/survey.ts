// What would this node gain, and what could go wrong?
import { fork } from "node:child_process";
import { on } from "node:events";
import type { StrategyName } from "../schema/results.ts";
import { within } from "../util/async.ts";
import { escapeName } from "../util/escape.ts";
import { defaultKubeletDir } from "../util/paths.ts";
import type { Measurement } from "./measure.ts";
import { type PodFacts, readPods } from "./pods.ts";
import { findTargets, nodeRootOf } from "./targets.ts";

export interface SurveyOptions {
  kubeletDir: string;
  kubeconfig?: string;
  /** How long each volume is read for, at most. */
  seconds: number;
  /** The script and the arguments that `measure` a path, and send the parent process "started", then an `Answer`. */
  measurer(path: string): [script: string, ...args: string[]];
  onVolume?(done: number, all: number): void;
}

export type Answer = Measurement | { problem: string };

export interface SurveyedVolume extends PodFacts, Partial<Omit<Measurement, "inodes" | "kubeletSeconds">> {
  path: string;
  volume: string;
  driver?: string;
  /** Both are null where there is a `problem`. */
  inodes: number | null;
  kubeletSeconds: number | null;
  /** How volready would serve the pod's next start. */
  strategy?: Exclude<StrategyName, "mapped" | "scanned"> | "none";
  problem?: string;
}

export interface Survey {
  /** The worst wait first. */
  volumes: SurveyedVolume[];
  /** A config to start from, in YAML. */
  config?: string;
  warnings: string[];
}

/** Node's own start, on a node that is short of processor time. It touches no volume. */
const startSeconds = 60;
/** For the root to open, and the last call to return. */
const graceSeconds = 5;

/** A call on a hung mount can outlast even SIGKILL, and would keep this process and its output open. */
async function measureApart(path: string, { measurer, seconds }: SurveyOptions): Promise<Answer> {
  const [script, ...args] = measurer(path);
  const child = fork(script, args, { stdio: ["ignore", "ignore", "ignore", "ipc"] });
  const messages = on(child, "message", { close: ["disconnect"] });
  const patience = seconds + graceSeconds;
  try {
    const started = await within(startSeconds * 1000, messages.next());
    if (!started) return { problem: `the process to read it did not start in ${startSeconds} s` };
    const answer = await within(patience * 1000, messages.next());
    if (!answer) return { problem: `no answer in ${patience} s; its mount may be hung` };
    return answer.done ? { problem: "the process that read it ended with no result" } : answer.value[0];
  } finally {
    child.kill("SIGKILL");
    child.channel?.unref();
    child.unref();
  }
}

/** An unread pod is taken for the commonest kind, which has the root's group and no fsGroupChangePolicy. */
function strategyFor(
  { readOnly, preparedFor }: Measurement,
  { fsGroup, policy, takesFsGroup }: PodFacts,
): SurveyedVolume["strategy"] {
  if (readOnly || fsGroup === null || takesFsGroup === false) return "none";
  if (preparedFor === undefined || preparedFor !== (fsGroup ?? preparedFor)) return "walked";
  return policy === "on-root-mismatch" ? "skipped" : "swept";
}

/** Where kubelet does not walk, the pod does not wait. */
function waitOf({ strategy, kubeletSeconds }: SurveyedVolume): number {
  return strategy === "none" || strategy === "skipped" ? 0 : (kubeletSeconds ?? -1);
}

function configFor(volumes: SurveyedVolume[], kubeletDir: string): string | undefined {
  const onNode = kubeletDir.slice(nodeRootOf(kubeletDir).length);
  const scalar = (text: string): string =>
    /^[a-z/][\w./-]*[./][\w.-]+$/i.test(text) ? text : JSON.stringify(text);
  const drivers = [...new Set(volumes.flatMap(({ driver }) => driver ?? []))].sort();
  if (drivers.length === 0) return undefined;
  const entries = drivers.flatMap((driver) => {
    const any = (test: (volume: SurveyedVolume) => unknown): boolean =>
      volumes.some((volume) => volume.driver === driver && test(volume));
    return [
      `  - driver: ${scalar(driver)}`,
      "    policy: pod",
      any(({ riskCounts }) => riskCounts?.["private-directory"]) && "    modes: keep-private",
      any(({ strategy }) => strategy === "swept") && "    backgroundAfterSeconds: 2",
      any(({ riskCounts }) => riskCounts?.["outside-link"]) &&
        "    # allowOutsideLinks: true  # to change hard-linked files, as kubelet does",
    ];
  });
  const lines = [onNode !== defaultKubeletDir && `kubeletDir: ${scalar(onNode)}`, "csi:", ...entries];
  return `${lines.filter(Boolean).join("\n")}\n`;
}

/** Reads one volume at a time, which is gentle, and keeps one's timing out of another's. */
export async function survey(options: SurveyOptions): Promise<Survey> {
  const targets = await findTargets(options.kubeletDir);
  const { facts, problem } = await readPods(targets, options);
  const volumes: SurveyedVolume[] = [];
  for (const [at, { path, volume, driver }] of targets.entries()) {
    options.onVolume?.(at, targets.length);
    const answer = await measureApart(path, options);
    const pod = facts[at] ?? {};
    volumes.push({
      path: escapeName(path),
      volume: escapeName(volume),
      driver: driver && escapeName(driver),
      ...pod,
      ...("problem" in answer
        ? { inodes: null, estimated: true, kubeletSeconds: null, risks: [], ...answer }
        : { ...answer, strategy: strategyFor(answer, pod) }),
    });
  }
  volumes.sort((a, b) => waitOf(b) - waitOf(a) || (b.kubeletSeconds ?? 0) - (a.kubeletSeconds ?? 0));
  const assumed = "a pod that could not be read is taken to have an fsGroup, and no fsGroupChangePolicy";
  return {
    volumes,
    config: configFor(volumes, options.kubeletDir),
    warnings: problem ? [`${assumed}: ${problem}`] : [],
  };
}
