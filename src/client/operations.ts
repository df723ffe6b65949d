// The daemon's operations, with the same results as in-process. Pacing is the daemon's own, from its config.
import { resolve } from "node:path";
import { Refusal } from "../errors.ts";
import type { JobList, JobRecord } from "../jobs/listing.ts";
import type { WalkOptions } from "../request/options.ts";
import type { CheckResult, PrepareResult, UsageResult } from "../request/results.ts";
import type { PrepareRequest, UsageRequest } from "../request/schema.ts";
import { callDaemon } from "./http.ts";

const progressSeconds = 0.2;
/** The first answer brings the job's ID, without which an abort cannot withdraw from it. */
const firstWaitSeconds = 0.2;
const longWaitSeconds = 60;
const cancelWaitSeconds = 5;

const isUnfinished = ({ state }: PrepareResult): boolean => state === "queued" || state === "running";
const jobRoute = (id: string): string => `/v1/jobs/${encodeURIComponent(id)}`;

/** An empty path stays empty, to be refused: resolving it would name the working directory. */
const absolute = (path: string): string => path && resolve(path);

export function remotePrepare(
  socket: string,
  request: PrepareRequest,
  options: WalkOptions = {},
): Promise<PrepareResult> {
  return runJob(socket, "/v1/prepare", request, options);
}

export function remoteCheck(
  socket: string,
  request: PrepareRequest,
  options: WalkOptions = {},
): Promise<CheckResult> {
  return runJob(socket, "/v1/check", request, options) as Promise<CheckResult>;
}

export function remoteUsage(
  socket: string,
  request: UsageRequest,
  { signal }: WalkOptions = {},
): Promise<UsageResult> {
  const path = absolute(request.path);
  return callDaemon(socket, "GET", "/v1/usage", { query: { ...request, path }, samePath: path, signal });
}

export async function listJobs(socket: string): Promise<JobRecord[]> {
  return (await callDaemon<JobList>(socket, "GET", "/v1/jobs")).jobs;
}

/** Stops a job for all who wait on it. The answer is still `running` if its calls hang. */
export function cancelJob(socket: string, id: string): Promise<JobRecord> {
  if (id === "")
    throw new Refusal("invalid-request", "the job's ID must not be empty; `volready jobs` lists them");
  return callDaemon(socket, "DELETE", jobRoute(id), { query: { wait: cancelWaitSeconds } });
}

async function runJob(
  socket: string,
  route: string,
  request: PrepareRequest,
  { signal, onProgress }: WalkOptions,
): Promise<PrepareResult> {
  signal?.throwIfAborted();
  const path = absolute(request.path);
  const started = await callDaemon<PrepareResult>(socket, "POST", route, {
    body: { ...request, path },
    query: { wait: firstWaitSeconds },
    samePath: path,
    signal: signal && abortedLater(signal),
  });
  if (!isUnfinished(started)) return started;

  let job: JobRecord;
  try {
    const query = { wait: onProgress ? progressSeconds : longWaitSeconds };
    do {
      job = await callDaemon<JobRecord>(socket, "GET", jobRoute(started.id), { query, signal });
      const { scanned, changed, failed, threads, seconds } = job;
      onProgress?.({ scanned, changed, failed, threads, seconds });
    } while (isUnfinished(job));
  } catch (error) {
    if (!signal?.aborted) throw error;
    const query = { unlessJoined: true, wait: cancelWaitSeconds };
    job = await callDaemon<JobRecord>(socket, "DELETE", jobRoute(started.id), { query });
    // The job goes on for those who joined it, but this caller's part in it is over.
    if (isUnfinished(job)) job = { ...job, state: "cancelled" };
  }
  const { kind, createdAt, caller, joins, threads, ...result } = job;
  return result;
}

/** Gives the first answer time to arrive, so that an early abort still stops the job. */
function abortedLater(signal: AbortSignal): AbortSignal {
  const later = new AbortController();
  const abortSoon = (): void => void setTimeout(() => later.abort(signal.reason), 1000).unref();
  signal.addEventListener("abort", abortSoon, { once: true, signal: AbortSignal.timeout(60_000) });
  return later.signal;
}
