// The addon's calls that look below a root without walking all of it.
import { loadAddon } from "./addon.ts";
import type { RootHandle } from "./engine.ts";

export type RiskKind =
  "private-directory" | "private-file" | "private-to-root" | "immutable" | "outside-link" | "outside-symlink";

/** The entries that have one owner, group and mode. */
export interface EntryClass<Path = string> {
  uid: number;
  gid: number;
  mode: number;
  isDirectory: boolean;
  count: number;
  example: Path;
}

/** native/survey/sample.h describes the fields. */
export interface Sample {
  complete: boolean;
  entries: number;
  directories: number;
  directoriesWithBlocks: number;
  listed: number;
  listSeconds: number;
  statted: number;
  statSeconds: number;
  unreadable: number;
  cachedStatSeconds: number;
  freshStatSeconds: number;
  risks: Record<RiskKind, { count: number; paths: Buffer[] }>;
  classes: EntryClass<Buffer>[];
}

interface PeekAddon {
  sampleTree(root: RootHandle, seconds: number): Promise<Sample>;
  /** Those of the relative paths that lead to no entry. */
  absentPaths(root: RootHandle, paths: string[]): Promise<Buffer[]>;
}

export const peekAddon = (): PeekAddon => loadAddon<PeekAddon>();
