// Every string in an explanation is escaped already.
import { duration } from "../../../platform/util/format.ts";
import { wrap } from "../../../platform/util/wrap.ts";
import type { PodExplanation, VolumeExplanation } from "../../why/explain.ts";
import { factLines, paragraphs } from "./layout.ts";

function describeVolume(volume: VolumeExplanation): string {
  const { name, claim, preparedBy, strategy, waitedSeconds, cause, inTheWay, next, warnings } = volume;
  // A command that ends the advice gets a line of its own, so that it can be pasted.
  const [, advice = next, command] = /^(.*) `([^`]+)`\.$/.exec(next ?? "") ?? [];
  const facts = factLines({
    "Prepared by": strategy ? `${preparedBy} (${strategy})` : preparedBy,
    Waited: waitedSeconds === undefined ? undefined : duration(waitedSeconds),
    Why: cause,
    Warnings: warnings.join(" "),
    "In the way": inTheWay ?? (preparedBy === "unknown" ? "Nothing that was reported." : "Nothing."),
    Next: command ? `${advice}:` : (next ?? "Nothing to do."),
  });
  return [
    claim ? `Claim ${claim} (volume ${name})` : `Volume ${name}`,
    ...facts,
    ...(command ? [`    ${command}`] : []),
  ].join("\n");
}

export const describeWhy = ({ summary, volumes, notes }: PodExplanation): string =>
  paragraphs([wrap(summary, 80), ...volumes.map(describeVolume), ...notes]);
