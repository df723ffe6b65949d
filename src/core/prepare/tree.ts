// All that carrying out a plan does to a tree. `disk.ts` does it to a real one, and the simulation in memory.
import type { StateOrder, Walk, WalkReport } from "../../platform/native/engine.ts";
import type { WalkOptions } from "../../platform/schema/options.ts";
import type { IdMapping, PrepareResult } from "../../platform/schema/results.ts";
import { explanationOf } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import type { DesiredState } from "./desired.ts";
import type { Mark } from "./mark-format.ts";
import type { Decisions, Observed, PodStart, View } from "./model.ts";
import type { Served } from "./served.ts";

export interface WalkHooks extends WalkOptions {
  /** The walk's first write waits for this. False stops the walk. */
  beforeWrite?: () => Promise<boolean>;
  onStart?: (walk: Pick<Walk, "counters" | "becomeSweep">) => void;
}

/** Neither the root nor the state directory could take the mark, although the tree is not read-only. */
export class NoPlaceForMark extends Error {
  constructor(stateDir: string, cause: unknown) {
    super(
      `neither the root nor the state directory ${quote(stateDir)} can hold the mark (${explanationOf(cause)})`,
      { cause },
    );
  }
}

/** An open tree. It keeps its mount busy until it is closed. */
export interface Tree {
  readonly path: string;
  /** The same for every mount that shows this root. */
  readonly key: string;
  readonly device: string;
  /** For the advice that goes with a failure. */
  readonly mount: { fsType: string; superOptions: string[] };
  readonly isLocked: boolean;
  /** What other nodes have done to the tree, or may have done unseen. */
  readonly warnings: string[];

  /** Whether either tree holds the other. */
  overlaps(other: Tree): boolean;
  /** Refuses a system directory. */
  observe(desired: DesiredState, start?: PodStart): Promise<Observed>;
  refuseOtherWriters(): void;
  /** Refuses a walk that the kernel is sure to refuse. */
  refuseWithoutPrivilege(decisions: Decisions, desired: DesiredState): void;
  /** Holds the tree against other writers until it is closed or its mount is replaced. */
  lock(): Promise<void>;
  absentPaths(paths: string[]): Promise<Buffer[]>;
  /** The user who owns nearly all of a sample, in which root's entries and those of `except` do not count. */
  usualOwner(except?: number): Promise<number | null>;
  /** How many milliseconds the storage's clock is ahead of this node's. */
  clockSkew(): Promise<number>;

  walk(order: StateOrder, desired: DesiredState, hooks: WalkHooks): Promise<WalkReport>;
  /** See `MarkStore.write`. */
  writeMark(mark: Mark, followsWrites: boolean): Promise<PrepareResult["mark"]>;
  /** Whether another node has been setting other IDs. The last call before the mark is cleared is `final`. */
  isContested(final: boolean): Promise<boolean>;
  writeLastMapping(mapping: IdMapping | undefined): Promise<void>;
  writeServed(served: Served): Promise<void>;
  dropSetgid(): Promise<void>;
  addModeBits(bits: number): Promise<void>;

  /** After an error, both leave the mount as it was, unless the error's `syscall` is `remount`. */
  map(mapping: IdMapping): Promise<void>;
  remount(context: string | undefined, view: View, subPaths?: string[]): Promise<void>;
  close(): Promise<void>;
}
