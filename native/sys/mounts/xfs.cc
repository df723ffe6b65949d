#include "sys/mounts/xfs.h"

#include <sys/ioctl.h>

#include <algorithm>

#include "sys/thread.h"

namespace sys::xfs {
namespace {

constexpr unsigned long kGeometryV1 = _IOR('X', 100, Geometry);
constexpr unsigned long kBulkstat = _IOR('X', 127, Request);
constexpr unsigned long kInumbers = _IOR('X', 128, Request);

uint64_t nanoseconds(int64_t seconds, uint32_t fraction) {
  return static_cast<uint64_t>(seconds) * std::nano::den + fraction;
}

template <typename AnyBatch>
int read(int fd, unsigned long call, uint32_t group, uint64_t firstIno, uint32_t count, AnyBatch& out) {
  constexpr uint32_t kOnlyThisGroup = 1;  // XFS_BULK_IREQ_AGNO
  out.request = {firstIno, kOnlyThisGroup, std::min(count, AnyBatch::kCapacity), 0, group, {}};
  return errorOf([&] { return ioctl(fd, call, &out); });
}

}  // namespace

Stat Inode::stat() const {
  Stat out;
  out.id.ino = ino;
  out.blocks = blocks * (blockSize / S_BLKSIZE);
  out.size = size;
  out.changedNs = nanoseconds(changed, changedNs);
  out.modifiedNs = nanoseconds(modified, modifiedNs);
  out.bornNs = nanoseconds(born, bornNs);
  out.mode = mode;
  out.uid = uid;
  out.gid = gid;
  out.links = links;
  return out;
}

int readGeometry(int fd, Geometry& out) {
  return errorOf([&] { return ioctl(fd, kGeometryV1, &out); });
}

int countInodes(int fd, uint64_t& out) {
  // struct xfs_fsop_counts
  struct Counts {
    uint64_t freeBlocks, freeRealtimeExtents, freeInodes, inodes;
  } counts{};
  const int error = errorOf([&] { return ioctl(fd, _IOR('X', 113, Counts), &counts); });
  // Both are the sums of per-CPU counters, read in passing, and may be a little off.
  out = counts.inodes - std::min(counts.freeInodes, counts.inodes);
  return error;
}

int readChunks(int fd, uint32_t allocationGroup, uint64_t firstIno, Chunks& out) {
  return read(fd, kInumbers, allocationGroup, firstIno, Chunks::kCapacity, out);
}

int readInodes(int fd, uint32_t allocationGroup, uint64_t firstIno, uint32_t count, Inodes& out) {
  return read(fd, kBulkstat, allocationGroup, firstIno, count, out);
}

}  // namespace sys::xfs
