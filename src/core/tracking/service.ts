// Puts the parts of tracking together, and runs their timers. steps/reconcile.ts describes the states.
import { Condition, repeat, waitAtMost } from "../../platform/util/async.ts";
import { ProjectFiles } from "../quota/project-files.ts";
import { requireQuotas } from "../quota/require.ts";
import type { Services } from "../services/services.ts";
import type { Tracking } from "./context.ts";
import { Discovery } from "./monitor/discover.ts";
import { LimitWatch } from "./monitor/limits.ts";
import { heedLimitWarnings, refreshLimited } from "./monitor/meter.ts";
import { createVolumeMetrics, registerVolumeGauges } from "./monitor/metrics.ts";
import { Scan } from "./monitor/scan.ts";
import { keepWalking } from "./monitor/walker.ts";
import { followSizes } from "./sizes.ts";
import { VolumeStore } from "./store/store.ts";
import { Tracker } from "./tracker.ts";

/** A hung mount may delay the daemon's start by this much, and no more. */
const startMilliseconds = 5000;
/** Less than the daemon waits for all its parts. */
const stopMilliseconds = 3000;
const warningPollSeconds = 0.5;
/** Each look costs the API server one request for each limited volume that is in use. */
const scansPerLookAtSizes = 6;

/** `stop` ends the timers and waits for the record. The walks are stopped with the daemon's other jobs. */
export async function startTracking(services: Services): Promise<Tracker & { stop(): Promise<void> }> {
  const { log, registry, events, opener, jobs, walks } = services;
  const { quota: config, discover, allowedPaths, stateDir } = services.config;
  if (config.mode === "require") await requireQuotas(opener, [...allowedPaths, ...discover]);
  const stopper = new AbortController();
  const store = await VolumeStore.open(stateDir, services.records);
  const metrics = createVolumeMetrics(registry);
  const tracking: Tracking = {
    log,
    events,
    opener,
    jobs,
    walks,
    config,
    quotasOn: config.mode !== "off",
    cluster: () => services.cluster,
    metrics,
    store,
    files: new ProjectFiles(config, () => store.listing()),
    limits: new LimitWatch({ log, events, metrics }),
    readings: new Map(),
    walkWanted: new Condition(),
    stopping: stopper.signal,
  };
  const tracker = new Tracker(tracking);
  registerVolumeGauges(registry, () => tracker.list());

  const onError = (error: unknown): void => log.error({ err: error }, "upkeep of volumes failed");
  const scan = new Scan(tracking);
  const scanOnce = (): Promise<unknown> => waitAtMost(startMilliseconds, scan.run().catch(onError));
  await scanOnce();
  const discoveries = discover.map((pattern) => new Discovery(pattern, tracking, tracker));
  const timers = [
    repeat(config.scanIntervalSeconds, scanOnce, onError),
    repeat(config.scanIntervalSeconds, () => refreshLimited(tracking), onError),
    repeat(config.scanIntervalSeconds * scansPerLookAtSizes, () => followSizes(tracking), onError),
    repeat(warningPollSeconds, () => heedLimitWarnings(tracking), onError),
    ...discoveries.map((discovery) =>
      repeat(config.scanIntervalSeconds, () => discovery.run(), onError, { firstAfterSeconds: 0 }),
    ),
  ];
  keepWalking(tracking).catch(onError);

  async function stop(): Promise<void> {
    stopper.abort();
    for (const cancel of timers) cancel();
    tracking.limits.close();
    await waitAtMost(stopMilliseconds, Promise.all(store.all().map((volume) => volume.idle())));
    await store.idle();
  }
  return Object.assign(tracker, { stop });
}
