// The two ways onto the record: `track`, and a prepare that assigns the project ID in the same pass.
import { Refusal } from "../errors.ts";
import { quote } from "../escape.ts";
import type { Caller, Job, Submission } from "../jobs/types.ts";
import { resolveWishes } from "../prepare/wishes.ts";
import type { PrepareResult } from "../request/results.ts";
import type { Context } from "./context.ts";
import { type Enrolment, enroll } from "./enroll.ts";
import { markFor } from "./mark.ts";
import { interrupted } from "./passes.ts";
import { checkedLimit, parseQuantity } from "./quantity.ts";
import { forget } from "./release.ts";
import type { Source, TrackRequest, Volume } from "./schema.ts";
import { noteFailure, setMark, settle } from "./tagging.ts";
import type { Tracked } from "./tracked.ts";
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
    if (!context.ledger.has(volume) || volume.state === "releasing") {
      throw new Refusal("conflict", `${quote(path)} was untracked at the same time; try again`);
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
  const wishes = JSON.stringify(await resolveWishes(request));
  const source = sourceOf(submission);
  const enrolment = await enroll(context, { path: request.path, caller, trustedPrefix, limits: {}, source });
  const { volume, sight } = enrolment;

  const identity = `${sight.path}\0${wishes}\0${submission.bestEffort}`;
  if (volume.preparing?.request === identity) return join(context, volume.preparing, caller);
  // Whoever is at work on the volume also finishes its tagging.
  if (volume.work.busy) return context.jobs.submit(plain);

  const job = new Promise<Job>((resolve, reject) => {
    const finished: Promise<PrepareResult> = volume.work
      .run(() =>
        prepareThenSettle(context, enrolment, plain, (started) =>
          resolve({
            id: started.id,
            finished,
            snapshot: () => started.snapshot(),
            progress: () => started.progress(),
          }),
        ),
      )
      .finally(() => {
        volume.preparing = undefined;
      });
    finished.catch(reject);
  });
  volume.preparing = { request: identity, job };
  return job;
}

async function join(
  { jobs }: Context,
  preparing: NonNullable<Tracked["preparing"]>,
  caller: Caller,
): Promise<Job> {
  const job = await preparing.job;
  const { state } = job.snapshot();
  // The job must learn of each caller, so that one who leaves does not cancel it for the rest.
  if (preparing.submission && (state === "queued" || state === "running")) {
    await jobs.submit({ ...preparing.submission, caller });
  }
  return job;
}

async function prepareThenSettle(
  context: Context,
  { volume, sight, isNew }: Enrolment,
  submission: Submission,
  onStarted: (job: Job) => void,
): Promise<PrepareResult> {
  const { project } = volume.entry;
  const tagging = project?.phase === "tagging" && context.config.mode !== "off";
  // Where no mark can be set, the other wishes are still served, and `settle` reports why.
  const marked = tagging && (await setMark(volume, markFor(project.id)).then(Boolean, () => false));
  const writing = { path: sight.path, jobPath: submission.request.path, abandoned: false };
  let result: PrepareResult;
  try {
    volume.writing = writing;
    const wish = marked ? { id: project.id, replaces: project.replaces } : undefined;
    const tagged = { ...submission, project: wish };
    const job = await context.jobs.submit(tagged);
    if (volume.preparing) volume.preparing.submission = tagged;
    onStarted(job);
    result = await job.finished;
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
