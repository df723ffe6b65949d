import type { Cause, Readiness } from "../platform/schema/daemon.ts";

/** Probes that overlap share one round of calls: anyone on the network may be able to ask. */
export function readinessOf(causesNow: () => Promise<Cause[]>): () => Promise<Readiness> {
  let pending: Promise<Cause[]> | undefined;
  return async () => {
    pending ??= causesNow().finally(() => {
      pending = undefined;
    });
    const causes = await pending;
    return { status: causes.length === 0 ? "ok" : "not-ready", causes };
  };
}
