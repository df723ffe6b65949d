import type { Preparation } from "../preparation.ts";
import type { Strategy } from "./strategy.ts";

/** Another job has finished that sweep, or has taken the tree for another pod. */
const hasNothingToResume = ({ options, decisions }: Preparation): boolean =>
  options.start?.running === "resuming" && decisions.because !== "sweep-unfinished";

/** The root can be trusted, so no directory is read. */
export const skip: Strategy = {
  name: "skipped",
  writes: false,
  applies: (preparation) =>
    !preparation.hasWork || hasNothingToResume(preparation) || (preparation.decisions.because ?? "tagging"),
  run: async (preparation) => preparation.build("skipped", "skipped"),
};
