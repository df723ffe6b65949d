import { setTimeout as sleep } from "node:timers/promises";

/** On a busy host, the guest may get a small part of one core. */
export const patienceMs = 600_000;

/** Polls until `probe` gives something truthy, and returns it. It is gentle, since the guest's CPU is emulated. */
export async function eventually<T>(
  what: string,
  probe: () => Promise<T>,
  { timeoutMs = patienceMs, everyMs = 1500 } = {},
): Promise<NonNullable<T>> {
  let last: unknown;
  for (const deadline = Date.now() + timeoutMs; Date.now() < deadline; await sleep(everyMs)) {
    try {
      const value = await probe();
      if (value) return value;
    } catch (error) {
      last = error;
    }
  }
  throw new Error(`timed out waiting until ${what}`, { cause: last });
}
