// The engine's part of the addon. Strings marked "bytes" hold one byte in each character (latin1).
import type { Pacing, PrepareRequest } from "../schema/request.ts";
import { loadAddon } from "./addon.ts";
import type { ScanFields, ScanReport } from "./scan.ts";

export type RootHandle = { readonly __brand: "RootHandle" };

export interface RootFacts {
  dev: bigint;
  ino: bigint;
  /** Zero where the filesystem keeps no birth time. */
  bornNs: bigint;
  mountId: number;
  mode: number;
  uid: number;
  gid: number;
  isDirectory: boolean;
  isMountRoot: boolean;
  readOnly: boolean;
  statfs: Record<"blockSize" | "blocks" | "freeBlocks" | "availableBlocks" | "inodes" | "freeInodes", number>;
  /** Bytes; empty where the filesystem has no lasting name. */
  filesystemId: string;
  realPath: Buffer;
  /** Bytes: the line of the root's own mount, if that is listed. */
  mountinfo?: string;
  /** Bytes: each path at which a mount shows this inode, the mount that shows most first. */
  spellings: string[];
  /** Whether some mount shows more above the root than its own does. */
  hasWiderMount: boolean;
  hasMountsBelow: boolean;
  label?: string;
  labelError?: string;
  mark?: string;
  markError?: string;
  lastMapping?: string;
  hasNamedAcl: boolean;
  /** Only on NFS: the mark that other nodes can see, and who set it. */
  sharedMark?: string;
  sharedMarkError?: string;
  sharedWriter?: string;
  /** The directories above, as far as any mount shows them. The parent is at level 1. */
  ancestors: (Identity & { levels: number })[];
  marksAbove: string[];
  /** Bytes: the directories, this one or above, that another writer has locked. */
  otherWriters: string[];
}

/** The pods whose own work a walk must leave alone: see `Pods` in native/ops/desired.h. */
export interface PodRule {
  /** An absent list stands for every owner. */
  users?: number[];
  usersAhead?: number[];
  /** In milliseconds since 1970. Absent until the first of them has started. */
  since?: number;
  /** For a walk that an earlier job left owing: whatever was made between these times stays as it is. */
  unseen?: { from: number; until: number };
  areRunning: boolean;
}

/** The user of one container. With no `uid` it may be root, and counts as every other owner. */
interface User {
  uid?: number;
  groups: number[];
}

export type Identity = Pick<RootFacts, "ino" | "bornNs" | "filesystemId">;

/** One walk, as the addon takes it. Each task is a function in native/addon/walk.cc. */
export type WalkOrder = StateOrder | UsageOrder;

interface AnyOrder extends Pacing, ScanFields {}

interface UsageOrder extends AnyOrder {
  task: "usage";
}

/** Brings a tree to a desired state, or compares it with one: see native/ops/desired.h. */
export interface StateOrder extends AnyOrder {
  task: "prepare-below" | "prepare-root" | "probe-group" | "check" | "check-root";
  owner?: number;
  replacesOwner?: number;
  group?: number;
  replacesGroup?: number;
  modes?: PrepareRequest["modes"] | "take-over";
  users?: User[];
  otherUsers?: User[];
  keptGroups?: number[];
  pods?: PodRule;
  label?: string;
  projectId?: number;
  replacesProjectId?: number;
  exclude?: string[];
  /** If given, only these entries below the root are visited, and `exclude` is ignored. */
  only?: Buffer[];
  guardLinks?: boolean;
  hasMountsBelow?: boolean;
  bestEffort?: boolean;
}

export interface RawFailure {
  path: Buffer;
  op: string;
  code: string;
}

export type RawOwnership = Record<"uid" | "gid" | "mode", number>;

export interface RawDifference {
  path: Buffer;
  have: RawOwnership;
  want: RawOwnership;
  wrongLabel?: Buffer;
}

/** `mismatched` entries had a wrong group, owner or label. They are counted only with `pods`. */
export type Counters = Record<"scanned" | "changed" | "failed" | "mismatched" | "threads", number>;

/** `scanned` leaves out the root. */
export interface WalkReport extends Counters, ScanReport {
  /** Entries that a rule for private entries or for pods left with less than kubelet would give them. */
  leftAlone: number;
  vanished: number;
  failures: RawFailure[];
  mounts: Buffer[];
  fatal?: RawFailure;
  droppedSetId: Buffer[];
  untaggable: number;
  foreign: number;
  labelsUnsupported: boolean;
  differing: number;
  /** Inodes, each of which may count in several. */
  differingBy: Record<"owner" | "group" | "mode" | "label", number>;
  differences: RawDifference[];
  bytes: number;
  inodes: number;
}

export interface Walk {
  report: Promise<WalkReport>;
  counters(): Counters;
  allowWrites(): void;
  /** From now on it yields to the workload, and leaves alone what the pods have changed since this time. */
  becomeSweep(since: number): void;
  stop(): void;
}

interface Engine {
  canonicalLabel(text: string | Buffer): string | undefined;
  findUser(name: string): Promise<number | undefined>;
  findGroup(name: string): Promise<number | undefined>;
  openRoot(trustedPrefix: string, names: string[]): Promise<{ handle: RootHandle; facts: RootFacts }>;
  inspectRoot(root: RootHandle): Promise<RootFacts>;
  lockRoot(root: RootHandle): Promise<RootFacts>;
  unlockRoot(root: RootHandle): Promise<void>;
  setMark(root: RootHandle, mark: string): Promise<void>;
  clearMark(root: RootHandle): Promise<void>;
  /** No text removes it. */
  setSharedMark(root: RootHandle, mark?: string): Promise<void>;
  /** Gives the writer that it replaced. */
  swapSharedWriter(root: RootHandle, writer?: string): Promise<string | undefined>;
  dropSetgid(root: RootHandle): Promise<void>;
  syncFilesystem(root: RootHandle): Promise<void>;
  closeRoot(root: RootHandle): Promise<void>;
  /** The first write waits until `onFirstWrite` has led to `allowWrites` or `stop`. */
  walks: Record<WalkOrder["task"], (root: RootHandle, order: WalkOrder, onFirstWrite: () => void) => Walk>;
}

export const engine = (): Engine => loadAddon<Engine>();
