import { rebase } from "../tree/paths.ts";
import type { Root } from "../tree/root.ts";

/** Paths that come from mountinfo hold one byte to a character. */
export const bytesOf = (path: string): Buffer => Buffer.from(path, "latin1");

/** The root's path from the top of its own filesystem: the same through every bind mount. */
export function pathInFilesystem(root: Root): string {
  return rebase(root.facts.realPath.toString("latin1"), root.mount.mountPoint, root.mount.root);
}

/** The pod and the volume that a path in kubelet's layout belongs to. */
export function kubeletNames(path: string): { podUid?: string; volumeName?: string } {
  const match = /\/pods\/([^/]+)\/volumes\/[^/]+\/([^/]+)(?:\/mount)?$/.exec(path);
  return { podUid: match?.[1], volumeName: match?.[2] };
}
