import { systemClock } from "./clock.ts";

/** Neither a writer in another process nor a mount that has hung gives a sign when it is out of the way. */
const pauseMs = 250;

/**
 * Calls `attempt` until it succeeds, or fails with an error for which `mayPass` is false. An abort of `signal` ends
 * only the pause, so the next attempt decides what that means.
 */
export async function retry<T>(
  attempt: () => Promise<T>,
  mayPass: (error: unknown) => boolean,
  signal?: AbortSignal,
): Promise<T> {
  for (;;) {
    try {
      return await attempt();
    } catch (error) {
      if (!mayPass(error)) throw error;
    }
    await systemClock.sleep(pauseMs, signal);
  }
}
