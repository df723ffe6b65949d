// Puts a volume, or one more path of it, on record, and chooses its project ID. The tree is not written to here.
//
// The record is changed for one request at a time, so that two cannot take one tree or one ID. Whatever touches a
// volume, and so may hang, is done before that.
import { quotaAddon } from "../../../platform/native/quota.ts";
import { refuseSystemDirectory } from "../../../platform/tree/system-dirs.ts";
import { Refusal } from "../../../platform/util/errors.ts";
import { quote } from "../../../platform/util/escape.ts";
import { isAtOrBelow } from "../../../platform/util/paths.ts";
import { ownProjectOf, projectInMark } from "../../quota/mark.ts";
import { supportFrom } from "../../quota/support.ts";
import type { Tracking } from "../context.ts";
import { isAt, locate, placeOf, withRootAt } from "../store/locate.ts";
import type { Entry, Project } from "../store/record.ts";
import { TrackedVolume } from "../store/volume.ts";
import {
  type AdmissionRequest,
  type Candidate,
  findObstacle,
  isForPod,
  type Obstacle,
  wantsLimit,
} from "./eligibility.ts";
import { forget, reconcile } from "./reconcile.ts";
import { setOwnerMark } from "./tag.ts";

const idsAtOnce = 64;

export interface Admitted {
  volume: TrackedVolume;
  candidate: Candidate;
  isNew: boolean;
}

/** What was learnt from the filesystem beforehand. */
interface Inspection {
  candidate: Candidate;
  obstacle?: Obstacle;
  /** They seem to overlap the candidate, but are on another filesystem. */
  unrelated: ReadonlySet<TrackedVolume>;
  freeIds: number[];
}

export async function admit(tracking: Tracking, request: AdmissionRequest): Promise<Admitted> {
  const candidate = await inspect(tracking, request);
  const known = findSame(tracking, candidate);
  const unrelated = known
    ? new Set<TrackedVolume>()
    : await checkOverlaps(tracking, candidate, request.signal);
  const obstacle = await findObstacle(tracking, request, candidate, known?.entry);
  if (obstacle?.inEntries && isForPod(request.source)) await setOwnerMark(tracking, candidate);
  const keepsItsId = ownProjectOf(candidate.facts) !== undefined && !needsOwnNumber(request);
  // Others may take all the IDs that were found free before this request's turn comes.
  for (;;) {
    const needsId = !obstacle && !keepsItsId && !findSame(tracking, candidate)?.entry.project;
    const freeIds = needsId ? await findFreeIds(tracking, candidate) : [];
    const inspection = { candidate, obstacle, unrelated, freeIds };
    const admitted = await tracking.store.admissions.run(() => putOnRecord(tracking, request, inspection));
    if (admitted) return admitted;
  }
}

/**
 * A pod's volume is forgotten with its last path, unless it has a limit to clear one day, or is half tagged with two
 * IDs, of which its mark names only one. Any other volume keeps that path.
 */
export function removePath(tracking: Tracking, volume: TrackedVolume, path: string): Promise<void> {
  const { store } = tracking;
  return store.admissions.run(async () => {
    const [first, ...rest] = volume.entry.paths.filter((each) => each !== path);
    const { source, size, project } = volume.entry;
    const isLast = !first && isForPod(source);
    const isKept = project?.phase === "tagged" ? size !== undefined : project?.replaces !== undefined;
    if (isLast && !isKept) return forget(tracking, volume);
    await store.update(volume, (entry) => ({
      ...entry,
      ...(first && { paths: [first, ...rest] }),
      ...(isLast && { isUnpublished: true }),
    }));
  });
}

