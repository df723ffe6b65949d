// Puts the parts of tracking together, and runs their timers. steps/reconciler.ts describes the states.
import type { Volume } from "../../platform/schema/volumes.ts";
import { repeat, waitAtMost } from "../../platform/util/async.ts";
import { absolutePath } from "../../platform/util/paths.ts";
import { ProjectFiles } from "../quota/project-files.ts";
import { requireQuotas } from "../quota/require.ts";
import type { Services } from "../services/services.ts";
import { Discovery } from "./monitor/discover.ts";
import { LimitWatch } from "./monitor/limits.ts";
import { Meter } from "./monitor/meter.ts";
import { createVolumeMetrics, registerVolumeGauges } from "./monitor/metrics.ts";
import { Scan } from "./monitor/scan.ts";
import { UsageWalker } from "./monitor/walker.ts";
import { Sizes } from "./sizes.ts";
import { Admission } from "./steps/admission.ts";
import { daemonCaller, Reconciler } from "./steps/reconciler.ts";
import { interrupted, Tagger } from "./steps/tagger.ts";
import { Locator } from "./store/locator.ts";
import { VolumeStore } from "./store/store.ts";
import { Tracker } from "./tracker.ts";
import type { Volumes } from "./types.ts";
import { usage, usageOfTagged } from "./usage.ts";

/** A hung mount may delay the daemon's start by this much, and no more. */
const startMilliseconds = 5000;
/** Less than the daemon waits for all its parts. */
const stopMilliseconds = 3000;
const warningPollSeconds = 0.5;
/** Each look costs the API server one request for each limited volume that is in use. */
const scansPerLookAtSizes = 6;

export async function startVolumes(services: Services): Promise<Volumes> {
  const { log, registry, events, opener, jobs, walks } = services;
  const { quota: config, discover, allowedPaths, stateDir } = services.config;
  if (config.mode === "require") await requireQuotas(opener, [...allowedPaths, ...discover]);
  const quotasOn = config.mode !== "off";
  const stopper = new AbortController();
  const stopping = stopper.signal;

  const store = await VolumeStore.open(stateDir, services.records);
  const metrics = createVolumeMetrics(registry);
  const files = new ProjectFiles(config, () => store.listing());
  const locator = new Locator(opener);
  const limits = new LimitWatch(log, events, metrics);
  const meter = new Meter({ quotasOn, locator, limits });
  const walker = new UsageWalker({ config, log, metrics, store, locator });
  const tagger = new Tagger(walks, locator);
  const reconciler = new Reconciler({
    quotasOn,
    log,
    metrics,
    opener,
    store,
    files,
    locator,
    tagger,
    meter,
    walker,
  });
  const admission = new Admission({ config, opener, store, files, locator, tagger, reconciler });
  const sizes = new Sizes({ log, cluster: () => services.cluster, store, reconciler });
  const tracker = new Tracker({
    quotasOn,
    log,
    opener,
    jobs,
    walks,
    store,
    admission,
    reconciler,
    tagger,
    sizes,
  });
  const scan = new Scan({ quotasOn, log, metrics, opener, store, files, reconciler, stopping });
  const track = (path: string, trustedPrefix: string): Promise<Volume> =>
    tracker.track({ path }, { caller: daemonCaller, trustedPrefix });
  const discoveries = discover.map(
    (pattern) => new Discovery(pattern, { log, metrics, opener, store, track, stopping }),
  );

  const list = async (): Promise<Volume[]> => {
    await meter.refreshAll(store.all());
    return store.all().map((volume) => volume.describe());
  };
  registerVolumeGauges(registry, list);

  const watchLimits = (): Promise<void> =>
    meter.refreshAll(store.all().filter(({ figure }) => figure?.limitBytes || figure?.limitInodes));
  const heedWarnings = async (): Promise<void> => {
    for (const { device, projectId, resource } of limits.drain()) {
      const volume = store
        .all()
        .find(({ seen }) => seen?.facts.device === device && seen.facts.projectId === projectId);
      if (!volume) continue;
      await meter.refresh(volume);
      limits.review(volume, resource);
    }
  };
  const onError = (error: unknown): void => log.error({ err: error }, "upkeep of volumes failed");
  const scanOnce = (): Promise<void> => waitAtMost(startMilliseconds, scan.run().catch(onError));
  await scanOnce();
  const timers = [
    repeat(config.scanIntervalSeconds, scanOnce, onError),
    repeat(config.scanIntervalSeconds, watchLimits, onError),
    repeat(config.scanIntervalSeconds * scansPerLookAtSizes, () => sizes.follow(), onError),
    repeat(warningPollSeconds, heedWarnings, onError),
    ...discoveries.map((discovery) =>
      repeat(config.scanIntervalSeconds, () => discovery.run(), onError, { firstAfterSeconds: 0 }),
    ),
  ];
  walker.run(stopping).catch(onError);

  const forUsage = { quotasOn, opener, store };
  return {
    list,
    usage: (root, request, options) => usage(forUsage, root, request, options),
    usageOfTagged: (request, opening) => usageOfTagged(forUsage, request, opening),
    track: (request, requester) => tracker.track(request, requester),
    prepareAndTrack: (submission) => tracker.prepareAndTrack(submission),
    untrack: (path, requester) => tracker.untrack(absolutePath(path), requester),
    detach: (path) => tracker.detach(absolutePath(path)),
    hold: (path, work) => tracker.hold(absolutePath(path), work),
    async find(path) {
      const volume = store.at(absolutePath(path)).find((each) => each.seen);
      if (volume) await meter.refresh(volume);
      return volume?.describe();
    },
    async stop() {
      stopper.abort();
      for (const cancel of timers) cancel();
      limits.close();
      const ending = store.all().map((volume) => {
        volume.stopWriting?.(interrupted());
        return Promise.all([volume.idle(), walker.cancel(volume)]);
      });
      await waitAtMost(stopMilliseconds, Promise.all(ending));
      await store.idle();
    },
  };
}
