// Every string in a survey is escaped already.
import type { RiskKind } from "../../../platform/native/peek.ts";
import { groupBy } from "../../../platform/util/collections.ts";
import { counted, grouped, roughly } from "../../../platform/util/format.ts";
import { wrap } from "../../../platform/util/wrap.ts";
import type { ClusterSurvey, SurveyedNode } from "../../survey/cluster/cluster.ts";
import type { MappingRisk } from "../../survey/pods.ts";
import type { Survey } from "../../survey/survey.ts";
import { isWalkedByKubelet, type SurveyedVolume } from "../../survey/volume.ts";
import { table } from "./layout.ts";

type Term = [name: string, meaning: string];

const privateTerm: Term = [
  "private",
  "kubelet's modes widen it, which can stop a database or sshd. keep-private spares it.",
];

const risks: Record<RiskKind, Term> = {
  "private-directory": privateTerm,
  "private-file": privateTerm,
  "private-to-root": [
    "root's",
    "it is private, but root owns it, so kubelet's modes and keep-private both widen it. To spare it, exclude it.",
  ],
  immutable: ["immutable", "nobody can change its group. The pod still starts."],
  "outside-link": [
    "hard link",
    "the file also has a name outside the volume. kubelet changes it, and so does volready on a CSI volume.",
  ],
  "outside-symlink": ["symlink", "it leads out of the volume. Neither kubelet nor volready follows it."],
};

const mappingRisks: Record<MappingRisk, string> = {
  "nfs-export": "the pod may export it by kernel NFS",
  "overlay-layer": "the pod may use it as an overlay layer",
};
const mappingTerm: Term = [
  "mapping",
  "an ID-mapped mount cannot be exported by kernel NFS, or be an overlay layer before Linux 5.19. With fast starts, give it idmap: off in a rule, or list idmap in allowAttributes and annotate the claim with volready/idmap: off.",
];

const strategies: Record<NonNullable<SurveyedVolume["strategy"]>, Term> = {
  scanned: ["scan", "the inodes are read in disk order, which takes 2 s at most."],
  swept: ["sweep", "the pod starts within seconds, and the walk goes on behind it."],
  walked: ["walk", "the pod waits for a parallel walk."],
  skipped: ["skip", "the root matches, so it is walked only after a change of group."],
  kubelet: ["kubelet", "kubelet walks a local volume itself. volready can track and limit it."],
  none: ["none", "no fsGroup applies to it, so nobody walks it."],
};

/** A cluster's table has this many of the slowest volumes, and as many more that have a risk. */
const mostRows = 20;

const isRelabelled = ({ labelByMount }: SurveyedVolume): boolean => labelByMount !== undefined;

function kubeletCell(volume: SurveyedVolume): string {
  if (volume.kubeletSeconds === null) return "-";
  const wait = roughly(volume.kubeletSeconds);
  return isWalkedByKubelet(volume) ? wait : `(${wait})`;
}

interface Column {
  heading: string;
  cell(volume: SurveyedVolume): string | false | undefined;
  isNumber?: true;
  /** It is left out if no row has a value. */
  isOptional?: true;
}

const columns: Column[] = [
  { heading: "KUBELET", cell: kubeletCell, isNumber: true },
  {
    heading: "RELABEL",
    cell: (volume) => isRelabelled(volume) && roughly(volume.relabelSeconds ?? 0),
    isNumber: true,
    isOptional: true,
  },
  {
    heading: "FILES",
    cell: ({ inodes, estimated }) => inodes !== null && `${estimated ? "~" : ""}${grouped(inodes)}`,
    isNumber: true,
  },
  { heading: "TYPE", cell: ({ filesystem }) => filesystem },
  { heading: "VOLREADY", cell: ({ strategy }) => strategy && strategies[strategy][0] },
  { heading: "POD", cell: ({ pod }) => pod && `${pod.namespace}/${pod.name}` },
  { heading: "NODE", cell: ({ node }) => node, isOptional: true },
];

function risksOf({
  risks: found = [],
  riskCounts = {},
  mappingRisk,
  unreadable,
  problem,
}: SurveyedVolume): string[] {
  return [
    ...Object.entries(riskCounts).map(([kind, count]) => {
      const more = count > 1 ? ` and ${grouped(count - 1)} more` : "";
      return `${risks[kind as RiskKind][0]}: ${found.find((risk) => risk.kind === kind)?.path}${more}`;
    }),
    ...(mappingRisk ? [`${mappingTerm[0]}: ${mappingRisks[mappingRisk]}`] : []),
    ...(unreadable ? [`${counted(unreadable, "entry", "entries")} could not be read`] : []),
    ...(problem ? [problem] : []),
  ];
}

