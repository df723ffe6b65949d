import { nfsTypes } from "../../tree/nfs-place.ts";
import type { Preparation } from "../preparation.ts";
import type { Strategy } from "./strategy.ts";

/**
 * A mark changes the root, and an NFS client then looks up again every name that it had listed there
 * (nfs_check_verifier). So where a write is certain, the mark goes before the listing.
 */
const marksBeforeListing = ({ root, desired, decisions, isCancelled }: Preparation): boolean =>
  nfsTypes.includes(root.mount.fsType) &&
  root.facts.isDirectory &&
  decisions.because === "root-differs" &&
  !desired.rootOnly &&
  !isCancelled;

/** Everything below the root, then the root, and only then the mark: a crash at any point leaves no false skip. */
export const walk: Strategy = {
  name: "walked",
  writes: true,
  applies: () => true,
  async run(preparation) {
    const mark = (): Promise<boolean> => preparation.markAs("interrupted");
    await preparation.admit();
    if (!marksBeforeListing(preparation) || (await mark())) await preparation.walkBelowRoot(mark);
    return preparation.finish(preparation.decisions);
  },
};
