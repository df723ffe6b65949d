import { loadAddon } from "./addon.ts";
import type { RootHandle as Handle } from "./engine.ts";

/** A limit of 0 is no limit. */
export interface Counters {
  bytes: number;
  inodes: number;
  limitBytes: number;
  limitInodes: number;
  hasSoftLimit: boolean;
}

export interface QuotaState {
  counting: boolean;
  enforcing: boolean;
  /** The errno with which the kernel declined to say, or 0. */
  errno: number;
}

export interface Directory {
  device: number;
  /** These two survive a remount. Where `inode` is empty, `filesystem` names only a type, such as NFS. */
  filesystem: string;
  inode: string;
  projectId: number;
  inherits: boolean;
  /** Present while the tree's project IDs are incomplete. */
  mark?: string;
}

export interface ProjectFacts extends Directory {
  quota: QuotaState;
  /** Both are looked up only for a counted project. The parent's is absent at the root of a mount. */
  parentProjectId?: number;
  /** Absent without the privilege to read them. */
  counters?: Counters;
}

export interface LimitWarning {
  device: number;
  projectId: number;
  resource: "bytes" | "inodes";
}

interface QuotaAddon {
  quotaState(root: Handle): Promise<QuotaState>;
  /** The root must be a directory. */
  projectFacts(root: Handle): Promise<ProjectFacts>;
  /** Opens a directory as `openRoot` does, and has closed it again when it answers. */
  projectFactsAt(trustedPrefix: string, names: string[]): Promise<ProjectFacts>;
  /** Gives the errno for a path that is no readable directory. */
  describeDirectories(paths: (string | Buffer)[]): Promise<(Directory | number)[]>;
  readCounters(root: Handle, projectIds: number[]): Promise<Counters[]>;
  setLimits(root: Handle, projectId: number, bytes: number, inodes: number): Promise<void>;
  setProjectMark(root: Handle, mark: string | undefined): Promise<void>;
  clearRootProject(root: Handle): Promise<void>;
  tryLockFile(fd: number): boolean;
  unlockFile(fd: number): void;
  openLimitWarnings(): number;
  drainLimitWarnings(fd: number): LimitWarning[];
}

export const quotaAddon = (): QuotaAddon => loadAddon<QuotaAddon>();
