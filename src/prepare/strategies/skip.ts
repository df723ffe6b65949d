import type { Strategy } from "./strategy.ts";

/** The root can be trusted, so no directory is read. */
export const skip: Strategy = {
  writes: false,
  applies: ({ hasWork }) => !hasWork,
  run: async (preparation) => preparation.build("skipped", "skipped"),
};