function notesOf(volume: SurveyedVolume): string[] {
  const { source, pod, labelByMount, whyNotByMount } = volume;
  const label = labelByMount
    ? "it can be labelled by mount"
    : `it cannot be labelled by mount: ${whyNotByMount}`;
  return [
    `${source === "csi" ? "" : `${source} `}volume ${volume.volume}${pod?.claim ? `, claim ${pod.claim}` : ""}`,
    ...(isRelabelled(volume) ? [label] : []),
    ...risksOf(volume).map((risk) => `! ${risk}`),
  ];
}

function legendOf(volumes: SurveyedVolume[]): string[] {
  const ifAny = (test: (volume: SurveyedVolume) => unknown, term: Term): Term[] =>
    volumes.some(test) ? [term] : [];
  const terms: Term[] = [
    ["KUBELET", "an estimate of its fsGroup walk; in brackets if it would not walk."],
    ...ifAny(isRelabelled, ["RELABEL", "an estimate of the runtime's SELinux relabel at each start."]),
    ...ifAny(
      ({ estimated, inodes }) => estimated && inodes,
      ["~", "only a part was read, so there may be more risks."],
    ),
    ...new Set(volumes.flatMap(({ strategy }) => (strategy ? [strategies[strategy]] : []))),
    ...new Set(volumes.flatMap((volume) => volume.risks?.map(({ kind }) => risks[kind]) ?? [])),
    ...ifAny(({ mappingRisk }) => mappingRisk, mappingTerm),
  ];
  const indent = " ".repeat(Math.max(...terms.map(([name]) => name.length)) + 2);
  return table(terms.map(([name, meaning]) => [name, wrap(meaning, 80, indent)]));
}

function tableOf(volumes: SurveyedVolume[]): string {
  const shown = columns.filter(({ cell, isOptional }) => !isOptional || volumes.some(cell));
  const [heading, ...rows] = table(
    [
      shown.map(({ heading }) => heading),
      ...volumes.map((volume) => shown.map(({ cell }) => cell(volume) || "-")),
    ],
    shown.flatMap(({ isNumber }, at) => (isNumber ? at : [])),
  );
  const lines = volumes.flatMap((volume, at) => [rows[at], ...notesOf(volume).map((note) => `    ${note}`)]);
  return [heading, ...lines, "", ...legendOf(volumes)].join("\n");
}

const warningsOf = (warnings: string[]): string[] =>
  warnings.map((warning) => wrap(`warning: ${warning}`, 80, "  "));
const paragraphs = (parts: (string | false | undefined)[]): string => parts.filter(Boolean).join("\n\n");

export function describeSurvey({ volumes, config, warnings }: Survey): string {
  return paragraphs([
    volumes.length > 0 ? tableOf(volumes) : "No pod on this node has a persistent volume.",
    ...warningsOf(warnings),
    config && `A config to start from, for /etc/volready/config.yaml:\n\n${config.trimEnd()}`,
  ]);
}

function failuresOf(nodes: SurveyedNode[]): string[] {
  return [...groupBy(nodes, ({ problem }) => problem)].flatMap(([problem, group]) =>
    problem ? wrap(`! no result from ${group.map(({ name }) => name).join(", ")}: ${problem}`, 80, "  ") : [],
  );
}

export function describeClusterSurvey({ nodes, volumes, values, warnings }: ClusterSurvey): string {
  const withRisks = volumes.slice(mostRows).filter((volume) => risksOf(volume).length > 0);
  const shown = [...volumes.slice(0, mostRows), ...withRisks.slice(0, mostRows)];
  const answered = nodes.filter(({ problem }) => !problem).length;
  const summary = `Found ${counted(volumes.length, "volume")} on ${answered} of ${counted(nodes.length, "node")}.`;
  const leftOut = `The table leaves out ${grouped(volumes.length - shown.length)} faster ones, ${grouped(Math.max(withRisks.length - mostRows, 0))} of them with a risk; --json has all.`;
  return paragraphs([
    shown.length > 0 && tableOf(shown),
    [summary, ...(shown.length < volumes.length ? [leftOut] : []), ...failuresOf(nodes)].join("\n"),
    ...warningsOf(warnings),
    values && `Helm values to start from:\n\n${values.trimEnd()}`,
  ]);
}
