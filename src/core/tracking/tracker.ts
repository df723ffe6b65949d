// The requests that begin and end tracking. Each changes the record, and leaves the rest to `reconcile`.
import type { Logger } from "pino";
import { checkedLimit, parseQuantity } from "../../platform/schema/quantity.ts";
import type { PrepareResult } from "../../platform/schema/results.ts";
import type { Source, TrackRequest, UntrackResult, Volume } from "../../platform/schema/volumes.ts";
import type { Opener } from "../../platform/tree/opener.ts";
import { within } from "../../platform/util/async.ts";
import { Refusal } from "../../platform/util/errors.ts";
import { escapeName, quote } from "../../platform/util/escape.ts";
import type { Job } from "../jobs/job.ts";
import type { JobManager } from "../jobs/manager.ts";
import type { Submission, Walks } from "../jobs/walks.ts";
import { resolveDesiredState } from "../prepare/desired.ts";
import { markFor } from "../quota/mark.ts";
import type { Sizes } from "./sizes.ts";
import type { Admission, Admitted } from "./steps/admission.ts";
import { isForPod } from "./steps/eligibility.ts";
import type { Reconciler } from "./steps/reconciler.ts";
import { interrupted, type Tagger } from "./steps/tagger.ts";
import { orErrno } from "./store/locator.ts";
import type { VolumeStore } from "./store/store.ts";
import type { TrackedVolume } from "./store/volume.ts";
import type { Requester } from "./types.ts";

/** A walk that was told to stop and has not, for this long, is on a hung mount. */
const patienceMilliseconds = 5000;

interface Parts {
  quotasOn: boolean;
  log: Logger;
  opener: Opener;
  jobs: Pick<JobManager, "submit" | "withKey">;
  walks: Pick<Walks, "submit" | "runIn">;
  store: VolumeStore;
  admission: Admission;
  reconciler: Reconciler;
  tagger: Tagger;
  sizes: Sizes;
}

const sourceOf = ({ caller }: Pick<Requester, "caller">): Source =>
  caller.door === "daemon" ? "discover" : caller.door;

/** `Volumes` says what each method promises. */
export class Tracker {
  readonly #parts: Parts;

  constructor(parts: Parts) {
    this.#parts = parts;
  }

