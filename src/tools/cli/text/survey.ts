// Every string in a survey is escaped already.
import type { RiskKind } from "../../../platform/native/peek.ts";
import { groupBy } from "../../../platform/util/collections.ts";
import { counted, grouped } from "../../../platform/util/format.ts";
import { wrap } from "../../../platform/util/wrap.ts";
import type { ClusterSurvey, SurveyedNode } from "../../survey/cluster/cluster.ts";
import type { MappingRisk } from "../../survey/pods.ts";
import type { Survey } from "../../survey/survey.ts";
import { byClaim, type Claim } from "../../survey/volume.ts";
import { paragraphs } from "./layout.ts";

/** The verdict speaks of the private entries. */
const riskWords: Partial<Record<RiskKind, string>> = {
  immutable: "Immutable, so that nobody can change the group",
  "outside-link": "Linked from outside the volume, where a change shows too",
  "outside-symlink": "A symlink out of the volume, which no walk follows",
};

const mappingRiskWords: Record<MappingRisk, string> = {
  "nfs-export": "The pod may export it by kernel NFS, which an ID mapping breaks",
  "overlay-layer": "The pod may use it as an overlay layer, which an ID mapping breaks before Linux 5.19",
};

/** A cluster's report has this many of the slowest claims, and as many more that need a setting or have a risk. */
const mostClaims = 20;

function risksOf(claim: Claim): string[] {
  const [{ risks = [], riskCounts = {}, unreadable }] = claim;
  const ofEntries = Object.entries(riskCounts).flatMap(([kind, count]) => {
    const words = riskWords[kind as RiskKind];
    const more = count > 1 ? ` and ${grouped(count - 1)} more` : "";
    return words ? `${words}: "${risks.find((risk) => risk.kind === kind)?.path}"${more}.` : [];
  });
  const ofPods = claim.flatMap(({ mappingRisk, problem }) => [
    ...(mappingRisk
      ? [`${mappingRiskWords[mappingRisk]}. With fastStarts, it needs volready/idmap: off.`]
      : []),
    ...(problem ? [`It could not be read: ${problem}.`] : []),
  ]);
  const unread = unreadable ? [`${counted(unreadable, "entry", "entries")} could not be read.`] : [];
  return [...ofEntries, ...new Set(ofPods), ...unread];
}

function describeClaim(claim: Claim): string {
  const [{ pod, node, volume, source, driver, filesystem, inodes, estimated, advice }] = claim;
  const others = claim.length > 1 ? ` and ${grouped(claim.length - 1)} more` : "";
  const facts = [
    driver ?? source,
    inodes !== null &&
      `${estimated ? "about " : ""}${counted(inodes, "file")} on ${filesystem ?? "its disk"}`,
    pod && `pod ${pod.claim ? "" : `${pod.namespace}/`}${pod.name}${others}`,
    node && `node ${node}`,
  ];
  const title = pod?.claim ? `Claim ${pod.namespace}/${pod.claim}` : `Volume ${volume}`;
  const item = (bullet: string) => (text: string) => `  ${bullet} ${wrap(text, 80, "    ")}`;
  return [
    wrap(`${title} (${facts.filter(Boolean).join(", ")})`, 80, "    "),
    ...(advice?.verdict ?? []).map(item("-")),
    ...risksOf(claim).map(item("!")),
  ].join("\n");
}

/** `settings` is the config or the values, with its heading. */
function conclusionOf({ volumes, commands, warnings }: Omit<Survey, "config">, settings?: string): string[] {
  const hasAdvice = volumes.some(({ advice }) => advice);
  const nothing = volumes.some(({ advice }) => advice?.gains)
    ? "The claims that would gain have no known driver, so there are no settings to print."
    : "There is nothing to gain: no claim that was read needs volready.";
  return [
    ...warnings.map((warning) => wrap(`warning: ${warning}`, 80, "  ")),
    settings?.trimEnd() ?? (hasAdvice ? nothing : ""),
    commands ? `Then give these claims their settings:\n\n${commands.join("\n")}` : "",
  ];
}

export function describeSurvey(survey: Survey): string {
  const { volumes, config } = survey;
  return paragraphs([
    ...byClaim(volumes).map(describeClaim),
    volumes.length === 0 && "No pod on this node has a persistent volume.",
    ...conclusionOf(survey, config && `Save this as /etc/volready/config.yaml:\n\n${config}`),
  ]);
}

function failuresOf(nodes: SurveyedNode[]): string[] {
  return [...groupBy(nodes, ({ problem }) => problem)].flatMap(([problem, group]) =>
    problem ? wrap(`! no result from ${group.map(({ name }) => name).join(", ")}: ${problem}`, 80, "  ") : [],
  );
}

const needsAttention = (claim: Claim): boolean =>
  risksOf(claim).length > 0 || Object.keys(claim[0].advice?.settings ?? {}).length > 0;

export function describeClusterSurvey(survey: ClusterSurvey): string {
  const { nodes, volumes, values } = survey;
  const claims = byClaim(volumes);
  const notable = claims.slice(mostClaims).filter(needsAttention);
  const shown = [...claims.slice(0, mostClaims), ...notable.slice(0, mostClaims)];
  const answered = nodes.filter(({ problem }) => !problem).length;
  const summary = `Found ${counted(claims.length, "volume")} on ${answered} of ${counted(nodes.length, "node")}.`;
  const leftOut = `This leaves out ${grouped(claims.length - shown.length)} faster ones, ${grouped(Math.max(notable.length - mostClaims, 0))} of them with a risk or a setting; --json has all.`;
  return paragraphs([
    ...shown.map(describeClaim),
    [summary, ...(shown.length < claims.length ? [leftOut] : []), ...failuresOf(nodes)].join("\n"),
    ...conclusionOf(
      survey,
      values && `Save this as values.yaml, and install the chart with it:\n\n${values}`,
    ),
  ]);
}
