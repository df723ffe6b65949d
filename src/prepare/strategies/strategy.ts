import type { PrepareResult, StrategyName, WhyNotFaster } from "../../schema/results.ts";
import type { Preparation } from "../preparation.ts";

/** One way to bring a tree to the desired state. `plan.ts` lists them all. */
export interface Strategy {
  name: StrategyName;
  /** Whether it needs the tree's lock. */
  writes: boolean;
  /** Judged from the root alone. A reason is given only where a user might have hoped for this strategy. */
  applies(preparation: Preparation): boolean | WhyNotFaster;
  /** Undefined means that what remains must be planned again. */
  run(preparation: Preparation): Promise<PrepareResult | undefined>;
}