  async track(request: TrackRequest, requester: Requester): Promise<Volume> {
    return (await this.#track(request, requester)).describe();
  }

  async prepareAndTrack(submission: Submission): Promise<Job> {
    const { opener, jobs, walks, admission } = this.#parts;
    const { caller, trustedPrefix, patient, bestEffort } = submission;
    const { track: _, ...request } = submission.request;
    const { path } = request;
    const plain = { ...submission, request };
    const desired = await resolveDesiredState(request);
    const source = sourceOf(submission);
    const admitted = await opener.use(path, ({ signal }) =>
      admission.admit({ path, caller, trustedPrefix, patient, limits: {}, source, signal }),
    );
    const { volume, candidate } = admitted;

    const key = JSON.stringify(["track", candidate.path, desired, bestEffort]);
    // Whoever else is at work on the volume also finishes its tagging.
    if (volume.busy && !jobs.withKey(key)) return walks.submit(plain);
    const run = (job: Job): Promise<PrepareResult> =>
      volume.inTurn(() => this.#prepare(admitted, plain, job));
    return jobs.submit({ key, kind: "prepare", request, caller, run }).accepted();
  }

  async untrack(path: string, { caller }: Requester): Promise<UntrackResult> {
    const { store, reconciler, tagger } = this.#parts;
    const volume = await this.#recordedAt(path);
    if (!volume) {
      if (reconciler.wasDeleted(path)) return { path: escapeName(path), state: "released", warnings: [] };
      throw new Refusal("not-found", `${quote(path)} is not tracked`, {
        path,
        remedy: "`volready volumes` lists what is",
      });
    }
    const askedBefore = volume.state === "releasing";
    if (volume.state === "tagging") await this.#stopTagging(volume);

    return volume.inTurn(async () => {
      const projectId = volume.ownProjectId;
      const result = { path: escapeName(volume.path), projectId };
      let warnings: string[] = [];
      if (volume.entry.project) {
        await store.updateProject(volume, { phase: "releasing" });
        const outcome = await reconciler.reconcile(volume, { caller });
        if (outcome.error) throw outcome.error;
        warnings = outcome.warnings;
        if (store.has(volume) && !askedBefore) return { ...result, state: "releasing", warnings };
        if (store.has(volume)) warnings = ["its filesystem keeps the project's IDs and limits"];
      } else if (projectId) {
        warnings = await reconciler.writing(volume, volume.path, { caller }, (settings) =>
          tagger.untag(volume, volume.path, { id: projectId }, settings),
        );
      }
      await reconciler.forget(volume);
      if (volume.entry.source === "discover" && volume.seen) {
        warnings.push("it will be tracked again for as long as it matches `discover`");
      }
      return { ...result, state: "released", warnings };
    });
  }

  async detach(path: string): Promise<void> {
    const { opener, store, admission, reconciler } = this.#parts;
    const reason = new Refusal("unavailable", `${quote(path)} is being unmounted`, { path });
    const letGo = async (volume: TrackedVolume): Promise<void> => {
      const leavePath = (): unknown => volume.seen?.path === path && volume.notSeen();
      // A volume that is held and not seen gets no new scan and no new walk.
      leavePath();
      await opener.release(path, reason);
      // A full state directory must not keep a pod from ending.
      await admission
        .removePath(volume, path)
        .catch((error) => reconciler.noteFailure(volume, error, "release"));
      leavePath();
    };
    // A request that is under way may yet put a volume on record.
    if (store.at(path).length === 0) await opener.release(path, reason);
    await Promise.all(store.at(path).map((volume) => volume.hold(() => letGo(volume))));
  }

  async hold<T>(path: string, work: Promise<T>): Promise<T> {
    await Promise.all(this.#parts.store.at(path).map((volume) => volume.hold(() => work)));
    return work;
  }

  async #track(
    { path, name, limitBytes: given, limitInodes }: TrackRequest,
    requester: Requester,
  ): Promise<TrackedVolume> {
    const { opener, store, admission, reconciler, sizes } = this.#parts;
    const limitBytes = typeof given === "string" ? parseQuantity(given) : given && checkedLimit(given);
    const limits = {
      ...(limitBytes !== undefined && { limitBytes }),
      ...(limitInodes !== undefined && { limitInodes }),
    };
    const source = sourceOf(requester);
    return opener.use(path, async ({ signal }) => {
      const size = requester.size && (await sizes.withCapacity(requester.size));
      const { volume, isNew } = await admission.admit({
        ...requester,
        size,
        path,
        name,
        limits,
        source,
        signal,
      });
      // A pod does not wait for what is being done for another, unless it needs the tagging or the limit.
      if (isForPod(source) && volume.busy && !volume.entry.project && !size) return volume;
      return volume.inTurn(async () => {
        if (!store.has(volume) || volume.state === "releasing") {
          throw new Refusal("conflict", `${quote(path)} was untracked at the same time`, {
            path,
            remedy: "try again",
          });
        }
        await reconciler.reconcile(volume, { caller: requester.caller, signal });
        if (isNew) this.#logTracked(volume, requester);
        signal.throwIfAborted();
        if (requester.pod) sizes.report(volume, requester.pod, size);
        return volume;
      }, signal);
    });
  }

  /** The job of `prepareAndTrack`. Its one walk also gives out the project ID. */
  async #prepare(
    { volume, candidate, isNew }: Admitted,
    submission: Submission,
    job: Job,
  ): Promise<PrepareResult> {
    const { quotasOn, walks, reconciler, tagger } = this.#parts;
    const { project } = volume.entry;
    const tagging = project?.phase === "tagging" && quotasOn;
    // Where no mark can be set, the rest of the request is still served, and `reconcile` reports why.
    const marked = tagging && (await tagger.setMark(volume, markFor(project.id)).then(Boolean, () => false));
    let result: PrepareResult;
    try {
      volume.stopWriting = () => job.cancel(interrupted());
      const tags = marked ? { id: project.id, replaces: project.replaces } : undefined;
      result = await walks.runIn(job, { ...submission, project: tags });
    } catch (error) {
      // A refusal changes nothing. After any other error some entries may be tagged, so the volume stays on record.
      if (isNew && error instanceof Refusal) {
        if (marked) await tagger.setMark(volume, candidate.facts.mark).catch(() => {});
        await reconciler.forget(volume);
      }
      throw error;
    } finally {
      volume.stopWriting = undefined;
    }

    if (result.state !== "cancelled" && !job.signal.aborted) {
      job.enter("tracking");
      const { caller, request } = submission;
      await reconciler.reconcile(volume, {
        caller,
        signal: job.signal,
        allowOutsideLinks: request.allowOutsideLinks,
      });
    } else if (tagging) {
      reconciler.noteFailure(volume, interrupted());
    }
    if (isNew) this.#logTracked(volume, submission);
    const { warnings, problem, reason } = volume.describe();
    const note = problem
      ? `tracking is not finished: ${problem}`
      : isNew && reason && `tracked by walking: ${reason}`;
    return { ...result, warnings: [...result.warnings, ...(isNew ? warnings : []), ...(note ? [note] : [])] };
  }

  async #stopTagging(volume: TrackedVolume): Promise<void> {
    if (!volume.stopWriting) return;
    volume.stopWriting(interrupted());
    if (
      await within(
        patienceMilliseconds,
        volume.idle().then(() => true),
      )
    )
      return;
    throw new Refusal("busy", `the tagging of ${quote(volume.path)} was told to stop, and has not yet`, {
      path: volume.path,
      remedy: "its mount may be hung: check its storage, then try again",
    });
  }

  /** By its path, or else by its inode, so that any spelling serves. */
  async #recordedAt(path: string): Promise<TrackedVolume | undefined> {
    const { store, opener } = this.#parts;
    const named = store.at(path);
    if (named.length > 0) return named.find((volume) => volume.seen) ?? named[0];
    const found = await orErrno(opener.inspect(path));
    if (typeof found === "string") return undefined;
    return store.withInode(found).find(({ seen }) => seen?.facts.device === found.device);
  }

  #logTracked(volume: TrackedVolume, { caller }: Pick<Requester, "caller">): void {
    const { path, state, method, reason, projectId, limitBytes, limitInodes } = volume.describe();
    this.#parts.log.info(
      { caller, path, state, method, reason, projectId, limitBytes, limitInodes },
      "volume tracked",
    );
  }
}
