import type { IdMapping } from "../schema/results.ts";
import { loadAddon } from "./addon.ts";

/** native/ops/root/remount.h says what each field is. */
interface Remount {
  directory: Buffer;
  name: Buffer;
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

export const remountAddon = () => loadAddon<{ mountAnew(remount: Remount): Promise<void> }>();
