import { basename } from "node:path";
import type { Directory } from "../../native/quota.ts";
import type { Resource, Volume, VolumeState } from "../../schema/volumes.ts";
import { Serial } from "../../util/async.ts";
import { messageOf } from "../../util/errors.ts";
import { escapeName } from "../../util/escape.ts";
import { kubeletNames } from "../../util/paths.ts";
import type { Entry } from "./record.ts";

export interface Figure {
  bytes: number;
  inodes: number;
  limitBytes?: number;
  limitInodes?: number;
  /** By `performance.now()`, like every moment in this folder. */
  at: number;
}

export type Method = { by: "quota"; projectId: number } | { by: "walk"; reason: string };

export interface LimitHit {
  limit: number;
  used: number;
  lastAt: number;
}

const retrySeconds = { first: 30, longest: 3600 };

/** A volume on record, with what the daemon has learnt of it since it started. */
export class Tracked {
  /** Tagging, releasing and every change of the entry go through here. */
  readonly work = new Serial();
  readonly hits = new Map<Resource, LimitHit>();
  /** Absent while the volume is at none of its paths. */
  seen?: { path: string; directory: Directory };
  /** Absent until it has been worked out for the directory as it is now. */
  method?: Method;
  /** On record, but not yet handed to whoever asked for it. The survey leaves it to them. */
  enrolling = false;
  enforcing = false;
  figure?: Figure;
  problem?: string;
  walkProblem?: string;
  retryAt = 0;
  /** The walk that writes to the tree, as the volume's path spells it and as its jobs do. */
  writing?: { path: string; jobPath: string; abandoned: boolean };
  #failures = 0;

  constructor(public entry: Entry) {}

  get path(): string {
    return this.seen?.path ?? this.entry.paths[0];
  }

  get state(): VolumeState {
    const phase = this.entry.project?.phase;
    if (phase === "releasing") return "releasing";
    if (!this.seen) return "unmounted";
    return phase === "tagging" ? "tagging" : "active";
  }

  measureBy(method: Method | undefined): void {
    // A counter's last value must not pass for a walk's.
    if (this.method?.by === "quota" && method?.by !== "quota") this.figure = undefined;
    this.method = method;
  }

  lostSight(): void {
    this.seen = undefined;
    this.method = undefined;
    this.figure = undefined;
    this.recovered();
  }

  failed(error: unknown): void {
    this.problem = escapeName(messageOf(error));
    const seconds = Math.min(retrySeconds.first * 2 ** this.#failures++, retrySeconds.longest);
    this.retryAt = performance.now() + seconds * 1000;
  }

  recovered(): void {
    this.problem = undefined;
    this.retryAt = 0;
    this.#failures = 0;
  }

  describe(): Volume {
    const { entry, figure, method } = this;
    const { podUid, volumeName } = kubeletNames(this.path);
    const name = entry.name ?? volumeName ?? (entry.source === "discover" ? basename(this.path) : undefined);
    const foreign = method?.by === "quota" && !entry.project;
    const limits = method?.by === "quota" && figure ? figure : entry.project;
    return {
      path: escapeName(this.path),
      name: name && escapeName(name),
      source: entry.source,
      state: this.state,
      method: method?.by ?? (entry.project?.phase === "tagged" ? "quota" : "walk"),
      reason: method?.by === "walk" ? method.reason : undefined,
      projectId: foreign ? method.projectId : entry.project?.id,
      foreignProject: foreign || undefined,
      bytes: figure?.bytes,
      inodes: figure?.inodes,
      ageSeconds: figure && Math.round(performance.now() - figure.at) / 1000,
      limitBytes: limits?.limitBytes || undefined,
      limitInodes: limits?.limitInodes || undefined,
      limitsReached: this.hits.size > 0 ? [...this.hits.keys()] : undefined,
      podUid: podUid && escapeName(podUid),
      problem: this.problem ?? (method?.by === "walk" ? this.walkProblem : undefined),
      warnings: this.#warnings(),
    };
  }

  #warnings(): string[] {
    const { untaggable, limitBytes, limitInodes } = this.entry.project ?? {};
    const warnings: string[] = [];
    if (untaggable) {
      warnings.push(
        `${untaggable} existing symlinks, FIFOs, sockets or devices cannot be given a project ID: ` +
          "they are not counted, and renaming one fails with EXDEV until it is made anew",
      );
    }
    if ((limitBytes || limitInodes) && this.state === "tagging") {
      warnings.push("the limits take effect once its tagging is finished");
    }
    if ((limitBytes || limitInodes) && this.state === "active" && this.method && !this.enforcing) {
      warnings.push("the limits are not enforced at present; mount the filesystem with -o prjquota");
    }
    return warnings;
  }
}
