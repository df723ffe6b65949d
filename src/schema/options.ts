import type { Pacing } from "./request.ts";

export interface Progress {
  scanned: number;
  changed: number;
  failed: number;
  threads: number;
  seconds: number;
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

export interface PrepareOptions extends WalkOptions {
  id?: string;
  stateDir?: string;
  /** Do as kubelet does after failures: go on with the modes, and give the root its group. It stays marked. */
  bestEffort?: boolean;
  /** Also assign a project ID, the root last. This always walks, and is valid with no other wish. */
  project?: DesiredProject;
}
