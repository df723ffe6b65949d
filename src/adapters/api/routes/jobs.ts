import * as z from "zod/mini";
import type { Job, JobResult } from "../../../core/jobs/job.ts";
import type { Submission } from "../../../core/jobs/walks.ts";
import type { Services } from "../../../core/services/services.ts";
import type { Tracker } from "../../../core/tracking/tracker.ts";
import { booleanValue, decimalNumber } from "../../../platform/config/values.ts";
import { jobListSchema, jobRecordSchema } from "../../../platform/schema/jobs.ts";
import { type PrepareRequest, prepareRequestSchema } from "../../../platform/schema/request.ts";
import { checkResultSchema, prepareResultSchema } from "../../../platform/schema/results.ts";
import { Refusal } from "../../../platform/util/errors.ts";
import { type Call, defineRoute, type Route } from "../route.ts";

const waitQuery = z.strictObject({ wait: z.optional(decimalNumber(0, 86_400)) });
const cancelQuery = z.extend(waitQuery, { unlessJoined: z.optional(booleanValue) });
type WaitQuery = z.infer<typeof waitQuery>;

const cancelWaitSeconds = 5;
const stillUnfinished = "The job, still unfinished when the wait was over";

/** Reads `call.signal` only if there is something to wait for, which keeps a skip cheap. */
async function awaitEnd(job: Job, seconds: number, call: Call<unknown, unknown>): Promise<void> {
  const isUnfinished = (): boolean => job.step !== "finished";
  if (isUnfinished() && seconds > 0) await job.waitWhile(isUnfinished, seconds * 1000, call.signal);
  if (isUnfinished()) call.reply.code(202);
}

export function jobRoutes(
  volumes: Pick<Tracker, "prepareAndTrack">,
  { jobs, walks, allowedPaths }: Pick<Services, "jobs" | "walks" | "allowedPaths">,
): Route[] {
  async function submit(kind: Submission["kind"], call: Call<PrepareRequest, WaitQuery>): Promise<JobResult> {
    const { body: request, caller, inode } = call;
    const submission: Submission = { kind, request, caller, inode, ...allowedPaths.admit(request.path) };
    if (request.track && kind === "check") {
      throw new Refusal("invalid-request", "check writes nothing, so it cannot track", {
        remedy: "use prepare",
      });
    }
    if (request.track) await call.admit(request.path);
    const job = await (request.track ? volumes.prepareAndTrack(submission) : walks.submit(submission));
    await awaitEnd(job, call.query.wait ?? Number.POSITIVE_INFINITY, call);
    if (job.error) throw job.error;
    return job.snapshot();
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
      summary: "List what differs from the desired state, and write nothing",
      response: checkResultSchema,
      handle: (call) => submit("check", call),
    }),
    defineRoute({
      method: "GET",
      url: "/v1/jobs",
      operationId: "listJobs",
      summary: "Unfinished and recent jobs, oldest first",
      response: jobListSchema,
      handle: () => ({ jobs: jobs.all().map((job) => job.record()) }),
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
        if (call.query.wait !== undefined) await awaitEnd(job, call.query.wait, call);
        return job.record();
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
        const { pid, uid } = call.caller;
        const reason = new Refusal("unavailable", `cancelled at the request of pid ${pid} (uid ${uid})`);
        const goesOn = call.query.unlessJoined && !job.withdraw(reason);
        if (!goesOn) job.cancel(reason);
        await awaitEnd(job, goesOn ? 0 : (call.query.wait ?? cancelWaitSeconds), call);
        return job.record();
      },
    }),
  ];
}
