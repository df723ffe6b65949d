import { closeSync } from "node:fs";
import { type LimitWarning, quotaAddon } from "../../../platform/native/quota.ts";
import type { Resource } from "../../../platform/schema/volumes.ts";
import { errnoOf } from "../../../platform/util/errors.ts";
import type { Services } from "../../services/services.ts";
import type { TrackedVolume } from "../store/volume.ts";
import type { VolumeMetrics } from "./metrics.ts";

/** A hit is over once usage is under this share of the limit, so a volume that hovers there gives one event. */
const relief = 0.9;
/** One large write can be refused while usage stays low. Such a hit ends when none has followed for this long. */
const quietMilliseconds = 300_000;

const limitField = { bytes: "limitBytes", inodes: "limitInodes" } as const;

type Audience = Pick<Services, "log" | "events"> & { metrics: VolumeMetrics };

/** Turns full counters, and the kernel's reports of refused writes, into one event for each time a limit is hit. */
export class LimitWatch {
  #socket?: number | null;
  readonly #audience: Audience;

  constructor(audience: Audience) {
    this.#audience = audience;
  }

  /** Call it with each new figure, and name the resource if the kernel has just refused a writer. */
  review(volume: TrackedVolume, refused?: Resource): void {
    const { figure, hits } = volume;
    if (!figure) return;
    for (const resource of ["bytes", "inodes"] as const) {
      const used = figure[resource];
      const limit = figure[limitField[resource]];
      if (hits.get(resource)?.limit !== limit) hits.delete(resource);
      if (!limit) continue;
      this.#listen();
      const hit = hits.get(resource);
      if (used >= limit || refused === resource) {
        hits.set(resource, { limit, used, lastAt: figure.at });
        if (!hit) this.#report(volume, resource, used, limit);
      } else if (hit && used < limit * relief) {
        if (used < hit.used * relief || figure.at - hit.lastAt > quietMilliseconds) hits.delete(resource);
      }
    }
  }

  /** The kernel's reports since the last call, each once. */
  drain(): LimitWarning[] {
    const warnings = typeof this.#socket === "number" ? quotaAddon().drainLimitWarnings(this.#socket) : [];
    return [...new Map(warnings.map((warning) => [JSON.stringify(warning), warning])).values()];
  }

  close(): void {
    if (typeof this.#socket === "number") closeSync(this.#socket);
    this.#socket = null;
  }

  #listen(): void {
    if (this.#socket !== undefined) return;
    try {
      this.#socket = quotaAddon().openLimitWarnings();
    } catch (error) {
      this.#socket = null;
      this.#audience.log.warn(
        { code: errnoOf(error) },
        "no netlink socket: a limit is noticed only when its counter is full",
      );
    }
  }

  #report(volume: TrackedVolume, resource: Resource, used: number, limit: number): void {
    const { log, events, metrics } = this.#audience;
    const { path, name, podUid, projectId } = volume.describe();
    const event = { path, name, podUid, projectId, resource, used, limit };
    metrics.limitEvents.inc({ resource });
    events.emit("event", "limit-reached", event);
    // In a log line, `name` is the logger's own.
    log.warn({ path, volume: name, podUid, projectId, resource, used, limit }, "volume reached its limit");
  }
}