function inspect(
  { opener }: Tracking,
  { path, trustedPrefix, patient }: AdmissionRequest,
): Promise<Candidate> {
  return opener.withRoot(path, { trustedPrefix, patient }, async (root) => {
    refuseSystemDirectory(root);
    if (!root.facts.isDirectory) {
      throw new Refusal("invalid-request", `${quote(path)} is not a directory`, {
        path,
        remedy: "only a directory can be tracked",
      });
    }
    const facts = await quotaAddon().projectFacts(root.handle);
    return {
      path: root.path,
      facts,
      place: placeOf(root, facts),
      support: supportFrom(facts.quota, root.mount.fsType),
      readOnly: root.facts.readOnly,
      isWholeFilesystem: root.isWholeFilesystem,
    };
  });
}

/** A clone shares its original's UUID and inode numbers, so a mounted volume must share the device too. */
function findSame({ store }: Tracking, { path, facts }: Candidate): TrackedVolume | undefined {
  return (
    store.at(path).find(({ entry }) => isAt(entry.place, facts)) ??
    store.withInode(facts).find(({ seen }) => !seen || seen.facts.device === facts.device)
  );
}

/** Releases overlapping volumes that no longer exist, and returns those that only seem to overlap. */
async function checkOverlaps(
  tracking: Tracking,
  { place, facts }: Candidate,
  signal: AbortSignal,
): Promise<Set<TrackedVolume>> {
  const { store } = tracking;
  const unrelated = new Set<TrackedVolume>();
  for (const volume of store.overlapping(place)) {
    const found = await locate(tracking.opener, volume);
    if (found.is === "deleted") await volume.inTurn(() => reconcile(tracking, volume, { signal }), signal);
    const onAClone = found.is === "present" && found.facts.device !== facts.device;
    if (found.is === "unmounted" || onAClone) unrelated.add(volume);
  }
  return unrelated;
}

/** The lowest IDs that nobody lists, and that have no usage and no limits here: runtimes list theirs nowhere. */
async function findFreeIds(tracking: Tracking, { path, place }: Candidate): Promise<number[]> {
  const { config, store, files } = tracking;
  const { firstProjectId, lastProjectId } = config;
  const taken = new Set([...(await files.listed()), ...store.projectIds()]);
  return withRootAt(tracking.opener, path, place, async (root) => {
    for (let next = firstProjectId; next <= lastProjectId; ) {
      const batch: number[] = [];
      for (; next <= lastProjectId && batch.length < idsAtOnce; next++) {
        if (!taken.has(next)) batch.push(next);
      }
      const counters = await quotaAddon().readCounters(root.handle, batch);
      const free = batch.filter((_, at) => !Object.values(counters[at] ?? {}).some(Boolean));
      if (free.length > 0) return free;
    }
    throw new Refusal("busy", `every project ID from ${firstProjectId} to ${lastProjectId} is in use`, {
      remedy: "untrack a volume, or widen quota.firstProjectId and quota.lastProjectId",
    });
  });
}

/** Gives nothing, and changes nothing, if the volume needs an ID and none of `freeIds` is still free. */
async function putOnRecord(
  tracking: Tracking,
  request: AdmissionRequest,
  inspection: Inspection,
): Promise<Admitted | undefined> {
  const { store, files } = tracking;
  const { candidate, obstacle, unrelated, freeIds } = inspection;
  const { path, place, facts } = candidate;
  request.signal.throwIfAborted();
  const existing = findSame(tracking, candidate);
  if (existing?.state === "releasing" && existing.busy) {
    throw new Refusal("conflict", `${quote(path)} is being untracked`, { path, remedy: "try again" });
  }
  if (!existing) refuseUnlessThereIsRoom(tracking, candidate, unrelated);
  const volume =
    existing ?? new TrackedVolume({ paths: [path], source: request.source, place }, store.records);

  let isRecorded = false;
  const write = async (newProject?: Project): Promise<void> => {
    const change = (entry: Entry): Entry => amended(entry, request, inspection, newProject);
    if (existing) await store.update(volume, change);
    else await store.add(Object.assign(volume, { entry: change(volume.entry) }));
    isRecorded = true;
  };
  const allocate = async (listed: ReadonlySet<number>): Promise<void> => {
    const recorded = store.projectIds();
    const isFree = (id: number): boolean => !listed.has(id) && !recorded.has(id);
    const own = ownProjectOf(facts);
    if (own && isFree(own)) return write({ id: own, phase: "tagged" });
    // Another volume has its number on this node. Its quota can be read all the same, which spares a walk.
    if (own && !needsOwnNumber(request)) return write();
    const id = freeIds.find(isFree);
    if (id) await write({ id, phase: "tagging", replaces: own ?? projectInMark(facts.mark) });
  };
  try {
    await volume.hold(() => (obstacle || volume.entry.project ? write() : files.allocate(allocate)));
  } catch (error) {
    if (!existing) await forget(tracking, volume).catch(() => store.remove(volume));
    throw error;
  }
  if (!isRecorded) return undefined;
  if (!volume.seen || !volume.busy) volume.seenAt(path, facts);
  return { volume, candidate, isNew: !existing };
}

