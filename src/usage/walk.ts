import { errnoOf, messageOf, Refusal } from "../errors.ts";
import { escapeName, quote } from "../escape.ts";
import type { WalkOptions } from "../request/options.ts";
import type { UsageResult } from "../request/results.ts";
import type { Root } from "../tree/root.ts";
import { runWalk, toFailure } from "../tree/walk.ts";

/** Rejects with the signal's reason if it is stopped, since half a figure is no figure. */
export async function walkUsage(root: Root, options: WalkOptions = {}): Promise<UsageResult> {
  await options.beforeWalk?.();
  const report = await runWalk(root, { task: "usage" }, options).catch((error: unknown) => {
    if (errnoOf(error) === undefined) throw error;
    throw new Refusal("unavailable", `cannot walk ${quote(root.path)}: ${messageOf(error)}; try again`);
  });
  options.signal?.throwIfAborted();
  const { bytes, inodes, failed, failures, mounts } = report;
  return {
    path: escapeName(root.path),
    bytes,
    inodes,
    method: "walk",
    ...(failed > 0 && { failed, failures: failures.map(toFailure) }),
    ...(mounts.length > 0 && { mountsSkipped: mounts.map(escapeName).sort() }),
  };
}
