import { loadAddon } from "./addon.ts";
import type { RootHandle as Handle, RootFacts } from "./engine.ts";

/** A limit of 0 is no limit. */
export interface Counters {
  bytes: number;
  inodes: number;
  limitBytes: number;
  limitInodes: number;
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
  /** Left by a volready that tagged the whole tree, or found that it could not. */
  ownerMark?: string;
}

export interface ProjectFacts extends Directory {
  quota: QuotaState;
  statfs: RootFacts["statfs"];
  realPath: string;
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

/** With `detached`, the root of a network mount is opened through a private clone of that mount. */
type DirectoryAt = [trustedPrefix: string | Buffer, names: (string | Buffer)[], detached?: boolean];

interface QuotaAddon {
  quotaState(root: Handle): Promise<QuotaState>;
  /** The root must be a directory. */
  projectFacts(root: Handle): Promise<ProjectFacts>;
  /** As `openRoot`, but for directories only, and without a look at the mount table. */
  openDirectory(...at: DirectoryAt): Promise<{ handle: Handle; facts: ProjectFacts }>;
  /** The same, but it has closed the directory again when it answers. */
  projectFactsAt(...at: DirectoryAt): Promise<ProjectFacts>;
  /**
   * For each path, a text that changes with its inode, its mount and its ctime. It is empty if the last change is
   * too recent for ctime to show the next. Only the kernel's cached attributes are read.
   */
  stampsOf(paths: string[]): Promise<string[]>;
  /** For each path, the names of the directories in it; none if it cannot be read. */
  subdirectoriesOf(paths: string[]): Promise<string[][]>;
  readCounters(root: Handle, projectIds: number[]): Promise<Counters[]>;
  setLimits(root: Handle, projectId: number, bytes: number, inodes: number): Promise<void>;
  setProjectMark(root: Handle, mark: string | undefined): Promise<void>;
  setOwnerMark(root: Handle, mark: string | undefined): Promise<void>;
  clearRootProject(root: Handle): Promise<void>;
  openLimitWarnings(): number;
  drainLimitWarnings(fd: number): LimitWarning[];
}

export const quotaAddon = (): QuotaAddon => loadAddon<QuotaAddon>();
