import { basename } from "node:path";
import type { PodIdentity } from "../../../platform/kubernetes/cluster.ts";
import type { ProjectFacts } from "../../../platform/native/quota.ts";
import type { Resource, TrackingState, Volume } from "../../../platform/schema/volumes.ts";
import { Serial } from "../../../platform/util/async.ts";
import { messageOf } from "../../../platform/util/errors.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import { kubeletNames } from "../../../platform/util/paths.ts";
import { ownProjectOf } from "../../quota/mark.ts";
import type { Records } from "../../records/records.ts";
import type { Entry, Place } from "./record.ts";

export interface Figure {
  bytes: number;
  inodes: number;
  limitBytes?: number;
  limitInodes?: number;
  /** By `performance.now()`, like every moment in this folder. */
  at: number;
}

type Method = { by: "quota"; projectId: number } | { by: "statfs" } | { by: "walk"; reason: string };

interface LimitHit {
  limit: number;
  used: number;
  lastAt: number;
}

const retrySeconds = { first: 30, longest: 3600 };

/** What decides how a directory is measured. */
const essenceOf = ({ device, projectId, inherits, mark, quota }: ProjectFacts): string =>
  [device, projectId, inherits, mark, quota.counting, quota.enforcing].join();

/** A volume on record, with what the daemon has learnt of it since it started. */
export class TrackedVolume {
  readonly hits = new Map<Resource, LimitHit>();
  /** Absent while the volume is at none of its paths. */
  seen?: { path: string; facts: ProjectFacts };
  /** While its path has this stamp, the scan need not open it. */
  stamp?: string;
  /** Absent until it has been worked out for the directory as it is now. */
  method?: Method;
  figure?: Figure;
  problem?: string;
  walkProblem?: string;
  retryAt = 0;
  /** When it may next be measured by a walk. It is 0 before the first. */
  walkAt = 0;
  measuring?: { stopper: AbortController; done: Promise<void> };
  /** Stops the walks that are writing to the tree, if any are. */
  stopWriting?: (reason: Error) => void;
  readonly #work = new Serial();
  #holds = 0;
  #failures = 0;

  constructor(
    public entry: Entry,
    private readonly records: Pick<Records, "podsAt">,
  ) {}

  get path(): string {
    return this.seen?.path ?? this.entry.paths[0];
  }

  get place(): Place {
    return this.entry.place;
  }

  get state(): TrackingState {
    const phase = this.entry.project?.phase;
    if (phase === "releasing") return "releasing";
    if (!this.seen) return "unmounted";
    return phase === "tagging" ? "tagging" : "active";
  }

  /** The scan leaves a busy volume alone. */
  get busy(): boolean {
    return this.#work.busy || this.#holds > 0;
  }

  /** Makes it busy while `work` runs, without keeping other work out. */
  async hold<T>(work: () => Promise<T>): Promise<T> {
    this.#holds++;
    try {
      return await work();
    } finally {
      this.#holds--;
    }
  }

  /** Runs `task` after all earlier ones. `signal` ends only the wait for that turn. */
  inTurn<T>(task: () => Promise<T>, signal?: AbortSignal): Promise<T> {
    return new Promise((resolve, reject) => {
      signal?.throwIfAborted();
      const leave = (): void => reject(signal?.reason);
      signal?.addEventListener("abort", leave);
      const run = (): Promise<T> => {
        signal?.removeEventListener("abort", leave);
        signal?.throwIfAborted();
        return task();
      };
      this.#work.run(run).then(resolve, reject);
    });
  }

  idle(): Promise<void> {
    return this.#work.idle();
  }

  /** Its project's ID. That need not be on record: another volume may have taken the number in its absence. */
  get ownProjectId(): number | undefined {
    return this.entry.project?.id ?? (this.seen && ownProjectOf(this.seen.facts));
  }

  measureBy(method: Method | undefined): void {
    // A counter's last value must not pass for a walk's.
    if (this.method && this.method.by !== "walk" && method?.by !== this.method.by) this.figure = undefined;
    this.method = method;
  }

  seenAt(path: string, facts: ProjectFacts): void {
    if (!this.seen || essenceOf(this.seen.facts) !== essenceOf(facts)) this.measureBy(undefined);
    this.seen = { path, facts };
  }

  notSeen(): void {
    if (!this.seen) return;
    this.seen = this.stamp = this.method = this.figure = undefined;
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

  /** The pods that have it at any of its paths, with those at the current one first. */
  get pods(): PodIdentity[] {
    return [...new Set([this.path, ...this.entry.paths])].flatMap((path) => this.records.podsAt(path));
  }

  describe(): Volume {
    const { entry, figure, method } = this;
    const { podUid, volumeName } = kubeletNames(this.path);
    const name =
      entry.name ??
      volumeName ??
      (entry.source === "api" || entry.source === "csi" ? undefined : basename(this.path));
    const [pod] = this.pods;
    const asText = (text: string | undefined): string | undefined => text && escapeName(text);
    const { ownProjectId } = this;
    const foreign = method?.by === "quota" && ownProjectId === undefined;
    const limits = method?.by === "quota" && figure ? figure : entry.project;
    return {
      path: escapeName(this.path),
      name: asText(name),
      source: entry.source,
      state: this.state,
      method: method?.by ?? (entry.project?.phase === "tagged" ? "quota" : "walk"),
      reason: method?.by === "walk" ? method.reason : undefined,
      projectId: foreign ? method.projectId : ownProjectId,
      foreignProject: foreign || undefined,
      bytes: figure?.bytes,
      inodes: figure?.inodes,
      ageSeconds: figure && Math.round(performance.now() - figure.at) / 1000,
      limitBytes: limits?.limitBytes || undefined,
      limitInodes: limits?.limitInodes || undefined,
      limitsReached: this.hits.size > 0 ? [...this.hits.keys()] : undefined,
      podUid: asText(podUid ?? pod?.uid),
      namespace: asText(pod?.namespace ?? entry.claim?.namespace),
      pod: asText(pod?.name),
      claim: asText(pod?.claim ?? entry.claim?.name),
      problem: this.problem ?? (method?.by === "walk" ? this.walkProblem : undefined),
      warnings: this.#warnings(),
    };
  }

  /** For a volume that is to be held to its size. */
  whySizeIsNotEnforced(): string | undefined {
    const { entry, method, seen } = this;
    if (!entry.size || !seen || method?.by === "statfs") return undefined;
    if (method?.by === "walk") return this.problem ?? method.reason;
    if (!method) return this.problem;
    if (!entry.project)
      return `it is in project ${method.projectId}, which ${this.ownProjectId ? "another volume of this node has too" : "someone else assigned and volready does not change"}`;
    if (!seen.facts.quota.enforcing) return "its filesystem only counts; mount it with -o prjquota";
    return entry.size.bytes ? undefined : "its capacity could not be read, and will be asked for again";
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
    if (
      (limitBytes || limitInodes) &&
      this.state === "active" &&
      this.method &&
      !this.seen?.facts.quota.enforcing
    ) {
      warnings.push("the limits are not enforced at present; mount the filesystem with -o prjquota");
    }
    const obstacle = this.state === "active" && this.whySizeIsNotEnforced();
    if (obstacle) warnings.push(`it is not held to its size: ${obstacle}`);
    return warnings;
  }
}
