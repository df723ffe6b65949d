import type { WalkOptions } from "../request/options.ts";
import type { Root } from "../tree/root.ts";
import type { Reading } from "./statfs.ts";

type Figure = { bytes: number; inodes: number };

export async function readQuotaUsage(_root: Root, _options: WalkOptions): Promise<Reading> {
  return { unavailable: "this build does not read project quotas" };
}

export function explainDifference(quota: Figure, walk: Figure): string {
  return `The quota counts ${quota.bytes - walk.bytes} bytes more than the walk.`;
}
