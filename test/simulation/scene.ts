import type { Kernel } from "./edges/kernel.ts";
import type { Setting } from "./history.ts";
import type { Pod } from "./pod.ts";

/** What the oracle may see of the node. */
export interface Scene {
  readonly setting: Setting;
  readonly kernel: Kernel;
  readonly pods: Pod[];
  readonly isApiServerWell: boolean;
  readonly isWatchStale: boolean;
  readonly isAttached: boolean;
  readonly attachedAt: number;
}
