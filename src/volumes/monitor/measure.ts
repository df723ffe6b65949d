// Works out how each volume is measured, and reads quota counters. Nothing here walks.
import { type Counters, type ProjectFacts, quotaAddon } from "../../native/quota.ts";
import { judgeProject } from "../../quota/support.ts";
import type { Root } from "../../tree/root.ts";
import { limitsOf } from "../../usage/quota.ts";
import { waitAtMost } from "../../util/async.ts";
import type { Context } from "../context.ts";
import { holdsForeignEntries, quotasAreOff } from "../steps/eligibility.ts";
import { withRecordedRoot } from "../store/place.ts";
import type { Tracked } from "../store/tracked.ts";

const patienceMilliseconds = 2000;

/** Compares a volume's root with its entry, applies its limits, and chooses its method. The caller holds `work`. */
export function assess(context: Context, volume: Tracked): Promise<void> {
  const { path } = volume;
  return withRecordedRoot(path, volume.entry.place, async (root, facts) => {
    volume.seen = { path, directory: facts };
    volume.enforcing = facts.quota.enforcing;
    const { project } = volume.entry;
    if (project?.phase === "tagged" && facts.quota.counting && context.config.mode !== "off") {
      const { id, limitBytes, limitInodes } = project;
      // A directory's owner may reset its project ID.
      const lapsed = facts.projectId === 0 || (facts.projectId === id && (!facts.inherits || facts.mark));
      if (lapsed) await context.store.updateProject(volume, { phase: "tagging" });
      else if ((limitBytes ?? limitInodes) !== undefined && !root.facts.readOnly) {
        await quotaAddon().setLimits(root.handle, id, limitBytes ?? 0, limitInodes ?? 0);
        if (facts.counters) [facts.counters] = await quotaAddon().readCounters(root.handle, [id]);
      }
    }

    const verdict = await judge(context, volume, root, facts);
    if ("counters" in verdict) {
      volume.measureBy({ by: "quota", projectId: facts.projectId });
      note(context, volume, verdict.counters);
    } else {
      volume.measureBy({ by: "walk", reason: verdict.unavailable });
      if (volume.state === "active") context.walker.wake();
    }
  });
}

async function judge(
  { config }: Context,
  { entry: { project, untaggedBecause } }: Tracked,
  root: Root,
  facts: ProjectFacts,
): ReturnType<typeof judgeProject> {
  if (config.mode === "off") return { unavailable: quotasAreOff };
  if (untaggedBecause) return { unavailable: untaggedBecause };
  if (project?.phase === "partial") return { unavailable: holdsForeignEntries };
  if (project && project.phase !== "tagged") return { unavailable: "its tagging is not finished" };
  if (project && facts.projectId !== project.id) {
    return { unavailable: `someone else moved its root to project ${facts.projectId}` };
  }
  return judgeProject(root, facts, project?.id);
}

function note({ limits }: Context, volume: Tracked, counters: Counters): void {
  const { bytes, inodes } = counters;
  volume.figure = { bytes, inodes, ...(volume.enforcing && limitsOf(counters)), at: performance.now() };
  limits.review(volume);
}

export function groupBy<K>(volumes: Tracked[], keyOf: (volume: Tracked) => K): Map<K, Tracked[]> {
  const groups = new Map<K, Tracked[]>();
  for (const volume of volumes) {
    const group = groups.get(keyOf(volume));
    if (group) group.push(volume);
    else groups.set(keyOf(volume), [volume]);
  }
  return groups;
}

/** Reads counters with one descriptor for each filesystem, and keeps none open, so that it can be unmounted. */
export class CounterReader {
  readonly #reading = new Map<number | undefined, Promise<void>>();
  readonly #context: Context;

  constructor(context: Context) {
    this.#context = context;
  }

  /** A filesystem that does not answer in time keeps its old figures, and their age shows it. */
  refreshAll(): Promise<void> {
    const counted = this.#context.store.all().filter((volume) => volume.method?.by === "quota");
    for (const [device, volumes] of groupBy(counted, (volume) => volume.seen?.directory.device)) {
      if (this.#reading.has(device)) continue;
      this.#reading.set(
        device,
        this.#read(volumes).finally(() => this.#reading.delete(device)),
      );
    }
    return waitAtMost(patienceMilliseconds, Promise.all(this.#reading.values()));
  }

  async refresh(volume: Tracked): Promise<void> {
    if (volume.method?.by === "quota") await waitAtMost(patienceMilliseconds, this.#read([volume]));
  }

  async #read(volumes: Tracked[]): Promise<void> {
    const methods = volumes.map((volume) => volume.method);
    const ids = methods.map((method) => (method?.by === "quota" ? method.projectId : 0));
    // Any of the volumes leads to the filesystem, but some may have just gone.
    for (const door of volumes) {
      const read = await withRecordedRoot(door.path, door.entry.place, async (root, { quota }) => ({
        quota,
        counters: quota.counting ? await quotaAddon().readCounters(root.handle, ids) : [],
      })).catch(() => undefined);
      if (!read) continue;
      volumes.forEach((volume, at) => {
        if (volume.method !== methods[at]) return;
        const counters = read.counters[at];
        // After a remount with other options, the next survey assesses the volume anew.
        if (!counters || read.quota.enforcing !== volume.enforcing) volume.measureBy(undefined);
        else note(this.#context, volume, counters);
      });
      return;
    }
  }
}
