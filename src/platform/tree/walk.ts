import { engine, type RawFailure, type Walk, type WalkOrder, type WalkReport } from "../native/engine.ts";
import type { WalkOptions } from "../schema/options.ts";
import type { Failure } from "../schema/results.ts";
import { escapeName } from "../util/escape.ts";
import type { Root } from "./root.ts";

const progressMilliseconds = 200;

function secondsSince(start: bigint): number {
  return Number((process.hrtime.bigint() - start) / 1000n) / 1e6;
}

export function toFailure({ path, op, code }: RawFailure): Failure {
  return { path: escapeName(path), op, code };
}

/**
 * Runs one native walk to its end, or until the signal stops it. Its first write waits for `beforeWrite`.
 * If that or the progress callback throws, the walk is stopped and the error is thrown after it.
 */
export async function runWalk(
  root: Pick<Root, "handle">,
  order: WalkOrder,
  { signal, onProgress, threads, maxCallsPerSecond, ioPriority }: WalkOptions,
  beforeWrite: () => Promise<boolean> = async () => true,
  onStart?: (walk: Walk) => void,
): Promise<WalkReport> {
  const start = process.hrtime.bigint();
  const errors: unknown[] = [];
  const stopFor = (error: unknown): void => {
    errors.push(error);
    walk.stop();
  };
  let admission: Promise<void> | undefined;
  const walk = engine().walks[order.task](
    root.handle,
    { ...order, threads, maxCallsPerSecond, ioPriority },
    () => {
      if (signal?.aborted) return;
      admission = beforeWrite().then((allowed) => (allowed ? walk.allowWrites() : walk.stop()), stopFor);
    },
  );
  onStart?.(walk);
  const tell = (): void => {
    const { scanned, changed, failed, threads } = walk.counters();
    try {
      onProgress?.({ scanned: scanned + 1, changed, failed, threads, seconds: secondsSince(start) });
    } catch (error) {
      stopFor(error);
    }
  };
  const ticker = onProgress && setInterval(tell, progressMilliseconds);
  signal?.addEventListener("abort", walk.stop);
  if (signal?.aborted) walk.stop();
  try {
    const report = await walk.report;
    await admission;
    if (onProgress && errors.length === 0) tell();
    if (errors.length > 0) throw errors[0];
    return report;
  } finally {
    clearInterval(ticker);
    signal?.removeEventListener("abort", walk.stop);
  }
}
