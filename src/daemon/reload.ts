import { isDeepStrictEqual } from "node:util";
import { allowPaths } from "../core/services/allowed-paths.ts";
import type { Services } from "../core/services/services.ts";
import { kubernetesOf } from "../platform/config/csi.ts";
import type { Config } from "../platform/config/schema.ts";
import { requestLimitMs } from "../platform/kubernetes/client.ts";
import { connectCluster } from "../platform/kubernetes/cluster.ts";
import type { Reloaded } from "../platform/schema/daemon.ts";
import { Serial } from "../platform/util/async.ts";
import { explanationOf, Refusal } from "../platform/util/errors.ts";

/** The keys that are read at each use. A key that is not listed needs a restart, which is the safe default. */
const liveKeys =
  /^(csi|kubernetes(\..*)?|allowedPaths|logLevel|threads|maxCallsPerSecond|ioPriority|limits\.(walks|queue))$/;

const isSection = (value: unknown): value is Record<string, unknown> | undefined =>
  value === undefined || (typeof value === "object" && !Array.isArray(value));

function changedKeys(before: unknown, after: unknown, path: string[] = []): string[] {
  if (!isSection(before) || !isSection(after))
    return isDeepStrictEqual(before, after) ? [] : [path.join(".")];
  const keys = Object.keys({ ...before, ...after });
  if (keys.length === 0 && !before !== !after) return [path.join(".")];
  return keys.flatMap((key) => changedKeys(before?.[key], after?.[key], [...path, key]));
}

/** Replaces the way to the API server if `next` changes it. Look-ups that are under way may finish first. */
export function reconnect(services: Services, next: Config): void {
  const { config, cluster, log } = services;
  if (isDeepStrictEqual(kubernetesOf(next), kubernetesOf(config))) return;
  services.cluster = connectCluster(next, log);
  setTimeout(() => cluster.close(), requestLimitMs).unref();
}

/** `applyToProxies` is the only step that can fail, and then it has changed nothing. */
export function reloader(
  { config, log, allowedPaths }: Pick<Services, "config" | "log" | "allowedPaths">,
  load: () => Promise<Config>,
  applyToProxies: (next: Config) => Promise<void>,
): () => Promise<Reloaded> {
  async function reload(): Promise<Reloaded> {
    const next = await load();
    const changed = changedKeys(config, next);
    const fixed = changed.filter((key) => !liveKeys.test(key));
    if (fixed.length > 0) {
      throw new Refusal("invalid-request", `${fixed.join(", ")} cannot change without a restart`, {
        remedy: "nothing was applied; restart the daemon, or undo that change",
      });
    }
    await applyToProxies(next);
    // In place, since the daemon's parts hold on to these objects.
    for (const key of Object.keys(config)) Reflect.deleteProperty(config, key);
    Object.assign(config, next);
    Object.assign(allowedPaths, allowPaths(next.allowedPaths));
    log.level = next.logLevel;
    log.info({ changed }, "reloaded");
    return { changed };
  }

  const serial = new Serial();
  return () =>
    serial.run(reload).catch((error) => {
      log.warn({ cause: explanationOf(error) }, "not reloaded; the old config stays");
      throw error;
    });
}
