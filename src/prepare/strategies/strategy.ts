import type { PrepareResult } from "../../schema/results.ts";
import type { Preparation } from "../preparation.ts";

/** One way to bring a tree to the desired state. `plan.ts` lists them all. */
export interface Strategy {
  /** Whether it needs the tree's lock. */
  writes: boolean;
  /** Judged from the root alone. */
  applies(preparation: Preparation): boolean;
  run(preparation: Preparation): Promise<PrepareResult>;
}
