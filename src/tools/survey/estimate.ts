// How long kubelet's walk of a volume would take, and volready's walk or scan, from a sample that only read.
//
// On one thread, kubelet lists each directory, and for each entry calls lstat, lchown and chmod by its full path,
// whether it is right or not (pkg/volume/volume_linux.go). `npm run bench -- survey` holds this against the real time.
import type { Sample } from "../../platform/native/peek.ts";
import type { Root } from "../../platform/tree/root.ts";

const model = {
  /**
   * The processor's work for one entry, in stats of a cached inode: three path walks and two journalled writes.
   * XFS and ext4 take 8 to 21, by the processor and the tree. This is within a factor of two of both.
   */
  cachedStatsPerEntry: 14,
  /** Both writes go to the server. So does about every other lstat, as the attributes from the listing expire. */
  roundTripsPerEntry: 2.5,
  /** XFS reads inodes 32 at a time, and ext4 reads further ahead. */
  entriesPerDiskRead: { ext4: 128, other: 32 },
};

export interface Disk {
  fsType: string;
  /** The mean time of a read. */
  readSeconds: number;
}

/** `disk` is given where a pod's start mounts the filesystem afresh, and so finds nothing cached. */
export function kubeletSeconds(sample: Sample, disk?: Disk): number {
  const { entries, cachedStatSeconds, freshStatSeconds } = sample;
  const listing = (sample.listSeconds / Math.max(sample.listed, 1)) * entries;
  // A directory's own stat is a part of its listing.
  const statting = (sample.statSeconds / Math.max(sample.statted, 1)) * (entries - sample.directories);
  const roundTrip = Math.max(freshStatSeconds - cachedStatSeconds, 0);
  const writing =
    entries * (model.cachedStatsPerEntry * cachedStatSeconds + model.roundTripsPerEntry * roundTrip);
  return Math.max(listing + statting, disk ? coldReads(sample, disk) * disk.readSeconds : 0) + writing;
}

/** The fewest reads that a walk takes with nothing cached. The sample may have met a cache that the workload had warmed. */
function coldReads({ entries, directoriesWithBlocks }: Sample, { fsType }: Disk): number {
  return directoriesWithBlocks + entries / model.entriesPerDiskRead[fsType === "ext4" ? "ext4" : "other"];
}

/** volready is bound by the disk, whose caps a survey cannot see. These are those of the commonest cloud disk. */
const usualDisk = { readsPerSecond: 3000, bytesPerSecond: 125e6 };
const scannedInodesPerSecond: Record<string, number> = {
  /** Inodes of 256 bytes, in long reads. */
  ext4: usualDisk.bytesPerSecond / 256,
  /** One read for each chunk of 64 inodes. */
  xfs: usualDisk.readsPerSecond * 64,
};

/** volready starts up to 128 threads, but a server seldom answers as many calls at once. */
const callsAtOnce = 16;

/** How long volready's walk would hold a restart up. It waits for the storage in parallel, and writes next to nothing. */
export function walkSeconds(sample: Sample, disk?: Disk): number {
  const processor = 2 * sample.entries * sample.cachedStatSeconds;
  const reading = disk ? coldReads(sample, disk) / usualDisk.readsPerSecond : 0;
  const kubelet = kubeletSeconds(sample, disk);
  return Math.min(Math.max(processor, reading, kubelet / callsAtOnce), kubelet);
}

/** How long volready's inode scan would hold a restart up, or nothing where it would have to walk. */
export function scanSeconds(
  { mount, isWholeFilesystem, hasMountsBelow }: Root,
  inodes: number,
): number | undefined {
  const rate = scannedInodesPerSecond[mount.fsType];
  return rate && isWholeFilesystem && !hasMountsBelow ? Number((inodes / rate).toPrecision(2)) : undefined;
}
