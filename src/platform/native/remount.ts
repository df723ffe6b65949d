import type { IdMapping } from "../schema/results.ts";
import { loadAddon } from "./addon.ts";

/** native/ops/root/remount.h says what each field is. */
interface Remount {
  path: Buffer;
  fsType: string;
  source: Buffer;
  major?: number;
  minor?: number;
  root: Buffer;
  options: Buffer[];
  attributes: number;
  isShared?: boolean;
  mapping?: IdMapping;
  oldContext?: string;
  newContext?: string;
  subPaths: string[][];
}

interface RemountAddon {
  mountAnew(remount: Remount): Promise<void>;
  /** Takes away what a killed change of the mount at `path` has left beside it, if anything. */
  removeSpareMount(path: string): Promise<void>;
}

export const remountAddon = (): RemountAddon => loadAddon<RemountAddon>();
