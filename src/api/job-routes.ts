import * as z from "zod/mini";
import { booleanValue, decimalNumber } from "../config/values.ts";
import type { Services } from "../daemon/services.ts";
import { Refusal } from "../errors.ts";
import type { DaemonJob, JobResult } from "../jobs/job.ts";
import { jobListSchema, jobRecordSchema } from "../jobs/listing.ts";
import type { JobManager } from "../jobs/manager.ts";
import type { Submission } from "../jobs/types.ts";
import { checkResultSchema, prepareResultSchema } from "../request/results.ts";
import { type PrepareRequest, prepareRequestSchema } from "../request/schema.ts";
import type { Volumes } from "../volumes/types.ts";
import { JobViews } from "./job-views.ts";
import { type Call, defineRoute, type Route } from "./route.ts";

const waitQuery = z.strictObject({ wait: z.optional(decimalNumber(0, 86_400)) });
const cancelQuery = z.extend(waitQuery, { unlessJoined: z.optional(booleanValue) });
type WaitQuery = z.infer<typeof waitQuery>;

const cancelWaitSeconds = 5;
const stillUnfinished = "The job, still unfinished when the wait was over";

export function jobRoutes(jobs: JobManager, volumes: Volumes, { allowedPaths }: Services): Route[] {
  const views = new JobViews();

  /** Reads `call.signal` only if there is something to wait for, which keeps a skip cheap. */
  async function settle(job: DaemonJob, seconds: number, call: Call<unknown, unknown>): Promise<void> {
    if (!views.isOver(job)) await views.waitFor(job, seconds, call.signal);
    if (!views.isOver(job)) call.setStatus(202);
  }

  async function submit(kind: Submission["kind"], call: Call<PrepareRequest, WaitQuery>): Promise<JobResult> {
    const { body: request, caller, inode } = call;
    const submission: Submission = { kind, request, caller, inode, ...allowedPaths.admit(request.path) };
    let job: DaemonJob;
    if (request.track) {
      if (kind === "check")
        throw new Refusal("invalid-request", "check writes nothing, so it cannot track; use prepare");
      await call.admit(request.path);
      const tracking = await volumes.prepareAndTrack(submission);
      job = jobs.find(tracking.id);
      views.follow(job, tracking.finished);
    } else {
      job = await jobs.submit(submission);
    }
    await settle(job, call.query.wait ?? Number.POSITIVE_INFINITY, call);
    return views.resultOf(job);
  }

  const submitting = {
    method: "POST",
    body: prepareRequestSchema,
    query: waitQuery,
    accepted: stillUnfinished,
  } as const;
  return [
    defineRoute({
      ...submitting,
      url: "/v1/prepare",
      operationId: "prepare",
      summary: "Bring a tree to the wanted group, owner, modes and label",
      response: prepareResultSchema,
      handle: (call) => submit("prepare", call),
    }),
    defineRoute({
      ...submitting,
      url: "/v1/check",
      operationId: "check",
      summary: "List what differs from the wishes, and write nothing",
      response: checkResultSchema,
      handle: (call) => submit("check", call),
    }),
    defineRoute({
      method: "GET",
      url: "/v1/jobs",
      operationId: "listJobs",
      summary: "Unfinished and recent jobs, oldest first",
      response: jobListSchema,
      handle: () => ({ jobs: jobs.all().map((job) => views.recordOf(job)) }),
    }),
    defineRoute({
      method: "GET",
      url: "/v1/jobs/:id",
      operationId: "getJob",
      summary: "One job, waiting for its end if asked",
      query: waitQuery,
      response: jobRecordSchema,
      accepted: stillUnfinished,
      async handle(call) {
        const job = jobs.find(call.params.id ?? "");
        if (call.query.wait !== undefined) await settle(job, call.query.wait, call);
        return views.recordOf(job);
      },
    }),
    defineRoute({
      method: "DELETE",
      url: "/v1/jobs/:id",
      operationId: "cancelJob",
      summary: "Cancel a job, and wait for its descriptors to close",
      query: cancelQuery,
      response: jobRecordSchema,
      accepted: stillUnfinished,
      async handle(call) {
        const job = jobs.find(call.params.id ?? "");
        const goesOn = call.query.unlessJoined && --job.interested > 0;
        if (!goesOn)
          job.cancel(`cancelled at the request of pid ${call.caller.pid} (uid ${call.caller.uid})`);
        await settle(job, goesOn ? 0 : (call.query.wait ?? cancelWaitSeconds), call);
        return views.recordOf(job);
      },
    }),
  ];
}
