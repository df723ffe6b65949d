import type { WhyNotFaster } from "../schema/results.ts";
import type { Preparation } from "./preparation.ts";
import { map } from "./strategies/map.ts";
import { skip } from "./strategies/skip.ts";
import type { Strategy } from "./strategies/strategy.ts";
import { sweep } from "./strategies/sweep.ts";
import { walk } from "./strategies/walk.ts";

/** The fastest first. The walk serves whatever they do not. */
const fasterThanWalk: Strategy[] = [skip, map, sweep];

export interface Plan {
  preparation: Preparation;
  strategy: Strategy;
  /** What ruled out the nearest faster strategy that had a chance. */
  whyNotFaster?: WhyNotFaster;
}

export function planFor(preparation: Preparation): Plan {
  let whyNotFaster: WhyNotFaster | undefined;
  for (const strategy of fasterThanWalk) {
    const verdict = strategy.applies(preparation);
    if (verdict === true) return { preparation, strategy, whyNotFaster };
    whyNotFaster = verdict || whyNotFaster;
  }
  return { preparation, strategy: walk, whyNotFaster };
}
