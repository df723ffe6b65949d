// The three operations as the CLI and the library offer them: in this process, or through a named daemon.

import { defaultSocket } from "../platform/schema/http.ts";
import type { WalkOptions } from "../platform/schema/options.ts";
import {
  type PrepareRequest,
  pacingSchema,
  parseRequest,
  prepareRequestSchema,
  type UsageRequest,
  usageRequestSchema,
} from "../platform/schema/request.ts";
import type { CheckResult, PrepareResult, UsageResult } from "../platform/schema/results.ts";
import { Opener } from "../platform/tree/opener.ts";
import { Refusal } from "../platform/util/errors.ts";
import { checkTree } from "./prepare/check.ts";
import { resolveDesiredState } from "./prepare/desired.ts";
import { prepareTree } from "./prepare/prepare.ts";
import { Tree } from "./prepare/tree.ts";
import { usageOfRoot } from "./usage/usage.ts";

export interface Options extends Omit<WalkOptions, "beforeWalk"> {
  /** Ask the daemon at this socket, which then sets the pace and the state directory. */
  socket?: string;
  /** Where to keep the mark of a root that cannot hold it. */
  stateDir?: string;
}

/** A caller in this process has nobody else to serve, so it waits for a slow mount as long as it takes. */
const opener = new Opener({ patienceMs: Number.POSITIVE_INFINITY });

const daemon = () => import("../platform/client/jobs.ts");

async function withTree<T>(
  path: string,
  { stateDir }: Options,
  work: (tree: Tree) => Promise<T>,
): Promise<T> {
  const tree = await Tree.open(opener, path, {}, stateDir);
  return work(tree).finally(() => tree.close());
}

function checked({ signal, onProgress, stateDir, threads, maxCallsPerSecond, ioPriority }: Options): Options {
  return {
    signal,
    onProgress,
    stateDir,
    ...parseRequest(pacingSchema, { threads, maxCallsPerSecond, ioPriority }),
  };
}

/** Brings a tree to the wanted state. Rejects with a `Refusal`; an abort resolves with state `cancelled`. */
export async function prepare(input: PrepareRequest, options: Options = {}): Promise<PrepareResult> {
  const request = parseRequest(prepareRequestSchema, input);
  const settings = checked(options);
  const socket = options.socket ?? (request.track ? defaultSocket : undefined);
  if (socket) return (await daemon()).remotePrepare(socket, request, settings);
  const desired = await resolveDesiredState(request);
  return withTree(request.path, settings, (tree) => prepareTree(tree, desired, settings));
}

/** Lists what differs from the wanted state, and writes nothing. */
export async function check(input: PrepareRequest, options: Options = {}): Promise<CheckResult> {
  const request = parseRequest(prepareRequestSchema, input);
  const settings = checked(options);
  if (request.track)
    throw new Refusal("invalid-request", "check writes nothing, so it cannot track", {
      remedy: "use prepare",
    });
  if (options.socket) return (await daemon()).remoteCheck(options.socket, request, settings);
  const desired = await resolveDesiredState(request);
  return withTree(request.path, settings, (tree) => checkTree(tree, desired, settings));
}

/** What `prepare` would change. Unlike `check`, it reads no further for a part that `prepare` would skip. */
export async function dryRun(input: PrepareRequest, options: Options = {}): Promise<CheckResult> {
  const atRoot = await check({ ...input, rootOnly: true }, options);
  const { ownership, label } = atRoot;
  const [setsOwnership, setsLabel] = [ownership, label].map((part) => part?.action === "applied");
  if (atRoot.state !== "done") return atRoot;
  if (!setsOwnership && !setsLabel) return { ...atRoot, state: "skipped" };
  const walked = {
    ...input,
    ...(!setsOwnership && { group: undefined, owner: undefined, modes: undefined }),
    ...(!setsLabel && { label: undefined, shared: undefined }),
  };
  return { ...(await check(walked, options)), ownership, label };
}

/** Measures bytes and inodes. An abort rejects with the signal's reason. */
export async function usage(input: UsageRequest, options: Options = {}): Promise<UsageResult> {
  const request = parseRequest(usageRequestSchema, input);
  const settings = checked(options);
  if (options.socket) return (await daemon()).remoteUsage(options.socket, request, settings);
  return opener.withRoot(request.path, {}, (root) => usageOfRoot(root, request, settings));
}
