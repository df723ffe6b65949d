import { ProjectFiles } from "../quota/project-files.ts";
import { requireQuotas } from "../quota/require.ts";
import type { Volume } from "../schema/volumes.ts";
import type { Services } from "../services/services.ts";
import { repeat, Serial, waitAtMost } from "../util/async.ts";
import { absolutePath } from "../util/paths.ts";
import type { Context } from "./context.ts";
import { Discovery } from "./monitor/discover.ts";
import { LimitWatch } from "./monitor/limits.ts";
import { CounterReader } from "./monitor/measure.ts";
import { createVolumeCounters, registerVolumeGauges } from "./monitor/metrics.ts";
import { Survey } from "./monitor/survey.ts";
import { FallbackWalker } from "./monitor/walker.ts";
import { abandonPasses, daemonCaller } from "./steps/passes.ts";
import { VolumeStore } from "./store/store.ts";
import { prepareAndTrack, track } from "./track.ts";
import type { Volumes } from "./types.ts";
import { detach, untrack } from "./untrack.ts";
import { usage, usageOfTagged } from "./usage.ts";

/** A hung mount may delay the daemon's start or stop by this much, and no more. */
const patienceMilliseconds = 5000;
const warningPollSeconds = 0.5;

export async function startVolumes(services: Services): Promise<Volumes> {
  const { quota: config, discover, allowedPaths } = services.config;
  if (config.mode === "require") await requireQuotas([...allowedPaths, ...discover]);
  const stop = new AbortController();
  const context = await createContext(services, stop.signal);
  const { store, limits, walker, log } = context;
  const counters = new CounterReader(context);
  const survey = new Survey(context);
  const discovery = new Discovery(context, discover, (path, trustedPrefix) =>
    track(context, { path }, { caller: daemonCaller, trustedPrefix }),
  );

  const list = async (): Promise<Volume[]> => {
    await counters.refreshAll();
    return store.all().map((volume) => volume.describe());
  };
  registerVolumeGauges(services.registry, list);

  const onError = (error: unknown): void => log.error({ err: error }, "upkeep of volumes failed");
  const upkeep = async (): Promise<void> => {
    await waitAtMost(patienceMilliseconds, survey.run().catch(onError));
    await counters.refreshAll();
  };
  await upkeep();
  const timers = [
    repeat(config.scanIntervalSeconds, upkeep, onError),
    repeat(config.scanIntervalSeconds, () => discovery.scan(), onError),
    repeat(warningPollSeconds, () => heedWarnings(context, counters), onError),
  ];
  discovery.scan().catch(onError);
  walker.run(stop.signal).catch(onError);

  return {
    list,
    usage: (root, request, options) => usage(context, root, request, options),
    usageOfTagged: (request, opening) => usageOfTagged(context, request, opening),
    track: (request, asker) => track(context, request, asker),
    prepareAndTrack: (submission) => prepareAndTrack(context, submission),
    untrack: (path, asker) => untrack(context, absolutePath(path), asker),
    detach: (path) => detach(context, absolutePath(path)),
    async find(path) {
      const volume = store.at(absolutePath(path)).find((each) => each.seen);
      if (volume) await counters.refresh(volume);
      return volume?.describe();
    },
    async stop() {
      stop.abort();
      for (const cancel of timers) cancel();
      limits.close();
      const ending = store
        .all()
        .map((volume) => abandonPasses(context, volume).then(() => volume.work.idle()));
      await waitAtMost(patienceMilliseconds, Promise.all(ending));
      await store.idle();
    },
  };
}

async function createContext(services: Services, stopping: AbortSignal): Promise<Context> {
  const { log, opener, jobs, walks, events, registry } = services;
  const config = services.config.quota;
  const store = await VolumeStore.open(services.config.stateDir);
  const tallies = createVolumeCounters(registry);
  return {
    config,
    log,
    opener,
    jobs,
    walks,
    tallies,
    store,
    stopping,
    files: new ProjectFiles(config, () => store.listing()),
    limits: new LimitWatch(log, events, tallies),
    walker: new FallbackWalker(config, store, log, tallies),
    admissions: new Serial(),
    vanished: new Set(),
  };
}

async function heedWarnings({ limits, store }: Context, counters: CounterReader): Promise<void> {
  for (const { device, projectId, resource } of limits.drain()) {
    const volume = store
      .all()
      .find(({ seen }) => seen?.directory.device === device && seen.directory.projectId === projectId);
    if (!volume) continue;
    await counters.refresh(volume);
    limits.review(volume, resource);
  }
}
