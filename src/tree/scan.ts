import { totalmem } from "node:os";
import type { ScanFields } from "../native/scan.ts";
import type { Root } from "./root.ts";

/** The sixth field of a line of mountinfo holds the options of the mount itself. */
const isIdMapped = ({ facts }: Root): boolean =>
  facts.mountinfo?.split(" ")[5]?.split(",").includes("idmapped") ?? false;

/**
 * Whether the tree is exactly the inodes of its filesystem, so that XFS's bulk scan can stand in for a walk. A mount
 * below would hide some. Through a mapped mount the kernel refuses the scan, and logs a warning.
 */
const isScannable = (root: Root): boolean =>
  root.mount.fsType === "xfs" && root.isWholeFilesystem && !root.hasMountsBelow && !isIdMapped(root);

/** The MiB that scans may hold, which is half of the cgroup's limit or of the machine. 0 rules a scan out. */
export function scanMemoryFor(root: Root): number {
  if (!isScannable(root)) return 0;
  return Math.floor(Math.min(process.constrainedMemory() || Infinity, totalmem()) / 2 / 2 ** 20);
}

/** Spread these into every order that goes below the root. The addon decides whether to scan, and says why not. */
export function scanFor(root: Root): ScanFields {
  const { mount, isWholeFilesystem, hasMountsBelow } = root;
  return { scan: { fsType: mount.fsType, isWholeFilesystem, hasMountsBelow, isIdMapped: isIdMapped(root) } };
}
