// A model of kubelet's pkg/volume/volume_linux.go, which works on a real tree and shares no code with volready.
import { chmodSync, lchownSync, lstatSync, readdirSync, type Stats } from "node:fs";
import { join } from "node:path";

export interface PodSpec {
  user: number;
  fsGroup?: number;
  policy?: "Always" | "OnRootMismatch";
  readOnly?: boolean;
  hostUsers?: boolean;
}

/** Every entry by its relative path, children first. The root is ".". */
export function listTree(root: string, path = "."): Map<string, Stats> {
  const stats = lstatSync(join(root, path));
  const names = stats.isDirectory() ? readdirSync(join(root, path)).sort() : [];
  return new Map([...names.flatMap((name) => [...listTree(root, join(path, name))]), [path, stats]]);
}

/** Returns the entries that it failed to change, which kubelet only logs; or nothing, if it did not walk. */
export function setUpAsKubelet(root: string, { fsGroup, policy }: PodSpec): string[] | undefined {
  const { gid, mode } = lstatSync(root);
  if (policy === "OnRootMismatch" && gid === fsGroup && (mode & 0o2770) === 0o2770) return undefined;
  const failed: string[] = [];
  for (const [path, stats] of listTree(root)) {
    try {
      lchownSync(join(root, path), -1, fsGroup);
      if (!stats.isSymbolicLink())
        chmodSync(join(root, path), stats.mode | (stats.isDirectory() ? 0o2770 : 0o660));
    } catch {
      failed.push(path);
    }
  }
  return failed;
}

/** The rwx bits that the kernel applies to a pod's process, whose own group has its user's number. */
export function accessTo({ uid, gid, mode }: Stats, { user, fsGroup }: PodSpec): number {
  if (uid === user) return (mode >> 6) & 7;
  return gid === user || gid === fsGroup ? (mode >> 3) & 7 : mode & 7;
}
