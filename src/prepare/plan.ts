import type { Preparation } from "./preparation.ts";
import { skip } from "./strategies/skip.ts";
import type { Strategy } from "./strategies/strategy.ts";
import { walk } from "./strategies/walk.ts";

/** The fastest first. The walk serves whatever they do not. */
const fasterThanWalk: Strategy[] = [skip];

export interface Plan {
  strategy: Strategy;
  preparation: Preparation;
}

export function planFor(preparation: Preparation): Plan {
  return { preparation, strategy: fasterThanWalk.find((strategy) => strategy.applies(preparation)) ?? walk };
}
