// A new node registers with a taint, so that no pod reaches it before volready does.
import { setTimeout as sleep } from "node:timers/promises";
import type { Services } from "../core/services/services.ts";
import { requestLimitMs } from "../platform/kubernetes/client.ts";
import { explanationOf } from "../platform/util/errors.ts";

/** How long a volready that cannot serve may keep pods off its node. */
const taintPatienceMs = 120_000;
/** Karpenter puts back a startup taint that went before it had seen the node. So a young node is read again. */
const youthMs = 600_000;
const pauseMs = { waiting: 500, failed: 2000, young: 5000 };

/** Why a pod that came now would not be served. */
interface Obstacle {
  cause: string;
  /** Set under `onFailure: fail`, where it keeps the taint for as long as it lasts. */
  isBinding?: boolean;
}

export class StartupTaint {
  readonly #services: Pick<Services, "cluster" | "log">;
  readonly #obstacles: () => Promise<Obstacle[]>;
  readonly #deadline: number;
  #lifting = new AbortController();
  #complaint: string | undefined;

  constructor(
    services: Pick<Services, "cluster" | "log">,
    obstacles: () => Promise<Obstacle[]>,
    patienceMs: number = taintPatienceMs,
  ) {
    this.#services = services;
    this.#obstacles = obstacles;
    this.#deadline = performance.now() + patienceMs;
  }

  /** Removes the taints with this key as soon as it may, and gives up on those of an earlier call. */
  lift(taint: string | undefined): void {
    this.#lifting.abort();
    this.#lifting = new AbortController();
    if (taint) void this.#keepTrying(taint, this.#lifting.signal);
  }

  async #keepTrying(taint: string, signal: AbortSignal): Promise<void> {
    for (let pause: number | undefined = 0; pause !== undefined; ) {
      await sleep(pause, undefined, { signal, ref: false }).catch(() => {});
      if (signal.aborted) return;
      pause = await this.#tryOnce(taint, signal).catch((error) =>
        this.#complain(taint, explanationOf(error)),
      );
    }
  }

  /** Gives the pause before the next try, or nothing once the taint is gone for good. */
  async #tryOnce(taint: string, stop: AbortSignal): Promise<number | undefined> {
    const obstacles = await this.#obstacles();
    const cause = obstacles.map((obstacle) => obstacle.cause).join("; ");
    if (stop.aborted || (cause && performance.now() < this.#deadline)) return pauseMs.waiting;
    if (obstacles.some(({ isBinding }) => isBinding))
      return this.#complain(taint, `${cause} (onFailure: fail)`);

    const { cluster, log } = this.#services;
    const { wasTainted, nodeAgeMs } = await cluster.removeTaint(taint, AbortSignal.timeout(requestLimitMs));
    if (wasTainted && cause)
      log.warn({ taint, cause }, "removed the startup taint, though volready cannot serve");
    else if (wasTainted) log.info({ taint }, "removed the startup taint");
    return nodeAgeMs < youthMs ? pauseMs.young : undefined;
  }

  #complain(taint: string, cause: string): number {
    if (cause !== this.#complaint)
      this.#services.log.error({ taint, cause }, "the startup taint is not removed");
    this.#complaint = cause;
    return pauseMs.failed;
  }
}
