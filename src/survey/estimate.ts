// How long kubelet's walk of a volume would take, from a sample that only read.
//
// On one thread, kubelet lists each directory, and for each entry calls lstat, lchown and chmod by its full path,
// whether it is right or not (pkg/volume/volume_linux.go). `npm run bench -- survey` holds this against the real time.
import type { Sample } from "../native/peek.ts";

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
  return Math.max(listing + statting, disk ? coldSeconds(sample, disk) : 0) + writing;
}

/** The least that reading takes with nothing cached. The sample may have met a cache that the workload had warmed. */
function coldSeconds({ entries, directoriesWithBlocks }: Sample, { fsType, readSeconds }: Disk): number {
  const inodeReads = entries / model.entriesPerDiskRead[fsType === "ext4" ? "ext4" : "other"];
  return (directoriesWithBlocks + inodeReads) * readSeconds;
}
