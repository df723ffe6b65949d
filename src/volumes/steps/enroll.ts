// Decides whether a tree may be tracked, and puts it on record. The tree itself is not written to here.

import { quotaAddon } from "../../native/quota.ts";
import { projectInMark } from "../../quota/mark.ts";
import { supportFrom } from "../../quota/support.ts";
import type { Source } from "../../schema/volumes.ts";
import { refuseSystemDirectory } from "../../tree/system-dirs.ts";
import { Refusal } from "../../util/errors.ts";
import { quote } from "../../util/escape.ts";
import { isAtOrBelow } from "../../util/paths.ts";
import type { Context } from "../context.ts";
import { isAt, locate, placeOf } from "../store/place.ts";
import type { Entry, Project } from "../store/record.ts";
import { Tracked } from "../store/tracked.ts";
import type { Asker } from "../types.ts";
import { freeProjectId, obstacleToProject, type Sight } from "./eligibility.ts";
import { forget, releaseVanished } from "./release.ts";

export interface Application extends Asker {
  path: string;
  name?: string;
  source: Source;
  limits: Pick<Project, "limitBytes" | "limitInodes">;
}

export interface Enrolment {
  volume: Tracked;
  sight: Sight;
  isNew: boolean;
}

export async function enroll(context: Context, application: Application): Promise<Enrolment> {
  const sight = await look(context, application);
  const known = findSame(context, sight);
  const bystanders = known ? new Set<Tracked>() : await clearOverlaps(context, sight);
  const wantsLimit = Boolean(application.limits.limitBytes || application.limits.limitInodes);
  const obstacle = await obstacleToProject(context, sight, application, known?.entry, wantsLimit);

  return context.admissions.run(async () => {
    const existing = findSame(context, sight);
    if (existing?.state === "releasing" && existing.work.busy) {
      throw new Refusal("conflict", `${quote(sight.path)} is being untracked`, {
        path: sight.path,
        remedy: "try again",
      });
    }
    if (!existing) refuseNewcomer(context, sight, bystanders);
    const volume =
      existing ?? new Tracked({ paths: [sight.path], source: application.source, place: sight.place });
    const put = async (newProject?: Project): Promise<void> => {
      const change = (entry: Entry): Entry => ({
        ...amended(entry, sight, application, newProject),
        untaggedBecause: obstacle?.lasting ? obstacle.reason : undefined,
      });
      if (existing) return context.store.update(volume, change);
      volume.entry = change(volume.entry);
      return context.store.add(volume);
    };

    volume.enrolling = true;
    try {
      if (obstacle || volume.entry.project) await put();
      else {
        await context.files.allocate(async (listed) => {
          const id = await freeProjectId(context, sight, listed);
          await put({ id, phase: "tagging", replaces: projectInMark(sight.facts.mark) });
        });
      }
    } catch (error) {
      if (!existing) await forget(context, volume).catch(() => context.store.remove(volume));
      throw error;
    } finally {
      volume.enrolling = false;
    }
    if (!volume.seen || !volume.work.busy) volume.seen = { path: sight.path, directory: sight.facts };
    return { volume, sight, isNew: !existing };
  });
}

function look({ opener }: Context, { path, trustedPrefix }: Application): Promise<Sight> {
  return opener.withRoot(path, { trustedPrefix }, async (root) => {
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
    };
  });
}

function amended(entry: Entry, sight: Sight, application: Application, newProject?: Project): Entry {
  let project = entry.project ?? newProject;
  if (project?.phase === "releasing")
    project = { id: project.id, phase: "tagging", limitBytes: 0, limitInodes: 0 };
  // Someone who asks by name may have moved the foreign entries out.
  if (project?.phase === "partial" && application.source === "api")
    project = { ...project, phase: "tagging" };
  return {
    paths: entry.paths.includes(sight.path) ? entry.paths : [...entry.paths, sight.path],
    name: application.name ?? entry.name,
    source: application.source === "api" ? "api" : entry.source,
    place: sight.place,
    project: project && { ...project, ...application.limits },
  };
}

/** A clone shares its original's UUID and inode numbers, so a volume in sight must share the device too. */
function findSame({ store }: Context, { path, facts }: Sight): Tracked | undefined {
  return store.all().find(({ entry, seen }) => {
    if (!isAt(entry.place, facts)) return false;
    if (entry.paths.includes(path)) return true;
    return entry.place.inode !== "" && (!seen || seen.directory.device === facts.device);
  });
}

function overlapping({ store }: Context, { place }: Sight): Tracked[] {
  return store.all().filter(({ entry: { place: other } }) => {
    if (other.filesystem !== place.filesystem) return false;
    if (place.inode === "" && other.mountPoint !== place.mountPoint) return false;
    const [ours, theirs] = [place.pathInFilesystem, other.pathInFilesystem];
    return isAtOrBelow(ours, theirs) || isAtOrBelow(theirs, ours);
  });
}

/** Releases overlapping volumes that no longer exist, and returns those that only seem to overlap. */
async function clearOverlaps(context: Context, sight: Sight): Promise<Set<Tracked>> {
  const bystanders = new Set<Tracked>();
  for (const volume of overlapping(context, sight)) {
    const found = await locate(volume.entry);
    if (found.is === "gone") await volume.work.run(() => releaseVanished(context, volume));
    const onAClone = found.is === "present" && found.directory.device !== sight.facts.device;
    if (found.is === "unmounted" || onAClone) bystanders.add(volume);
  }
  return bystanders;
}

function refuseNewcomer(context: Context, sight: Sight, bystanders: ReadonlySet<Tracked>): void {
  const rival = overlapping(context, sight).find((volume) => !bystanders.has(volume));
  if (rival) {
    const inside = isAtOrBelow(sight.place.pathInFilesystem, rival.entry.place.pathInFilesystem);
    throw new Refusal(
      "invalid-request",
      `${quote(sight.path)} ${inside ? "is inside" : "holds"} the tracked volume ${quote(rival.path)}, and a file can be counted for only one`,
      { path: sight.path, remedy: "untrack that one first" },
    );
  }
  const { maxVolumes } = context.config;
  if (context.store.all().length >= maxVolumes) {
    throw new Refusal("busy", `${maxVolumes} volumes are tracked already`, {
      remedy: "untrack one, or raise quota.maxVolumes",
    });
  }
}
