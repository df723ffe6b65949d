// Paths as text. Nothing here touches a filesystem.

/** `..` stays: only the kernel knows where it leads after a symlink. */
export function namesOf(path: string): string[] {
  return path.split("/").filter((name) => name !== "" && name !== ".");
}

export function absolutePath(path: string): string {
  return `/${namesOf(path.startsWith("/") ? path : `${process.cwd()}/${path}`).join("/")}`;
}

export function isAtOrBelow(path: string, directory: string): boolean {
  return directory === "/" || path === directory || path.startsWith(`${directory}/`);
}

/** Moves a path that is at or below `from` to the same place below `to`. */
export function rebase(path: string, from: string, to: string): string {
  return `/${namesOf(`${to}/${path.slice(from.length)}`).join("/")}`;
}

/** Whether `name` fits a glob whose only wildcard is `*`. Linear, where a regular expression could backtrack. */
export function matchesName(glob: string, name: string): boolean {
  if (glob === "*") return true;
  const [first = "", ...middle] = glob.split("*");
  const last = middle.pop();
  if (last === undefined) return name === first;
  if (!name.startsWith(first)) return false;
  let at = first.length;
  for (const piece of middle) {
    const found = name.indexOf(piece, at);
    if (found < 0) return false;
    at = found + piece.length;
  }
  return name.length - last.length >= at && name.endsWith(last);
}

/** Splits a pattern before its first name with a wildcard. */
export function splitPattern(pattern: string): { fixedPrefix: string; globs: string[] } {
  const names = namesOf(pattern);
  const firstGlob = names.findIndex((name) => name.includes("*"));
  const fixed = firstGlob < 0 ? names.length : firstGlob;
  return { fixedPrefix: `/${names.slice(0, fixed).join("/")}`, globs: names.slice(fixed) };
}

/** Paths that come from mountinfo hold one byte to a character. */
export const bytesOf = (path: string): Buffer => Buffer.from(path, "latin1");

export const defaultKubeletDir = "/var/lib/kubelet";

/** The pod and the volume that a path in kubelet's layout belongs to. */
export function kubeletNames(path: string): { podUid?: string; volumeName?: string } {
  const match = /\/pods\/([^/]+)\/volumes\/[^/]+\/([^/]+)(?:\/mount)?$/.exec(path);
  return { podUid: match?.[1], volumeName: match?.[2] };
}

/** The end of a path at which kubelet has a driver mount a pod's volume. It is the same however the path begins. */
export const podMountOf = (path: string): string | undefined =>
  /\/(pods\/[^/]+\/volumes\/kubernetes\.io~csi\/[^/]+\/mount)\/?$/.exec(path)?.[1];
