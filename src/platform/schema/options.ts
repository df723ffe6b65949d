import type { Pacing } from "./request.ts";
import type { PrepareResult } from "./results.ts";

export interface Progress {
  scanned: number;
  changed: number;
  failed: number;
  threads: number;
  seconds: number;
  /** These three are present where the number of entries is known or can fairly be guessed. */
  expected?: number;
  /** From 0 to 1. */
  shareDone?: number;
  secondsLeft?: number;
}

/** What any operation that may walk a tree accepts beside its request. */
export interface WalkOptions extends Pacing {
  signal?: AbortSignal;
  /** Called about five times a second while a walk runs. */
  onProgress?: (progress: Progress) => void;
  /** Awaited once a walk is certain, before it starts: a place to queue, or to throw a refusal. A skip never calls it. */
  beforeWalk?: () => Promise<void>;
}

export interface DesiredProject {
  /** Given to each directory and regular file whose ID is 0 or `replaces`. An ID of 0 also ends inheritance. */
  id: number;
  replaces?: number;
}

/** Which way a job is going. */
export type Course = Pick<PrepareResult, "strategy" | "whyNotFaster" | "whyNotSkipped" | "mapping">;

export interface PrepareOptions extends WalkOptions {
  id?: string;
  /** Do as kubelet does after failures: go on with the modes, and give the root its group. It stays marked. */
  bestEffort?: boolean;
  /** Called when a walk has been planned. */
  onPlanned?: (course: Course) => void;
  /** Also assign a project ID, the root last. This always walks, and is valid with nothing else asked for. */
  project?: DesiredProject;
}
