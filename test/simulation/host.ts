import type { Clock } from "./edges/clock.ts";
import type { Reply } from "./edges/driver.ts";
import type { Mount } from "./edges/kernel.ts";
import type { Oracle } from "./oracle.ts";
import type { Pod, Start } from "./pod.ts";
import type { Scene } from "./scene.ts";
import type { Daemon } from "./wiring.ts";

/** What kubelet and the runtime need of their node. */
export interface Host extends Scene {
  readonly clock: Clock;
  readonly oracle: Oracle;
  /** Where the driver's socket leads. */
  readonly route: object;
  readonly plugin: Daemon["plugin"];
  tell(words: () => string): void;
  dial(method: string, request: Buffer, signal: AbortSignal, reply: (reply: Reply) => void): void;
  /** `mount` is absent where the pod's path does not lead to the volume. */
  start(pod: Pod, mount: Mount | undefined, how: Start): void;
  republished(pod: Pod, how: Start): void;
  gone(pod: Pod): void;
}
