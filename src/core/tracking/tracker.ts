// The requests that begin and end tracking. Each changes the record, and leaves the rest to `reconcile`.

import type { WalkOptions } from "../../platform/schema/options.ts";
import { checkedLimit, parseQuantity } from "../../platform/schema/quantity.ts";
import type { UsageRequest } from "../../platform/schema/request.ts";
import type { PrepareResult, UsageResult } from "../../platform/schema/results.ts";
import type { Source, TrackRequest, UntrackResult, Volume } from "../../platform/schema/volumes.ts";
import type { Opening } from "../../platform/tree/opener.ts";
import type { Root } from "../../platform/tree/root.ts";
import { waitAtMost } from "../../platform/util/async.ts";
import { Refusal } from "../../platform/util/errors.ts";
import { escapeName, quote } from "../../platform/util/escape.ts";
import { absolutePath } from "../../platform/util/paths.ts";
import type { Job } from "../jobs/job.ts";
import type { Submission } from "../jobs/walks.ts";
import { resolveDesiredState } from "../prepare/desired.ts";
import { markFor } from "../quota/mark.ts";
import type { Tracking } from "./context.ts";
import { refresh, refreshAll } from "./monitor/meter.ts";
import { reportSize, withCapacity } from "./sizes.ts";
import { type Admitted, admit, removePath } from "./steps/admit.ts";
import { isForPod, type Requester } from "./steps/eligibility.ts";
import { forget, noteFailure, reconcile, writing } from "./steps/reconcile.ts";
import { interrupted, setMark, untag } from "./steps/tag.ts";
import { orErrno } from "./store/locate.ts";
import type { TrackedVolume } from "./store/volume.ts";
import { usage, usageOfTagged } from "./usage.ts";

/** A walk that was told to stop and has not, for this long, is on a hung mount. */
const patienceMilliseconds = 5000;

const sourceOf = ({ caller }: Pick<Requester, "caller">): Source =>
  caller.door === "daemon" ? "discover" : caller.door;

/** The daemon's tracked volumes. Each method that takes a request throws a `Refusal`. */
export class Tracker {
  readonly #tracking: Tracking;

  constructor(tracking: Tracking) {
    this.#tracking = tracking;
  }

