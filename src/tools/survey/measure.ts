// All that the survey does on a volume itself. It only reads.
import { readFile } from "node:fs/promises";
import { addedModeBits } from "../../core/prepare/desired.ts";
import { type EntryClass, peekAddon, type RiskKind } from "../../platform/native/peek.ts";
import { Opener } from "../../platform/tree/opener.ts";
import type { Root } from "../../platform/tree/root.ts";
import { escapeName } from "../../platform/util/escape.ts";
import { type Disk, kubeletSeconds, scanSeconds, walkSeconds } from "./estimate.ts";
import { type FileLabels, fileLabelsOf } from "./label.ts";

interface Risk {
  kind: RiskKind;
  /** Relative to the volume. */
  path: string;
}

export interface Measurement {
  filesystem: string;
  inodes: number;
  /** Whether only a part was read, so that `inodes` is not a count and `risks` may lack some. */
  estimated: boolean;
  kubeletSeconds: number;
  /** volready's time for a restart by a walk, and by a scan of the filesystem's inodes where it can make one. */
  walkSeconds: number;
  scanSeconds?: number;
  /** The first few of each kind. */
  risks: Risk[];
  riskCounts: Partial<Record<RiskKind, number>>;
  /** The entries that were read. The first class is the root alone. */
  classes: EntryClass[];
  unreadable: number;
  readOnly: boolean;
  /** The root's group, if the root has kubelet's mode. */
  preparedFor?: number;
  /** Absent where the mount has no SELinux label on each file, so that no runtime relabels it. */
  labels?: FileLabels;
}

/** Their `statfs` counts the inodes in use. */
const countsInodes = new Set(["xfs", "ext2", "ext3", "ext4", "f2fs", "tmpfs"]);

/** From the kernel's statistics of the device (Documentation/block/stat.rst), so the device itself is left alone. */
async function diskOf({ mount }: Root): Promise<Disk | undefined> {
  const text = await readFile(`/sys/dev/block/${mount.device}/stat`, "utf8").catch(() => "");
  const [reads, , , milliseconds = 0] = text.trim().split(/\s+/).map(Number);
  return reads ? { fsType: mount.fsType, readSeconds: milliseconds / 1000 / reads } : undefined;
}

async function measureRoot(root: Root, seconds: number): Promise<Measurement> {
  const { facts, mount, isWholeFilesystem } = root;
  const sample = await peekAddon().sampleTree(root.handle, seconds);

  const inUse = facts.statfs.inodes - facts.statfs.freeInodes;
  if (!sample.complete && isWholeFilesystem && countsInodes.has(mount.fsType) && inUse > 0) {
    const times = inUse / sample.entries;
    for (const total of ["entries", "directories", "directoriesWithBlocks"] as const) sample[total] *= times;
  }
  const disk = isWholeFilesystem ? await diskOf(root) : undefined;
  const kinds = (Object.keys(sample.risks) as RiskKind[]).filter((kind) => sample.risks[kind].count > 0);
  const { directoryBits } = addedModeBits.kubelet;
  return {
    filesystem: escapeName(mount.fsType),
    inodes: Math.round(sample.entries),
    estimated: !sample.complete || sample.unreadable > 0,
    kubeletSeconds: Number(kubeletSeconds(sample, disk).toPrecision(3)),
    walkSeconds: Number(walkSeconds(sample, disk).toPrecision(2)),
    scanSeconds: scanSeconds(root, sample.entries),
    risks: kinds.flatMap((kind) =>
      sample.risks[kind].paths
        .map(escapeName)
        .sort()
        .map((path) => ({ kind, path })),
    ),
    riskCounts: Object.fromEntries(kinds.map((kind) => [kind, sample.risks[kind].count])),
    classes: [
      { uid: facts.uid, gid: facts.gid, mode: facts.mode & 0o777, isDirectory: true, count: 1, example: "." },
      ...sample.classes.map((each) => ({ ...each, example: escapeName(each.example) })),
    ],
    unreadable: sample.unreadable,
    readOnly: facts.readOnly,
    preparedFor: (facts.mode & directoryBits) === directoryBits ? facts.gid : undefined,
    labels: fileLabelsOf(root, sample),
  };
}

/** Throws a `Refusal`. On a hung mount it never ends, so it is run in a process of its own. */
export function measure(path: string, seconds: number): Promise<Measurement> {
  const opener = new Opener({ patienceMs: Number.POSITIVE_INFINITY });
  return opener.withRoot(path, {}, (root) => measureRoot(root, seconds));
}
