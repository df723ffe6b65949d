import { Counter, Gauge, type Registry } from "prom-client";
import {
  resourceSchema,
  trackingStateSchema,
  type Volume,
  volumeMethodSchema,
} from "../../../platform/schema/volumes.ts";

export interface VolumeMetrics {
  limitEvents: Counter<"resource">;
  walks: Counter;
  walkSeconds: Counter;
  errors: Counter<"op">;
}

export function createVolumeMetrics(registry: Registry): VolumeMetrics {
  const counter = <Label extends string>(
    name: string,
    help: string,
    label?: Label,
    values: string[] = [],
  ) => {
    const made = new Counter<string>({ name, help, labelNames: label ? [label] : [], registers: [registry] });
    // A series that first appears with the value 1 shows no increase.
    if (label) for (const value of values) made.inc({ [label]: value }, 0);
    return made;
  };
  return {
    limitEvents: counter(
      "volready_volume_limit_events_total",
      "Times that a volume reached a limit.",
      "resource",
      resourceSchema.options,
    ),
    walks: counter("volready_volume_walks_total", "Walks that measured a volume without a quota."),
    walkSeconds: counter("volready_volume_walk_seconds_total", "Time spent in those walks."),
    errors: counter("volready_volume_errors_total", "Failures in the upkeep of tracked volumes.", "op", [
      "track",
      "release",
      "measure",
      "project-files",
    ]),
  };
}

type Sample = [labels: Record<string, string>, value: number | undefined];

/** `list` must not walk: every scrape calls it, once. */
export function registerVolumeGauges(registry: Registry, list: () => Promise<Volume[]>): void {
  // The registry collects all its metrics at the same time, so they share one listing.
  let listing: Promise<Volume[]> | undefined;
  const current = (): Promise<Volume[]> =>
    (listing ??= list().finally(() => {
      listing = undefined;
    }));

  const gauge = (
    name: string,
    help: string,
    labelNames: string[],
    samples: (all: Volume[]) => Sample[],
  ): void => {
    new Gauge({
      name,
      help,
      labelNames,
      registers: [registry],
      async collect() {
        const volumes = await current();
        this.reset();
        for (const [labels, value] of samples(volumes)) if (value !== undefined) this.set(labels, value);
      },
    });
  };
  const perVolume = (
    name: string,
    help: string,
    extra: string[],
    samples: (volume: Volume) => Sample[],
  ): void =>
    gauge(
      `volready_volume_${name}`,
      help,
      ["path", "name", "pod_uid", "namespace", "pod", "persistentvolumeclaim", ...extra],
      (volumes) =>
        volumes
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
  gauge("volready_volumes", "Tracked volumes.", ["state", "method"], (volumes) =>
    trackingStateSchema.options.flatMap((state) =>
      volumeMethodSchema.options.map(
        (method): Sample => [
          { state, method },
          volumes.filter((volume) => volume.state === state && volume.method === method).length,
        ],
      ),
    ),
  );
}
