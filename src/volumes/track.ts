// The two ways onto the record: `track`, and a prepare that assigns the project ID in the same pass.

import type { Job } from "../jobs/job.ts";
import type { Submission } from "../jobs/walks.ts";
import { resolveDesiredState } from "../prepare/desired.ts";
import { markFor } from "../quota/mark.ts";
import { checkedLimit, parseQuantity } from "../schema/quantity.ts";
import type { PrepareResult } from "../schema/results.ts";
import type { Source, TrackRequest, Volume } from "../schema/volumes.ts";
import { Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import type { Context } from "./context.ts";
import { type Enrolment, enroll } from "./steps/enroll.ts";
import { interrupted } from "./steps/passes.ts";
import { forget } from "./steps/release.ts";
import { noteFailure, setMark, settle } from "./steps/tagging.ts";
import type { Tracked } from "./store/tracked.ts";
import type { Asker } from "./types.ts";

const sourceOf = ({ caller }: Asker): Source => (caller.door === "daemon" ? "discover" : caller.door);

export async function track(context: Context, request: TrackRequest, asker: Asker): Promise<Volume> {
  const { path, name, limitBytes: size, limitInodes } = request;
  const limitBytes = typeof size === "string" ? parseQuantity(size) : size && checkedLimit(size);
  const limits = {
    ...(limitBytes !== undefined && { limitBytes }),
    ...(limitInodes !== undefined && { limitInodes }),
  };
  const { volume, isNew } = await enroll(context, { ...asker, path, name, limits, source: sourceOf(asker) });
  return volume.work.run(async () => {
    if (!context.store.has(volume) || volume.state === "releasing") {
      throw new Refusal("conflict", `${quote(path)} was untracked at the same time`, {
        path,
        remedy: "try again",
      });
    }
    await settle(context, volume, asker.caller);
    if (isNew) announce(context, volume, asker);
    return volume.describe();
  });
}

export async function prepareAndTrack(context: Context, submission: Submission): Promise<Job> {
  const { caller, trustedPrefix } = submission;
  const { track: _, ...request } = submission.request;
  const plain = { ...submission, request };
  const desired = await resolveDesiredState(request);
  const source = sourceOf(submission);
  const enrolment = await enroll(context, { path: request.path, caller, trustedPrefix, limits: {}, source });
  const { volume, sight } = enrolment;

  const key = JSON.stringify(["track", sight.path, desired, submission.bestEffort]);
  // Whoever else is at work on the volume also finishes its tagging.
  if (volume.work.busy && !context.jobs.withKey(key)) return context.walks.submit(plain);
  const run = (job: Job): Promise<PrepareResult> =>
    volume.work.run(() => prepareThenSettle(context, enrolment, plain, job));
  return context.jobs.submit({ key, kind: "prepare", request, caller, run }).accepted();
}

async function prepareThenSettle(
  context: Context,
  { volume, sight, isNew }: Enrolment,
  submission: Submission,
  job: Job,
): Promise<PrepareResult> {
  const { project } = volume.entry;
  const tagging = project?.phase === "tagging" && context.config.mode !== "off";
  // Where no mark can be set, the rest of the request is still served, and `settle` reports why.
  const marked = tagging && (await setMark(volume, markFor(project.id)).then(Boolean, () => false));
  const writing = { path: sight.path, jobPath: submission.request.path, abandoned: false };
  let result: PrepareResult;
  try {
    volume.writing = writing;
    const tags = marked ? { id: project.id, replaces: project.replaces } : undefined;
    result = await context.walks.runIn(job, { ...submission, project: tags });
  } catch (error) {
    // A refusal changes nothing. After any other error some entries may be tagged, so the volume stays on record.
    if (isNew && error instanceof Refusal) {
      if (marked) await setMark(volume, sight.facts.mark).catch(() => {});
      await forget(context, volume);
    }
    throw error;
  } finally {
    volume.writing = undefined;
  }

  if (result.state !== "cancelled" && !writing.abandoned) {
    job.enter("tracking");
    await settle(context, volume, submission.caller, submission.request.allowOutsideLinks);
  } else if (tagging) {
    noteFailure(context, volume, "track", interrupted());
  }
  if (isNew) announce(context, volume, submission);
  const { warnings, problem, reason } = volume.describe();
  const walked = problem
    ? `tracking is not finished: ${problem}`
    : isNew && reason && `tracked by walking: ${reason}`;
  return {
    ...result,
    warnings: [...result.warnings, ...(isNew ? warnings : []), ...(walked ? [walked] : [])],
  };
}

function announce({ log }: Context, volume: Tracked, { caller }: Asker): void {
  const { path, state, method, reason, projectId, limitBytes, limitInodes } = volume.describe();
  log.info({ caller, path, state, method, reason, projectId, limitBytes, limitInodes }, "volume tracked");
}
