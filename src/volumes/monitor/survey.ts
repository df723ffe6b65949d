// Compares the record with the disk, at start and at intervals, and takes up whatever is unfinished.

import { type Directory, describeDirectories } from "../../native/quota.ts";
import { readMounts } from "../../tree/mountinfo.ts";
import { messageOf } from "../../util/errors.ts";
import type { Context } from "../context.ts";
import { daemonCaller } from "../steps/passes.ts";
import { forget, release, releaseVanished } from "../steps/release.ts";
import { noteFailure, settle } from "../steps/tagging.ts";
import { isAt, locate, type Whereabouts } from "../store/place.ts";
import type { Tracked } from "../store/tracked.ts";
import { assess, groupBy } from "./measure.ts";

const differ = (a: Directory, b: Directory): boolean =>
  a.device !== b.device || a.projectId !== b.projectId || a.inherits !== b.inherits || a.mark !== b.mark;

export class Survey {
  /** By filesystem. One that hangs holds up only its own volumes, and only one thread. */
  readonly #running = new Map<string, Promise<void>>();
  #filesProblem?: string;
  readonly #context: Context;

  constructor(context: Context) {
    this.#context = context;
  }

  /** Resolves when every volume has been looked at. Walks that it started go on. */
  async run(): Promise<void> {
    const groups = groupBy(this.#context.store.all(), ({ entry: { place } }) =>
      place.inode ? place.filesystem : place.mountPoint,
    );
    const started: Promise<void>[] = [];
    for (const [key, volumes] of groups) {
      if (this.#running.has(key)) continue;
      const running = this.#visitAll(volumes).finally(() => this.#running.delete(key));
      this.#running.set(key, running);
      started.push(running);
    }
    await Promise.all([...started, this.#mendFiles()]);
  }

  async #mendFiles(): Promise<void> {
    const { files, log, tallies, config, store } = this.#context;
    if (config.mode === "off" && store.listing().size === 0) return;
    const cause = await files.sync().then(() => undefined, messageOf);
    if (cause) tallies.errors.inc({ op: "project-files" });
    if (cause && cause !== this.#filesProblem) log.warn({ cause }, "the project files are out of date");
    this.#filesProblem = cause;
  }

  async #visitAll(volumes: Tracked[]): Promise<void> {
    const paths = volumes.map((volume) => volume.path);
    const directories = await describeDirectories(paths);
    const sightings = volumes.map((volume, at): Whereabouts | undefined => {
      const directory = directories[at];
      const path = paths[at] ?? "";
      if (!isAt(volume.entry.place, directory)) return undefined;
      volume.seen ??= { path, directory };
      return { is: "present", path, directory };
    });

    const mounts = sightings.includes(undefined) ? readMounts() : undefined;
    for (const [at, volume] of volumes.entries()) {
      if (this.#context.stopping.aborted) return;
      const found = sightings[at] ?? (await locate(volume.entry, mounts));
      if (volume.enrolling || volume.work.busy || !this.#context.store.has(volume)) continue;
      await this.#visit(volume, found).catch((error: unknown) =>
        noteFailure(this.#context, volume, found.is === "present" ? "track" : "release", error),
      );
    }
  }

  async #visit(volume: Tracked, found: Whereabouts): Promise<void> {
    const context = this.#context;
    if (found.is === "present") {
      const { path, directory } = found;
      if (!volume.seen || differ(volume.seen.directory, directory)) volume.measureBy(undefined);
      volume.seen = { path, directory };
    } else if (volume.seen) {
      volume.lostSight();
    }
    if (performance.now() < volume.retryAt) return;

    if (found.is === "gone") return volume.work.run(() => releaseVanished(context, volume));
    if (volume.state === "releasing") {
      if (found.is === "unmounted") return;
      void volume.work
        .run(() => release(context, volume, daemonCaller))
        .catch((error: unknown) => noteFailure(context, volume, "release", error));
    } else if (found.is === "present") {
      if (!volume.method) await volume.work.run(() => assess(context, volume));
      const unfinished = volume.state === "tagging" && context.config.mode !== "off";
      if (unfinished) void volume.work.run(() => settle(context, volume, daemonCaller));
      else if (volume.retryAt) volume.recovered();
    } else if (volume.entry.source !== "api" && !volume.entry.project) {
      // Such as an emptyDir in memory. Nothing is lost: it would be tracked again if it came back.
      await volume.work.run(() => forget(context, volume));
    }
  }
}
