// The three operations as the CLI and the library offer them: in this process, or through a named daemon.
import { Refusal } from "./errors.ts";
import { checkRoot } from "./prepare/check.ts";
import { prepareRoot } from "./prepare/prepare.ts";
import { resolveWishes } from "./prepare/wishes.ts";
import type { WalkOptions } from "./request/options.ts";
import type { CheckResult, PrepareResult, UsageResult } from "./request/results.ts";
import {
  type PrepareRequest,
  pacingSchema,
  parseRequest,
  prepareRequestSchema,
  type UsageRequest,
  usageRequestSchema,
} from "./request/schema.ts";
import { withRoot } from "./tree/root.ts";
import { usageOfRoot } from "./usage/usage.ts";

export const defaultSocket = "/run/volready/volready.sock";

export interface Options extends Omit<WalkOptions, "beforeWalk"> {
  /** Ask the daemon at this socket, which then sets the pace and the state directory. */
  socket?: string;
  /** Where to keep the mark of a root that cannot hold it. */
  stateDir?: string;
}

const daemon = () => import("./client/operations.ts");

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
  const wishes = await resolveWishes(request);
  return withRoot(request.path, (root) => prepareRoot(root, wishes, settings));
}

/** Lists what differs from the wanted state, and writes nothing. */
export async function check(input: PrepareRequest, options: Options = {}): Promise<CheckResult> {
  const request = parseRequest(prepareRequestSchema, input);
  const settings = checked(options);
  if (request.track)
    throw new Refusal("invalid-request", "check writes nothing, so it cannot track; use prepare");
  if (options.socket) return (await daemon()).remoteCheck(options.socket, request, settings);
  const wishes = await resolveWishes(request);
  return withRoot(request.path, (root) => checkRoot(root, wishes, settings));
}

/** Measures bytes and inodes. An abort rejects with the signal's reason. */
export async function usage(input: UsageRequest, options: Options = {}): Promise<UsageResult> {
  const request = parseRequest(usageRequestSchema, input);
  const settings = checked(options);
  if (options.socket) return (await daemon()).remoteUsage(options.socket, request, settings);
  return withRoot(request.path, (root) => usageOfRoot(root, request, settings));
}
