import { explanationOf } from "../../util/errors.ts";
import { walkedParts } from "../decide.ts";
import type { Strategy } from "./strategy.ts";

/** Everything below the root, then the root, and only then the mark: a crash at any point leaves no false skip. */
export const walk: Strategy = {
  writes: true,
  applies: () => true,
  async run(preparation) {
    const { desired, mark, result } = preparation;
    const parts = walkedParts(preparation.decisions, desired);
    await preparation.admit();
    await preparation.walkBelowRoot();
    if (preparation.isCancelled) return preparation.build("cancelled", "incomplete");

    await preparation.changeRoot();
    if (result.hasFailed) return preparation.build("failed", "incomplete");
    if (!desired.rootOnly) {
      await mark.remove(parts).catch((error: unknown) => {
        result.warn(`the mark could not be cleared, so the next run will walk: ${explanationOf(error)}`);
      });
    }
    return preparation.build(preparation.hasWork ? "done" : "skipped", "applied");
  },
};
