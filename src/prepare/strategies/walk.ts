import type { Strategy } from "./strategy.ts";

/** Everything below the root, then the root, and only then the mark: a crash at any point leaves no false skip. */
export const walk: Strategy = {
  name: "walked",
  writes: true,
  applies: () => true,
  async run(preparation) {
    await preparation.admit();
    await preparation.walkBelowRoot(() => preparation.markAs("interrupted"));
    return preparation.finish(preparation.decisions);
  },
};
