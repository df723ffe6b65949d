import type { Readable } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import { remotePrepare } from "../client/jobs.ts";
import type { PrepareRequest } from "../schema/request.ts";
import type { PrepareResult } from "../schema/results.ts";
import { Refusal } from "../util/errors.ts";
import { readContainer } from "./container.ts";
import { requestsFor } from "./requests.ts";

const retryMs = 250;
const retries = 240;

export const isReady = ({ state }: PrepareResult): boolean => state === "done" || state === "skipped";

/** Prepares the container's volumes one by one, since they may be nested, and stops at the first that fails. */
export async function runHook(socket: string, state: Readable): Promise<PrepareResult[]> {
  const results: PrepareResult[] = [];
  for (const request of requestsFor(await readContainer(state))) {
    const result = await prepareInTurn(socket, request);
    results.push(result);
    if (!isReady(result)) break;
  }
  return results;
}

/** A runtime never retries a hook, so a busy daemon or another job on the tree is waited for here. */
async function prepareInTurn(socket: string, request: PrepareRequest): Promise<PrepareResult> {
  for (let attempt = 0; ; attempt++) {
    try {
      return await remotePrepare(socket, request);
    } catch (error) {
      const mayPass = error instanceof Refusal && (error.code === "busy" || error.code === "conflict");
      if (!mayPass || attempt === retries) throw error;
      await sleep(retryMs);
    }
  }
}
