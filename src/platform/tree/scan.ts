import { loadAddon } from "../native/addon.ts";
import type { RootHandle } from "../native/engine.ts";
import type { ScanFields, ScanReport } from "../native/scan.ts";
import type { WhyNotScanned } from "../schema/scan.ts";
import type { Root } from "./root.ts";

interface ScanAddon {
  probeScan(root: RootHandle, order: ScanFields, onFirstWrite: () => void): { report: Promise<ScanReport> };
}

/** Spread these into every order that goes below the root. The addon decides whether to scan, and says why not. */
export function scanFor(root: Root): ScanFields {
  const { mount, isWholeFilesystem, hasMountsBelow } = root;
  const { fsType, isMapped: isIdMapped = false, superOptions } = mount;
  const sharedOptions = superOptions
    .filter((option) => /^ro$|^\w*context=/.test(option))
    .map((option) => option.replaceAll('"', ""));
  return { scan: { fsType, isWholeFilesystem, hasMountsBelow, isIdMapped, sharedOptions } };
}

/** Tries each call of a scan on the root alone, and gives what would stand in its way. It writes nothing. */
export async function probeScan(root: Root): Promise<WhyNotScanned | undefined> {
  const { report } = loadAddon<ScanAddon>().probeScan(root.handle, scanFor(root), () => {});
  return (await report).whyNotScanned;
}