  async list(): Promise<Volume[]> {
    await refreshAll(this.#tracking, this.#tracking.store.all());
    return this.#tracking.store.all().map((volume) => volume.describe());
  }

  /** The volume tracked at `path`, with a fresh figure from counters or the last walk's. No walk. */
  async find(path: string): Promise<Volume | undefined> {
    const volume = this.#tracking.store.at(absolutePath(path)).find(({ seen }) => seen);
    if (volume) await refresh(this.#tracking, volume);
    return volume?.describe();
  }

  /** A fresh figure for any tree, tracked or not. It may walk. */
  usage(root: Root, request: UsageRequest, options: WalkOptions): Promise<UsageResult> {
    return usage(this.#tracking, root, request, options);
  }

  /** The quick way to the same figure, for a tagged volume. If anything is amiss it gives none: ask `usage`. */
  usageOfTagged(request: UsageRequest, opening: Opening): Promise<UsageResult | undefined> {
    return usageOfTagged(this.#tracking, request, opening);
  }

  /** Resolves once the tree is tagged. For a volume that is tracked already, it walks nothing. */
  async track(
    { path, name, limitBytes: given, limitInodes }: TrackRequest,
    requester: Requester,
  ): Promise<Volume> {
    const { opener, store } = this.#tracking;
    const limitBytes = typeof given === "string" ? parseQuantity(given) : given && checkedLimit(given);
    const limits = {
      ...(limitBytes !== undefined && { limitBytes }),
      ...(limitInodes !== undefined && { limitInodes }),
    };
    const source = sourceOf(requester);
    return opener.use(path, async ({ signal }) => {
      const size = requester.size && (await withCapacity(this.#tracking, requester.size));
      const { volume, isNew } = await admit(this.#tracking, {
        ...requester,
        size,
        path,
        name,
        limits,
        source,
        signal,
      });
      // A pod does not wait for what is being done for another, unless it needs the tagging or the limit.
      if (isForPod(source) && volume.busy && !volume.entry.project && !size) return volume.describe();
      return volume.inTurn(async () => {
        if (!store.has(volume) || volume.state === "releasing") {
          throw new Refusal("conflict", `${quote(path)} was untracked at the same time`, {
            path,
            remedy: "try again",
          });
        }
        await reconcile(this.#tracking, volume, { caller: requester.caller, signal });
        if (isNew) this.#logTracked(volume, requester);
        signal.throwIfAborted();
        if (requester.pod) reportSize(this.#tracking, volume, requester.pod, size);
        return volume.describe();
      }, signal);
    });
  }

  /**
   * `Walks.submit` for a prepare with `track: true`, whose one pass also assigns the project ID. A retry joins.
   * The job finishes once the volume is on record as tagged. A pod's volume goes through `track` instead.
   */
  async prepareAndTrack(submission: Submission): Promise<Job> {
    const { opener, jobs, walks } = this.#tracking;
    const { caller, trustedPrefix, patient, bestEffort } = submission;
    const { track: _, ...request } = submission.request;
    const { path } = request;
    const plain = { ...submission, request };
    const desired = await resolveDesiredState(request);
    const source = sourceOf(submission);
    const admitted = await opener.use(path, ({ signal }) =>
      admit(this.#tracking, { path, caller, trustedPrefix, patient, limits: {}, source, signal }),
    );
    const { volume, candidate } = admitted;

    const key = JSON.stringify(["track", candidate.path, desired, bestEffort]);
    // Whoever else is at work on the volume also finishes its tagging.
    if (volume.busy && !jobs.withKey(key)) return walks.submit(plain);
    const run = (job: Job): Promise<PrepareResult> =>
      volume.inTurn(() => this.#prepare(admitted, plain, job));
    return jobs.submit({ key, kind: "prepare", request, caller, run }).accepted();
  }

  async untrack(spelt: string, { caller }: Requester): Promise<UntrackResult> {
    const path = absolutePath(spelt);
    const { store } = this.#tracking;
    const volume = await this.#recordedAt(path);
    if (!volume) {
      if (store.wasDeleted(path)) return { path: escapeName(path), state: "released", warnings: [] };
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
        const outcome = await reconcile(this.#tracking, volume, { caller });
        if (outcome.error) throw outcome.error;
        warnings = outcome.warnings;
        if (store.has(volume) && !askedBefore) return { ...result, state: "releasing", warnings };
        if (store.has(volume)) warnings = ["its filesystem keeps the project's IDs and limits"];
      } else if (projectId) {
        warnings = await writing(this.#tracking, volume, volume.path, { caller }, (settings) =>
          untag(this.#tracking, volume, { id: projectId }, settings),
        );
      }
      await forget(this.#tracking, volume);
      if (volume.entry.source === "discover" && volume.seen) {
        warnings.push("it will be tracked again for as long as it matches `discover`");
      }
      return { ...result, state: "released", warnings };
    });
  }

  /**
   * For a mount that is about to go: stops this module's work at its path, and waits for its descriptors to close.
   * A pod's volume is forgotten with its last path, unless it is held to its size. It keeps its tags. No walk.
   */
  async detach(spelt: string): Promise<void> {
    const path = absolutePath(spelt);
    const { opener, store } = this.#tracking;
    const reason = new Refusal("unavailable", `${quote(path)} is being unmounted`, { path });
    const letGo = async (volume: TrackedVolume): Promise<void> => {
      const leavePath = (): unknown => volume.seen?.path === path && volume.notSeen();
      // A volume that is held and not seen gets no new scan and no new walk.
      leavePath();
      await opener.release(path, reason);
      // A full state directory must not keep a pod from ending.
      await removePath(this.#tracking, volume, path).catch((error) =>
        noteFailure(this.#tracking, volume, error, "release"),
      );
      leavePath();
    };
    // A request that is under way may yet put a volume on record.
    if (store.at(path).length === 0) await opener.release(path, reason);
    await Promise.all(store.at(path).map((volume) => volume.hold(() => letGo(volume))));
  }

  /** Gives what `work` gives. Meanwhile the mount at `path` may be replaced, so the scan must not judge its volume. */
  async hold<T>(path: string, work: Promise<T>): Promise<T> {
    await Promise.all(this.#tracking.store.at(absolutePath(path)).map((volume) => volume.hold(() => work)));
    return work;
  }

  /** The job of `prepareAndTrack`. Its one walk also gives out the project ID. */
  async #prepare(
    { volume, candidate, isNew }: Admitted,
    submission: Submission,
    job: Job,
  ): Promise<PrepareResult> {
    const { quotasOn, walks } = this.#tracking;
    const { project } = volume.entry;
    const tagging = project?.phase === "tagging" && quotasOn;
    // Where no mark can be set, the rest of the request is still served, and `reconcile` reports why.
    const marked =
      tagging && (await setMark(this.#tracking, volume, markFor(project.id)).then(Boolean, () => false));
    let result: PrepareResult;
    try {
      volume.stopWriting = () => job.cancel(interrupted());
      const tags = marked ? { id: project.id, replaces: project.replaces } : undefined;
      result = await walks.runIn(job, { ...submission, project: tags });
    } catch (error) {
      // A refusal changes nothing. After any other error some entries may be tagged, so the volume stays on record.
      if (isNew && error instanceof Refusal) {
        if (marked) await setMark(this.#tracking, volume, candidate.facts.mark).catch(() => {});
        await forget(this.#tracking, volume);
      }
      throw error;
    } finally {
      volume.stopWriting = undefined;
    }

    if (result.state !== "cancelled" && !job.signal.aborted) {
      job.enter("tracking");
      const { caller, request } = submission;
      await reconcile(this.#tracking, volume, {
        caller,
        signal: job.signal,
        allowOutsideLinks: request.allowOutsideLinks,
      });
    } else if (tagging) {
      noteFailure(this.#tracking, volume, interrupted());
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
    if (await waitAtMost(patienceMilliseconds, volume.idle())) return;
    throw new Refusal("busy", `the tagging of ${quote(volume.path)} was told to stop, and has not yet`, {
      path: volume.path,
      remedy: "its mount may be hung: check its storage, then try again",
    });
  }

  /** By its path, or else by its inode, so that any spelling serves. */
  async #recordedAt(path: string): Promise<TrackedVolume | undefined> {
    const { store, opener } = this.#tracking;
    const named = store.at(path);
    if (named.length > 0) return named.find((volume) => volume.seen) ?? named[0];
    const found = await orErrno(opener.inspect(path));
    if (typeof found === "string") return undefined;
    return store.withInode(found).find(({ seen }) => seen?.facts.device === found.device);
  }

  #logTracked(volume: TrackedVolume, { caller }: Pick<Requester, "caller">): void {
    const { path, state, method, reason, projectId, limitBytes, limitInodes } = volume.describe();
    this.#tracking.log.info(
      { caller, path, state, method, reason, projectId, limitBytes, limitInodes },
      "volume tracked",
    );
  }
}
