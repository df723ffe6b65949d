import type { Readable } from "node:stream";
import { callDaemon } from "../../platform/client/http.ts";
import { remotePrepare } from "../../platform/client/jobs.ts";
import type { HookProblem } from "../../platform/schema/http.ts";
import type { PrepareRequest } from "../../platform/schema/request.ts";
import type { PrepareResult } from "../../platform/schema/results.ts";
import { explanationOf, isRefusal } from "../../platform/util/errors.ts";
import { retry } from "../../platform/util/retry.ts";
import { type Container, isPod, readContainer } from "./container.ts";
import { asksForHook, requestsFor } from "./requests.ts";

/** They take about a minute. */
const retries = 240;

export const isReady = ({ state }: PrepareResult): boolean => state === "done" || state === "skipped";

interface HookOptions {
  socket: string;
  /** Also act for Kubernetes pods, whose authors write the annotations. */
  kubernetes?: boolean;
}

/** Prepares the container's volumes one by one, since they may be nested, and stops at the first that fails. */
export async function runHook(
  { socket, kubernetes }: HookOptions,
  state: Readable,
): Promise<PrepareResult[]> {
  const container = await readContainer(state);
  if (!asksForHook(container)) return [];
  if (isPod(container) && !kubernetes) {
    await report(
      socket,
      container,
      "a pod's annotations are ignored, unless the hook runs with --kubernetes",
    );
    return [];
  }
  const results: PrepareResult[] = [];
  try {
    for (const request of requestsFor(container)) {
      const result = await prepareInTurn(socket, request);
      results.push(result);
      if (!isReady(result)) break;
    }
  } catch (error) {
    await report(socket, container, explanationOf(error));
    throw error;
  }
  return results;
}

/** crun drops a hook's standard error, so the daemon's log is told too. A failed job is logged there anyway. */
async function report(socket: string, { id }: Container, problem: string): Promise<void> {
  const body: HookProblem = { container: id.slice(0, 256), problem: problem.slice(0, 2048) };
  await callDaemon(socket, "POST", "/v1/hook-problems", { body, patienceSeconds: 2 }).catch(() => {});
}

/** A runtime never retries a hook, so a busy daemon or another job on the tree is waited for here. */
function prepareInTurn(socket: string, request: PrepareRequest): Promise<PrepareResult> {
  let tries = 0;
  const mayPass = (error: unknown): boolean => isRefusal(error, "busy", "conflict") && tries++ < retries;
  return retry(() => remotePrepare(socket, request), mayPass);
}
