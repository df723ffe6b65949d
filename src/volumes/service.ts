import type { Services } from "../daemon/services.ts";
import { absolutePath } from "../tree/paths.ts";
import type { Context } from "./context.ts";
import { Discovery } from "./discover.ts";
import { Ledger } from "./ledger.ts";
import { LimitWatch } from "./limits.ts";
import { CounterReader } from "./measure.ts";
import { createTallies, registerVolumeGauges } from "./metrics.ts";
import { abandonPasses, daemonCaller } from "./passes.ts";
import { ProjectFiles } from "./project-files.ts";
import { requireQuotas } from "./require.ts";
import type { Volume } from "./schema.ts";
import { repeat, Serial, waitAtMost } from "./serial.ts";
import { Survey } from "./survey.ts";
import { prepareAndTrack, track } from "./track.ts";
import type { Volumes } from "./types.ts";
import { detach, untrack } from "./untrack.ts";
import { usage, usageOfTagged } from "./usage.ts";
import { FallbackWalker } from "./walker.ts";

/** A hung mount may delay the daemon's start or stop by this much, and no more. */
const patienceMilliseconds = 5000;
const warningPollSeconds = 0.5;

export async function startVolumes(services: Services): Promise<Volumes> {
  const { quota: config, discover, allowedPaths } = services.config;
  if (config.mode === "require") await requireQuotas([...allowedPaths, ...discover]);
  const stop = new AbortController();
  const context = await createContext(services, stop.signal);
  const { ledger, limits, walker, log } = context;
  const counters = new CounterReader(context);
  const survey = new Survey(context);
  const discovery = new Discovery(context, discover, (path, trustedPrefix) =>
    track(context, { path }, { caller: daemonCaller, trustedPrefix }),
  );

  const list = async (): Promise<Volume[]> => {
    await counters.refreshAll();
    return ledger.all().map((volume) => volume.describe());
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
      const volume = ledger.at(absolutePath(path)).find((each) => each.seen);
      if (volume) await counters.refresh(volume);
      return volume?.describe();
    },
    async stop() {
      stop.abort();
      for (const cancel of timers) cancel();
      limits.close();
      const ending = ledger
        .all()
        .map((volume) => abandonPasses(context, volume).then(() => volume.work.idle()));
      await waitAtMost(patienceMilliseconds, Promise.all(ending));
      await ledger.idle();
    },
  };
}

async function createContext(services: Services, stopping: AbortSignal): Promise<Context> {
  const { log, jobs, events, registry } = services;
  const config = services.config.quota;
  const ledger = await Ledger.open(services.config.stateDir);
  const tallies = createTallies(registry);
  return {
    config,
    log,
    jobs,
    tallies,
    ledger,
    stopping,
    files: new ProjectFiles(config, () => ledger.listing()),
    limits: new LimitWatch(log, events, tallies),
    walker: new FallbackWalker(config, ledger, log, tallies),
    admissions: new Serial(),
    vanished: new Set(),
  };
}

async function heedWarnings({ limits, ledger }: Context, counters: CounterReader): Promise<void> {
  for (const { device, projectId, resource } of limits.drain()) {
    const volume = ledger
      .all()
      .find(({ seen }) => seen?.directory.device === device && seen.directory.projectId === projectId);
    if (!volume) continue;
    await counters.refresh(volume);
    limits.review(volume, resource);
  }
}
