import type { MetricRegistry, Sample } from "../../../platform/host/metrics.ts";
import {
  resourceSchema,
  trackingStateSchema,
  type Volume,
  volumeMethodSchema,
} from "../../../platform/schema/volumes.ts";
import { sharedWhilePending } from "../../../platform/util/async.ts";

export const createVolumeMetrics = (registry: MetricRegistry) => ({
  limitEvents: registry.counter(
    "volready_volume_limit_events_total",
    "Times that a volume reached a limit.",
    { resource: resourceSchema.options },
  ),
  walks: registry.counter("volready_volume_walks_total", "Walks that measured a volume without a quota."),
  walkSeconds: registry.counter("volready_volume_walk_seconds_total", "Time spent in those walks."),
  errors: registry.counter("volready_volume_errors_total", "Failures in the upkeep of tracked volumes.", {
    op: ["track", "release", "measure", "project-files"],
  }),
});
export type VolumeMetrics = ReturnType<typeof createVolumeMetrics>;

const identityLabels = ["path", "name", "pod_uid", "namespace", "pod", "persistentvolumeclaim"];

/** `list` must not walk: every scrape calls it, once. */
export function registerVolumeGauges(registry: MetricRegistry, list: () => Promise<Volume[]>): void {
  // The registry collects all its metrics at the same time, so they share one listing.
  const current = sharedWhilePending(list);
  const perVolume = (
    metric: string,
    help: string,
    extra: string[],
    samples: (of: Volume) => Sample[],
  ): void =>
    registry.gauges(`volready_volume_${metric}`, help, [...identityLabels, ...extra], async () =>
      (await current())
        .filter(({ state }) => state === "active" || state === "tagging")
        .flatMap((volume) => {
          const { path, name = "", podUid = "", namespace = "", pod = "", claim = "" } = volume;
          const identity = { path, name, pod_uid: podUid, namespace, pod, persistentvolumeclaim: claim };
          return samples(volume).map(([labels, value]): Sample => [{ ...identity, ...labels }, value]);
        }),
    );

  perVolume("used_bytes", "Bytes that a tracked volume occupies.", [], ({ bytes }) => [[{}, bytes]]);
  perVolume("used_inodes", "Inodes that a tracked volume holds.", [], ({ inodes }) => [[{}, inodes]]);
  perVolume("limit_bytes", "A volume's limit on bytes.", [], ({ limitBytes }) => [[{}, limitBytes]]);
  perVolume("limit_inodes", "A volume's limit on inodes.", [], ({ limitInodes }) => [[{}, limitInodes]]);
  perVolume(
    "usage_age_seconds",
    "Time since a volume was measured.",
    ["method"],
    ({ method, ageSeconds }) => [[{ method }, ageSeconds]],
  );
  perVolume("limit_reached", "1 while a volume is at a limit.", ["resource"], (volume) =>
    resourceSchema.options.map((resource) => {
      const limit = resource === "bytes" ? volume.limitBytes : volume.limitInodes;
      return [{ resource }, limit && Number(volume.limitsReached?.includes(resource) ?? false)];
    }),
  );
  registry.gauges("volready_volumes", "Tracked volumes.", ["state", "method"], async () => {
    const volumes = await current();
    return trackingStateSchema.options.flatMap((state) =>
      volumeMethodSchema.options.map(
        (method): Sample => [
          { state, method },
          volumes.filter((volume) => volume.state === state && volume.method === method).length,
        ],
      ),
    );
  });
}