function refuseUnlessThereIsRoom(
  { store, config }: Tracking,
  { path, place }: Candidate,
  unrelated: ReadonlySet<TrackedVolume>,
): void {
  const other = store.overlapping(place).find((volume) => !unrelated.has(volume));
  if (other) {
    const inside = isAtOrBelow(place.pathInFilesystem, other.entry.place.pathInFilesystem);
    throw new Refusal(
      "invalid-request",
      `${quote(path)} ${inside ? "is inside" : "holds"} the tracked volume ${quote(other.path)}, and a file can be counted for only one`,
      { path, remedy: "untrack that one first" },
    );
  }
  if (store.size >= config.maxVolumes) {
    throw new Refusal("busy", `${config.maxVolumes} volumes are tracked already`, {
      limit: "quota.maxVolumes",
      remedy: "untrack one, or raise quota.maxVolumes",
    });
  }
}

/** A limit cannot share its project's number with another volume. The tree is then tagged anew, but not behind a pod. */
const needsOwnNumber = (request: AdmissionRequest): boolean =>
  wantsLimit(request) || (request.size !== undefined && !request.isRunning);

/** What a pod's request says of the volume. A size that could not be read just now stays as it was. */
function useByPod(entry: Entry, { pod, size }: AdmissionRequest): Partial<Entry> {
  const bytes = size?.bytes ?? entry.size?.bytes;
  // Where two PersistentVolumes name one directory the larger size holds, so that neither is left short of its own.
  const isOutsized =
    size?.persistentVolume !== entry.size?.persistentVolume && (bytes ?? 0) < (entry.size?.bytes ?? 0);
  return {
    size: size && (isOutsized ? entry.size : { bytes, persistentVolume: size.persistentVolume }),
    claim: pod?.claim ? { namespace: pod.namespace, name: pod.claim } : entry.claim,
  };
}

function amended(
  entry: Entry,
  request: AdmissionRequest,
  { candidate: { path, place }, obstacle }: Inspection,
  newProject?: Project,
): Entry {
  const { name, source, limits } = request;
  let project = entry.project ?? newProject;
  if (project?.phase === "releasing")
    project = { id: project.id, phase: "tagging", limitBytes: 0, limitInodes: 0 };
  // Someone who asks by name may have moved the foreign entries out.
  if (project?.phase === "partial" && source === "api") project = { ...project, phase: "tagging" };
  // With an explicit 0 on record, `reconcile` clears the limit that the kernel still has.
  if (project && entry.size && !request.size && isForPod(source)) project = { limitBytes: 0, ...project };
  const paths: Entry["paths"] = entry.isUnpublished ? [path] : entry.paths;
  return {
    ...entry,
    ...(isForPod(source) && useByPod(entry, request)),
    isUnpublished: undefined,
    paths: paths.includes(path) ? paths : [...paths, path],
    name: name ?? entry.name,
    source: source === "api" ? "api" : entry.source,
    place,
    project: project && { ...project, ...limits },
    untaggedBecause: obstacle?.lasting ? obstacle.reason : undefined,
  };
}
