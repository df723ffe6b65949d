// The inode scan's part of a walk's order and of its report: see native/ops/scan/scan.h.
import type { WhyNotScanned } from "../schema/scan.ts";

export interface ScanFields {
  /** What the mount table says of the root. Without it, the tree is walked and nothing is read ahead. */
  scan?: {
    fsType: string;
    isWholeFilesystem: boolean;
    hasMountsBelow: boolean;
    isIdMapped: boolean;
    /** The options that a second mount of the filesystem must repeat. */
    sharedOptions: string[];
  };
}

export interface ScanReport {
  /** The scan did all the work, and the tree was not walked. */
  wasScanned: boolean;
  /** Present where the order had `scan`, and the tree was walked all the same. */
  whyNotScanned?: WhyNotScanned;
}
