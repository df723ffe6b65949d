// Every string in a survey is escaped already.
import type { RiskKind } from "../../native/peek.ts";
import type { Survey, SurveyedVolume } from "../../survey/survey.ts";
import { counted, grouped, roughly } from "../../util/format.ts";
import { wrap } from "../../util/wrap.ts";
import { table } from "./layout.ts";

const risks: Record<RiskKind, [name: string, meaning: string]> = {
  "private-directory": ["private", "kubelet's modes widen it and stop a database; keep-private does not."],
  immutable: ["immutable", "nobody can change its group. The pod still starts."],
  "outside-link": ["hard link", "the file has a name outside the volume, so volready leaves it."],
  "outside-symlink": ["symlink", "it leads out of the volume. Neither kubelet nor volready follows it."],
};

const strategies: Record<NonNullable<SurveyedVolume["strategy"]>, [name: string, meaning: string]> = {
  swept: ["sweep", "the pod starts within seconds, and the walk goes on behind it."],
  walked: ["walk", "the pod waits for a parallel walk."],
  skipped: ["skip", "the root matches, so kubelet too walks only after a change of group."],
  none: ["none", "no fsGroup applies to it, so nobody walks it."],
};

function rowOf({
  kubeletSeconds,
  inodes,
  estimated,
  filesystem = "-",
  strategy,
  pod,
}: SurveyedVolume): string[] {
  const wait = kubeletSeconds === null ? "-" : roughly(kubeletSeconds);
  return [
    strategy === "none" || strategy === "skipped" ? `(${wait})` : wait,
    inodes === null ? "-" : `${estimated ? "~" : ""}${grouped(inodes)}`,
    filesystem,
    strategy ? strategies[strategy][0] : "-",
    pod ? `${pod.namespace}/${pod.name}` : "-",
  ];
}

function notesOf({
  volume,
  pod,
  risks: found = [],
  riskCounts = {},
  unreadable,
  problem,
}: SurveyedVolume): string[] {
  return [
    `volume ${volume}${pod?.claim ? `, claim ${pod.claim}` : ""}`,
    ...Object.entries(riskCounts).map(([kind, count]) => {
      const more = count > 1 ? ` and ${grouped(count - 1)} more` : "";
      return `! ${risks[kind as RiskKind][0]}: ${found.find((risk) => risk.kind === kind)?.path}${more}`;
    }),
    ...(unreadable ? [`! ${counted(unreadable, "entry", "entries")} could not be read`] : []),
    ...(problem ? [`! ${problem}`] : []),
  ];
}

function legendOf(volumes: SurveyedVolume[]): string[] {
  const entries = [
    ["KUBELET", "an estimate of its fsGroup walk, from calls timed on the volume."],
    ...(volumes.some(({ estimated, inodes }) => estimated && inodes)
      ? [["~", "only a part was read, so there may be more risks."]]
      : []),
    ...new Set(volumes.flatMap(({ strategy }) => (strategy ? [strategies[strategy]] : []))),
    ...new Set(volumes.flatMap((volume) => volume.risks?.map(({ kind }) => risks[kind]) ?? [])),
  ];
  return table(entries);
}

export function describeSurvey({ volumes, config, warnings }: Survey): string {
  if (volumes.length === 0) return "No CSI volume is published on this node.";
  const [heading, ...rows] = table(
    [["KUBELET", "FILES", "TYPE", "VOLREADY", "POD"], ...volumes.map(rowOf)],
    [0, 1],
  );
  return [
    heading,
    ...volumes.flatMap((volume, at) => [rows[at], ...notesOf(volume).map((note) => `    ${note}`)]),
    "",
    ...legendOf(volumes),
    ...warnings.map((warning) => `\n${wrap(`warning: ${warning}`, 80, "  ")}`),
    ...(config ? ["", "A config to start from, for /etc/volready/config.yaml:", "", config.trimEnd()] : []),
  ].join("\n");
}
