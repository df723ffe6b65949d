// Reads trees back with find, getfattr and du, which share no code with volready.
import { spawnSync } from "node:child_process";
import { run, runBytes } from "./run.ts";

export interface Entry {
  /** As find's %y: d, f, l, p, s, c or b. */
  type: string;
  uid: number;
  gid: number;
  mode: number;
  inode: string;
  mtime: string;
  ctime: string;
  /** As stored, with any trailing NUL. */
  label?: string;
}

/** By relative path, one character for each byte of it (latin1). The root is ".". */
export type Snapshot = Map<string, Entry>;

/** One extended attribute of every entry that has it, keyed as a snapshot is. */
export function xattrsOf(root: string, name: string): Map<string, string> {
  const script = 'cd "$0" && find . -print0 | xargs -0 getfattr -h -d -e hex -m "^$1\\$" --absolute-names --';
  const values = new Map<string, string>();
  const dump = runBytes("sh", "-c", script, root, name).toString("latin1");
  for (const [, path = "", hex = ""] of dump.matchAll(/# file: (?:\.\/)?([^\n]*)\n[^=\n]+=0x([0-9a-f]*)/g)) {
    const plain = path.replace(/\\([0-7]{3})/g, (_, octal) => String.fromCharCode(Number.parseInt(octal, 8)));
    values.set(plain, Buffer.from(hex, "hex").toString("latin1"));
  }
  return values;
}

export function snapshot(root: string): Snapshot {
  const labels = xattrsOf(root, "security.selinux");
  const listing = runBytes("find", root, "-printf", "%y %U %G %m %i %T@ %C@ %P\\0").toString("latin1");
  const entries: Snapshot = new Map();
  for (const line of listing.split("\0").slice(0, -1)) {
    const [type = "", uid, gid, mode = "", inode = "", mtime = "", ctime = "", ...name] = line.split(" ");
    const path = name.join(" ") || ".";
    entries.set(path, {
      type,
      uid: Number(uid),
      gid: Number(gid),
      mode: Number.parseInt(mode, 8),
      inode,
      mtime,
      ctime,
      label: labels.get(path),
    });
  }
  return entries;
}

/** The paths that differ in any way, their ctime included. */
export const touchedBetween = (before: Snapshot, after: Snapshot): string[] =>
  [...new Set([...before.keys(), ...after.keys()])]
    .filter((path) => JSON.stringify(before.get(path)) !== JSON.stringify(after.get(path)))
    .sort();

export function xattrOf(path: string, name: string): string | undefined {
  const read = spawnSync("getfattr", ["-h", "--only-values", "--absolute-names", "-n", name, path]);
  if (read.status === 0) return read.stdout.toString("latin1");
  if (/No such attribute|not supported/.test(`${read.stderr}`)) return undefined;
  throw new Error(`getfattr ${path}: ${read.error ?? read.stderr}`);
}

export const labelOf = (path: string): string | undefined => xattrOf(path, "security.selinux");
export const markOf = (path: string): string | undefined => xattrOf(path, "trusted.volready.pending");

/** The first few entries that lack the group or kubelet's mode bits. Works at any depth and size. */
export function notPreparedFor(root: string, group: number): string[] {
  const wrong = `! -gid ${group} -o -type d ! -perm -2770 -o ! -type d ! -type l ! -perm -660`;
  return run("find", root, "(", ...wrong.split(" "), ")", "-printf", "%f\\n")
    .split("\n")
    .slice(0, -1)
    .slice(0, 20);
}

export function du(root: string): { bytes: number; inodes: number } {
  return {
    bytes: Number.parseInt(run("du", "-sxB1", root), 10),
    inodes: Number.parseInt(run("du", "-sx", "--inodes", root), 10),
  };
}
