import type { PodIdentity } from "../../platform/kubernetes/cluster.ts";
import type { Caller } from "../../platform/schema/jobs.ts";
import type { WalkOptions } from "../../platform/schema/options.ts";
import type { UsageRequest } from "../../platform/schema/request.ts";
import type { UsageResult } from "../../platform/schema/results.ts";
import type { TrackRequest, UntrackResult, Volume } from "../../platform/schema/volumes.ts";
import type { Opening } from "../../platform/tree/opener.ts";
import type { Root } from "../../platform/tree/root.ts";
import type { Job } from "../jobs/job.ts";
import type { Submission } from "../jobs/walks.ts";
import type { PodStart } from "../prepare/model.ts";
import type { Size } from "./store/record.ts";

/** `start` is that of the pod that waits for the request. */
export interface Requester extends Pick<Submission, "patient"> {
  start?: Pick<PodStart, "backgroundAfterSeconds" | "idmap">;
  caller: Caller;
  /** The leading part of the path that may hold symlinks. Default: all but the last name. */
  trustedPrefix?: string;
  /** The pod that uses the volume. It is named in the volume's metrics, and gets the events about its size. */
  pod?: PodIdentity;
  /** Some pod runs on the volume already, so nothing is tagged behind it. */
  isRunning?: boolean;
  /** `limit: size`. A pod's request without it takes that limit away. */
  size?: Size;
}

/** The daemon's tracked volumes. Each method that takes a request throws a `Refusal`. */
export interface Volumes {
  /** A fresh figure for any tree, tracked or not. It may walk. */
  usage(root: Root, request: UsageRequest, options: WalkOptions): Promise<UsageResult>;
  /** The quick way to the same figure, for a tagged volume. If anything is amiss it gives none: ask `usage`. */
  usageOfTagged(request: UsageRequest, opening: Opening): Promise<UsageResult | undefined>;
  /** Resolves once the tree is tagged. For a volume that is tracked already, it walks nothing. */
  track(request: TrackRequest, requester: Requester): Promise<Volume>;
  /**
   * `Walks.submit` for a prepare with `track: true`, whose one pass also assigns the project ID. A retry joins.
   * The job finishes once the volume is on record as tagged. A pod's volume goes through `track` instead.
   */
  prepareAndTrack(submission: Submission): Promise<Job>;
  untrack(path: string, requester: Requester): Promise<UntrackResult>;
  /**
   * For a mount that is about to go: stops this module's work at `path`, and waits for its descriptors to
   * close. A pod's volume is forgotten with its last path, unless it is held to its size. It keeps its tags. No walk.
   */
  detach(path: string): Promise<void>;
  /** Gives what `work` gives. Meanwhile the mount at `path` may be replaced, so the scan must not judge its volume. */
  hold<T>(path: string, work: Promise<T>): Promise<T>;
  /** The volume tracked at `path`, with a fresh figure from counters or the last walk's. No walk. */
  find(path: string): Promise<Volume | undefined>;
  list(): Promise<Volume[]>;
  stop(): Promise<void>;
}
