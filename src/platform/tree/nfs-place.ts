// Where a directory lies on an NFS server, in a form that can be compared between mounts.
//
// Version 4 counts paths from the server's pseudo-root (the export with fsid=0), so its path may be only the end
// of version 3's. Inode numbers are the same in both, but repeat between the server's filesystems.
import { namesOf } from "../util/paths.ts";
import type { Root } from "./root.ts";

export const nfsTypes = ["nfs", "nfs4"];

export interface NfsPlace {
  type: string;
  host: string;
  address?: string;
  /** Bytes. */
  names: string[];
  inode?: string;
}

/** The root's place, then that of each directory above it. None if it is not on NFS. */
export function nfsPlacesOf(root: Root): NfsPlace[] {
  const { fsType: type, source, superOptions } = root.mount;
  if (!nfsTypes.includes(type)) return [];
  const [host = "", ...names] = namesOf(`${source}/${root.pathInFilesystem}`);
  const address = superOptions.find((option) => option.startsWith("addr="))?.slice("addr=".length);
  const inSight = [{ levels: 0, ino: root.facts.ino }, ...root.facts.ancestors];
  return Array.from({ length: names.length + 1 }, (_, level) => ({
    type,
    host,
    address,
    names: names.slice(0, names.length - level),
    inode: inSight.find(({ levels }) => levels === level)?.ino.toString(),
  }));
}

export function mayBeSamePath(one: NfsPlace, other: NfsPlace): boolean {
  if (one.host !== other.host && (one.address === undefined || one.address !== other.address)) return false;
  const [long, short] = one.type === "nfs" ? [one.names, other.names] : [other.names, one.names];
  const hidden = one.type === other.type ? 0 : Math.max(0, long.length - short.length);
  return long.slice(hidden).join("/") === short.join("/");
}

export function isSamePlace(one: NfsPlace, other: NfsPlace): boolean {
  if (!mayBeSamePath(one, other)) return false;
  if (one.inode !== undefined && other.inode !== undefined) return one.inode === other.inode;
  // The pseudo-root's empty path is the end of every other.
  return (one.names.length === 0) === (other.names.length === 0);
}
