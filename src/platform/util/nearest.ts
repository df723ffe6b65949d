import leven from "leven";

const plain = (word: string): string => word.toLowerCase().replace(/[-_\s]/g, "");

/** The candidate that `typed` is most likely a slip for. Case, dashes and underscores count for nothing. */
export function nearest(typed: string, candidates: readonly string[]): string | undefined {
  if (typed.length > 100) return undefined;
  const word = plain(typed);
  const [best] = candidates
    .map((candidate) => ({ candidate, distance: leven(word, plain(candidate)) }))
    .sort((one, other) => one.distance - other.distance);
  if (best && best.distance <= Math.ceil(word.length / 3)) return best.candidate;
  const longer = candidates.filter((candidate) => word.length > 3 && plain(candidate).includes(word));
  return longer.length === 1 ? longer[0] : undefined;
}

/** A hint to append to a message; empty if nothing is near. */
export function didYouMean(typed: string, candidates: readonly string[]): string {
  const near = nearest(typed, candidates);
  return near === undefined ? "" : `; did you mean ${near}?`;
}
