// The daemon's operations, with the same results as in-process. Pacing is the daemon's own, from its config.

import type { JobList, JobRecord } from "../schema/jobs.ts";
import type { WalkOptions } from "../schema/options.ts";
import type { PrepareRequest, UsageRequest } from "../schema/request.ts";
import type { CheckResult, PrepareResult, UsageResult } from "../schema/results.ts";
import { Refusal } from "../util/errors.ts";
import { callDaemon, pathForDaemon } from "./http.ts";

const progressSeconds = 0.2;
/** The first answer brings the job's ID, without which an abort cannot withdraw from it. */
const firstWaitSeconds = 0.2;
const longWaitSeconds = 30;
/** Each call about a job has a `wait`, so this much silence means that the daemon itself is stuck. */
const patienceSeconds = 60;
const cancelWaitSeconds = 5;
const graceMilliseconds = 1500;

const isUnfinished = ({ state }: PrepareResult): boolean => state === "queued" || state === "running";
const jobRoute = (id: string): string => `/v1/jobs/${encodeURIComponent(id)}`;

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

export async function remoteUsage(
  socket: string,
  request: UsageRequest,
  { signal }: WalkOptions = {},
): Promise<UsageResult> {
  const path = await pathForDaemon(request.path);
  return callDaemon(socket, "GET", "/v1/usage", { query: { ...request, path }, samePath: path, signal });
}

export async function listJobs(socket: string): Promise<JobRecord[]> {
  return (await callDaemon<JobList>(socket, "GET", "/v1/jobs", { patienceSeconds })).jobs;
}

/** Stops a job for all who wait on it. The answer is still `running` if its calls hang. */
export async function cancelJob(socket: string, id: string): Promise<JobRecord> {
  if (id === "")
    throw new Refusal("invalid-request", "the job's ID must not be empty", {
      remedy: "`volready jobs` lists them",
    });
  return callDaemon(socket, "DELETE", jobRoute(id), { query: { wait: cancelWaitSeconds }, patienceSeconds });
}

async function runJob(
  socket: string,
  route: string,
  request: PrepareRequest,
  { signal, onProgress }: WalkOptions,
): Promise<PrepareResult> {
  const path = await pathForDaemon(request.path);
  signal?.throwIfAborted();
  const started = await withGrace(signal, (later) =>
    callDaemon<PrepareResult>(socket, "POST", route, {
      body: { ...request, path },
      query: { wait: firstWaitSeconds },
      samePath: path,
      signal: later,
      patienceSeconds,
    }),
  );
  if (!isUnfinished(started)) return started;

  let job: JobRecord;
  try {
    const query = { wait: onProgress ? progressSeconds : longWaitSeconds };
    do {
      job = await callDaemon<JobRecord>(socket, "GET", jobRoute(started.id), {
        query,
        signal,
        patienceSeconds,
      });
      const { scanned, changed, failed, threads, seconds, expected, shareDone, secondsLeft } = job;
      onProgress?.({ scanned, changed, failed, threads, seconds, expected, shareDone, secondsLeft });
    } while (isUnfinished(job));
  } catch (error) {
    if (!signal?.aborted) throw error;
    const query = { unlessJoined: true, wait: cancelWaitSeconds };
    job = await callDaemon<JobRecord>(socket, "DELETE", jobRoute(started.id), { query, patienceSeconds });
    // The job goes on for those who joined it, but this caller's part in it is over.
    if (isUnfinished(job)) job = { ...job, state: "cancelled" };
  }
  const {
    kind,
    createdAt,
    caller,
    pod,
    step,
    joins,
    threads,
    expected,
    shareDone,
    secondsLeft,
    refusal,
    ...result
  } = job;
  if (refusal) throw new Refusal(refusal, result.cause ?? refusal);
  return result;
}

/** Passes an abort on late, so that the first answer can arrive and an early abort still stops the job. */
async function withGrace<T>(
  signal: AbortSignal | undefined,
  call: (later: AbortSignal) => Promise<T>,
): Promise<T> {
  const later = new AbortController();
  const abortSoon = (): void => void setTimeout(() => later.abort(signal?.reason), graceMilliseconds).unref();
  signal?.addEventListener("abort", abortSoon);
  try {
    return await call(later.signal);
  } finally {
    signal?.removeEventListener("abort", abortSoon);
  }
}
