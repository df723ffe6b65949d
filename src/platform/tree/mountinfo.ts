// /proc/self/mountinfo. Its paths are bytes, held here one to a character (latin1).
import { readFileSync } from "node:fs";
import { isAtOrBelow } from "../util/paths.ts";

export interface Mount {
  id: number;
  parentId: number;
  /** `major:minor` of the filesystem. */
  device: string;
  /** The directory of the filesystem that this mount shows. */
  root: string;
  mountPoint: string;
  /** Those of this mount alone, such as `ro` and `nosuid`. */
  options?: string[];
  /** Whether it is an ID-mapped mount. */
  isMapped?: boolean;
  /** Whether it has a peer group, whose mounts pass new mounts to each other. */
  isShared?: boolean;
  /** Whether it receives mounts from another group, and sends none back there. It may be shared as well. */
  isSlave: boolean;
  fsType: string;
  source: string;
  superOptions: string[];
}

const unescapeField = (field: string): string =>
  field.replace(/\\([0-3][0-7]{2})/g, (_, octal: string) => String.fromCharCode(Number.parseInt(octal, 8)));

// A quoted value, such as an SELinux context, may hold commas.
const splitOptions = (field: string): string[] =>
  (field.match(/(?:"[^"]*"|[^,])+/g) ?? []).map(unescapeField);

function parseLine(line: string): Mount[] {
  const fields = line.split(" ");
  const separator = fields.indexOf("-", 6);
  const [id = "", parentId = "", device = "", root = "", mountPoint = "", ownOptions = ""] = fields;
  const [fsType = "", source = "", options] = fields.slice(separator + 1);
  if (separator < 0 || options === undefined || !/^\d+ \d+ /.test(line)) return [];
  const tags = fields.slice(6, separator);
  return [
    {
      id: Number(id),
      parentId: Number(parentId),
      device,
      root: unescapeField(root),
      mountPoint: unescapeField(mountPoint),
      options: ownOptions.split(","),
      isMapped: ownOptions.split(",").includes("idmapped"),
      isShared: tags.some((tag) => tag.startsWith("shared:")),
      isSlave: tags.some((tag) => tag.startsWith("master:")),
      fsType: unescapeField(fsType),
      source: unescapeField(source),
      superOptions: splitOptions(options),
    },
  ];
}

/** Skips lines that it cannot read. */
export function parseMountinfo(text: string): readonly Mount[] {
  return text.split("\n").flatMap(parseLine);
}

let last: { text: string; mounts: readonly Mount[] } | undefined;

/** Its cost grows with the node's mounts, unlike an open root's. The same mounts give the same array. */
export function readMounts(): readonly Mount[] {
  const text = readFileSync("/proc/self/mountinfo", "latin1");
  if (last?.text !== text) last = { text, mounts: parseMountinfo(text) };
  return last.mounts;
}

/** The label that a `context=` option forces on every file of the mount. */
export function contextOf(mount: Mount): string | undefined {
  const option = mount.superOptions.find((candidate) => candidate.startsWith("context="));
  return option?.slice("context=".length).replace(/^"(.*)"$/s, "$1");
}

/** The mount on which a path with no symlinks ends. Of several at one place, the last is on top. */
export function mountHolding(path: string, mounts: readonly Mount[] = readMounts()): Mount | undefined {
  const above = mounts.filter(({ mountPoint }) => isAtOrBelow(path, mountPoint));
  return above.sort((a, b) => a.mountPoint.length - b.mountPoint.length).at(-1);
}

/** The only ones that get a view. Others may accept a mapping and then fail, as CephFS does with an old server. */
export const blockFilesystems: ReadonlySet<string> = new Set(["xfs", "ext4", "btrfs"]);
