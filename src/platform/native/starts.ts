import type { IdMapping } from "../schema/results.ts";
import { loadAddon } from "./addon.ts";
import type { RootHandle } from "./engine.ts";

interface StartsAddon {
  /**
   * Replaces the root's mount. The handle then leads through the new one, and holds no lock. After an error the
   * old mount is in place.
   */
  mapMount(root: RootHandle, mapping: IdMapping): Promise<void>;
  /** Rejects with what this process lacks to map a mount. */
  probeMapping(): Promise<void>;
  sampleOwners(root: RootHandle): Promise<number[]>;
  setLastMapping(root: RootHandle, text: string | undefined): Promise<void>;
  /** Resolves to the time by the storage's clock, in milliseconds since 1970. */
  addModeBits(root: RootHandle, bits: number): Promise<number>;
}

export const startsAddon = (): StartsAddon => loadAddon<StartsAddon>();
