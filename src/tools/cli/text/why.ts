// Every string in an explanation is escaped already.
import { duration } from "../../../platform/util/format.ts";
import type { PodExplanation, VolumeExplanation } from "../../why/explain.ts";
import { factLines, paragraphs } from "./layout.ts";

function describeVolume(volume: VolumeExplanation): string {
  const { name, claim, preparedBy, strategy, waitedSeconds, cause, inTheWay, next, warnings } = volume;
  const facts = factLines({
    "Prepared by": strategy ? `${preparedBy} (${strategy})` : preparedBy,
    Waited: waitedSeconds === undefined ? undefined : duration(waitedSeconds),
    Why: cause,
    Warnings: warnings.join(" "),
    "In the way": inTheWay ?? "Nothing.",
    Next: next ?? "Nothing to do.",
  });
  return [claim ? `Claim ${claim} (volume ${name})` : `Volume ${name}`, ...facts].join("\n");
}

export const describeWhy = ({ summary, volumes, notes }: PodExplanation): string =>
  paragraphs([summary, ...volumes.map(describeVolume), ...notes]);
