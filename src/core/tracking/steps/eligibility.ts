// Whether a tree can have a project of its own.
import type { PodIdentity } from "../../../platform/kubernetes/cluster.ts";
import type { ProjectFacts } from "../../../platform/native/quota.ts";
import type { Source } from "../../../platform/schema/volumes.ts";
import { isMountPoint } from "../../../platform/tree/mount-points.ts";
import { Refusal } from "../../../platform/util/errors.ts";
import { quote } from "../../../platform/util/escape.ts";
import { kubeletNames } from "../../../platform/util/paths.ts";
import type { Submission } from "../../jobs/walks.ts";
import type { PodStart } from "../../prepare/model.ts";
import { isKnownUntaggable, ownProjectOf, projectInMark } from "../../quota/mark.ts";
import type { QuotaSupport } from "../../quota/support.ts";
import type { Tracking } from "../context.ts";
import type { Entry, Place, Project, Size } from "../store/record.ts";
import { countUntaggable, holdsAtMost } from "./tag.ts";

/** `start` is that of the pod that waits for the request. */
export interface Requester extends Pick<Submission, "caller" | "trustedPrefix" | "patient"> {
  start?: Pick<PodStart, "backgroundAfterSeconds" | "idmap">;
  /** The pod that uses the volume. It is named in the volume's metrics, and gets the events about its size. */
  pod?: PodIdentity;
  /** Some pod runs on the volume already, so nothing is tagged behind it. */
  isRunning?: boolean;
  /** `limit: size`. A pod's request without it takes that limit away. */
  size?: Size;
}

export interface AdmissionRequest extends Requester {
  path: string;
  name?: string;
  source: Source;
  limits: Pick<Project, "limitBytes" | "limitInodes">;
  signal: AbortSignal;
}

/** A directory as it was when someone asked to track it. */
export interface Candidate {
  path: string;
  facts: ProjectFacts;
  place: Place;
  support: QuotaSupport;
  readOnly: boolean;
  isWholeFilesystem: boolean;
}

export interface Obstacle {
  reason: string;
  /** The root alone does not show it, so it goes on record. */
  lasting?: boolean;
  /** It took a walk to find, so the root is marked, and the next pod is spared that walk. */
  inEntries?: boolean;
}

export const quotasAreOff = "quota.mode is off in the daemon's config";
export const holdsForeignEntries = "some entries belong to another project, which volready does not change";
export const holdsUntaggableEntries =
  "it holds symlinks, FIFOs, sockets or devices, which could no longer be renamed once it had a project ID";

const wasUntaggable = "not every entry could be given a project ID when that was last tried";
const inUse = "a rename could fail while it is being tagged, so that waits for a start with no other pod";
const tooLargeBehindPod =
  "its pod's renames could fail while so many entries are tagged; `volready track` tags them";
const tooLargeForFastStart =
  "tagging so many entries would have delayed a pod's fast start; `volready track` tags them";

/** A pod that is not to wait on its file count waits for the tagging of no more entries than this. */
const mostEntriesBeforeFastStart = 1000;

export const isForPod = (source: Source): boolean => source === "csi" || source === "nri";

const allowsFastStart = ({ start }: Requester): boolean =>
  start !== undefined && (start.backgroundAfterSeconds !== undefined || start.idmap !== "off");

export const wantsLimit = ({ limits }: AdmissionRequest): boolean =>
  Boolean(limits.limitBytes || limits.limitInodes);

/** Why the tree must do without a project of ours. Throws where that is not good enough for the request. */
export async function findObstacle(
  tracking: Tracking,
  request: AdmissionRequest,
  candidate: Candidate,
  known: Entry | undefined,
): Promise<Obstacle | undefined> {
  const { mode, lastProjectId } = tracking.config;
  const { path, facts, support, readOnly } = candidate;
  const { source, trustedPrefix } = request;
  const limited = wantsLimit(request);
  const recorded = known?.project;
  const refusal = (what: string, why = support.reason): Refusal =>
    new Refusal("unsupported", `cannot ${what} ${quote(path)}: ${why}`, { path });
  if (mode === "require" && !support.counting && source === "api") {
    throw refusal("track", `quota.mode is require, and ${support.reason}`);
  }
  if (limited && !support.enforcing) throw refusal("enforce a limit on");
  if (limited && readOnly) throw refusal("set a limit on", "the mount is read-only");

  const ours = recorded?.id ?? ownProjectOf(facts);
  let obstacle = mode === "off" ? { reason: quotasAreOff } : obstacleAtRoot(candidate, ours);
  // A tagging that has begun is finished, or undone, whatever the size and whoever runs.
  const isUntouched = ours === undefined && (facts.mark === undefined || isKnownUntaggable(facts));
  const isFirstForPod = isUntouched && isForPod(source);
  if (!obstacle && isFirstForPod) obstacle = await obstacleForPod(tracking, request, candidate, known);
  // A pod's volume is discovered after the pod has started. Only a small tree is tagged in an instant.
  if (!obstacle && isUntouched && source === "discover" && kubeletNames(path).podUid) {
    const isSmall = await holdsAtMost(tracking, candidate, mostEntriesBeforeFastStart);
    if (!isSmall) obstacle = { reason: tooLargeBehindPod, lasting: true };
  }
  if (!obstacle && recorded?.phase !== "tagged" && (limited || isFirstForPod || source === "discover")) {
    // A check needs some ID to compare with. The range's last is the least likely to be in the tree.
    const id = ours ?? projectInMark(facts.mark) ?? lastProjectId;
    const found = await countUntaggable(tracking, { path, trustedPrefix }, id, request);
    if (found?.foreign) obstacle = { reason: holdsForeignEntries, lasting: true, inEntries: true };
    else if (found?.untaggable && source !== "api")
      obstacle = { reason: holdsUntaggableEntries, lasting: true, inEntries: true };
  }
  if (limited && obstacle) throw refusal("enforce a limit on", obstacle.reason);
  return obstacle;
}

/** In a half-tagged tree rename(2) fails with EXDEV (xfs_rename, ext4_rename), so nothing is tagged behind a pod. */
async function obstacleForPod(
  tracking: Tracking,
  request: AdmissionRequest,
  { path, place, facts, isWholeFilesystem }: Candidate,
  known: Entry | undefined,
): Promise<Obstacle | undefined> {
  if (isWholeFilesystem) return { reason: "a whole filesystem counts for itself" };
  // A pod that is held may start at any moment. A full state directory may have kept the path of one that has gone.
  const others = known?.source === "csi" ? known.paths.filter((other) => other !== path) : [];
  const hasOtherPod = (await Promise.all(others.map(isMountPoint))).includes(true);
  if (request.isRunning || hasOtherPod) return { reason: known?.untaggedBecause ?? inUse, lasting: true };
  const ifLarge = isKnownUntaggable(facts) ? wasUntaggable : allowsFastStart(request) && tooLargeForFastStart;
  if (!ifLarge || (await holdsAtMost(tracking, { path, place }, mostEntriesBeforeFastStart)))
    return undefined;
  return { reason: ifLarge, lasting: true };
}

function obstacleAtRoot(
  { facts, support, readOnly }: Candidate,
  ours: number | undefined,
): Obstacle | undefined {
  const { projectId, mark } = facts;
  if (!support.counting) return { reason: support.reason ?? "" };
  if (projectId !== 0 && projectId !== (ours ?? projectInMark(mark))) {
    return {
      reason: `it is in project ${projectId}, which someone else assigned and volready does not change`,
    };
  }
  if (readOnly && projectId !== ours) return { reason: "the mount is read-only", lasting: projectId === 0 };
  return undefined;
}
