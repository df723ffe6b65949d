// What a filesystem's quotas can do, and whether a directory's project speaks for its tree.
import { constants } from "node:os";
import { dirname } from "node:path";
import {
  type Counters,
  type ProjectFacts,
  type QuotaState,
  quotaAddon,
} from "../../platform/native/quota.ts";
import { kernelFeatures } from "../../platform/native/service.ts";
import type { Root } from "../../platform/tree/root.ts";
import { bytesOf } from "../../platform/util/paths.ts";

export interface QuotaSupport {
  counting: boolean;
  enforcing: boolean;
  /** What is missing, and how to get it. */
  problem?: string;
  remedy?: string;
  /** Both in one sentence. */
  reason?: string;
}

const howToCount: Record<string, string> = {
  xfs: "mount it with -o prjquota (a remount is not enough)",
  ext4: "unmount it, run tune2fs -O project,quota, and mount it with -o prjquota",
};

export function whyNoQuotasOn(fsType: string): string | undefined {
  return howToCount[fsType]
    ? undefined
    : supportFrom({ counting: false, enforcing: false, errno: 0 }, fsType).reason;
}

export function supportFrom({ counting, enforcing, errno }: QuotaState, fsType: string): QuotaSupport {
  const lacking = (problem: string, remedy?: string, counts = false): QuotaSupport => ({
    counting: counts,
    enforcing: false,
    problem,
    remedy,
    reason: remedy ? `${problem}; ${remedy}` : problem,
  });
  const steps = howToCount[fsType];
  if (!steps) return lacking(`${fsType} has no project quotas that volready can use`, "only XFS and ext4 do");
  if (errno === constants.errno.EPERM) return lacking("quotactl_fd is not permitted to this process");
  if (!counting && !kernelFeatures().quotactlFd)
    return lacking("this kernel has no quotactl_fd", "project quotas need Linux 5.14");
  if (!counting) return lacking(`project quotas are off on this ${fsType} filesystem`, steps);
  if (enforcing) return { counting, enforcing };
  return lacking(
    `this ${fsType} filesystem counts projects but enforces no limits`,
    "mount it with -o prjquota",
    true,
  );
}

/** Asks the kernel. Mount options can mislead, and XFS accepts project IDs even with quotas off. */
export async function quotaSupport(root: Root): Promise<QuotaSupport> {
  return supportFrom(await quotaAddon().quotaState(root.handle), root.mount.fsType);
}

type Verdict = { counters: Counters } | { unavailable: string };

/** Whether the directory's project is complete and can be read. It may still reach beyond the directory. */
export function judgeTags({ mark, projectId, counters, inherits }: ProjectFacts): Verdict {
  if (mark !== undefined) {
    return { unavailable: "not every entry has the project's ID yet; `volready track` finishes that" };
  }
  if (projectId === 0)
    return { unavailable: "the directory has no project ID; `volready track` gives it one" };
  if (!counters) return { unavailable: "reading a quota needs CAP_SYS_ADMIN; run as root, or use --socket" };
  if (!inherits) {
    return { unavailable: `new files here do not inherit project ${projectId}, so it would miss them` };
  }
  return { counters };
}

export async function judgeProject(
  root: Root,
  facts: ProjectFacts,
  recordedProject?: number,
): Promise<Verdict> {
  const { counting, reason = "" } = supportFrom(facts.quota, root.mount.fsType);
  if (!counting) return { unavailable: reason };
  const { projectId } = facts;
  const verdict = judgeTags(facts);
  if ("unavailable" in verdict || projectId === recordedProject || root.isWholeFilesystem) return verdict;

  const parentProjectId = facts.parentProjectId ?? (await projectAboveBindMount(root, facts));
  if (parentProjectId === undefined) {
    return {
      unavailable: `the parent of this bind mount is out of sight, and may share project ${projectId}`,
    };
  }
  if (parentProjectId === projectId) {
    return { unavailable: `the directory is only a part of project ${projectId}` };
  }
  return verdict;
}

/** Looks at the directory's real parent through another mount of the same filesystem. */
async function projectAboveBindMount(root: Root, facts: ProjectFacts): Promise<number | undefined> {
  const [widest] = root.spellings;
  if (!widest) return undefined;
  const parent = await quotaAddon()
    .projectFactsAt(bytesOf(dirname(widest)), [])
    .catch(() => undefined);
  // Where the bind mount is the only view, this is the directory that it was mounted in.
  return root.facts.hasWiderMount && parent?.device === facts.device ? parent.projectId : undefined;
}
