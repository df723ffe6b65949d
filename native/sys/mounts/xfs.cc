#include "sys/mounts/xfs.h"

#include <sys/ioctl.h>

#include <algorithm>

#include "sys/thread.h"

namespace sys::xfs {
namespace {

constexpr unsigned long kGeometryV1 = _IOR('X', 100, Geometry);
constexpr unsigned long kBulkstat = _IOR('X', 127, Request);
constexpr unsigned long kInumbers = _IOR('X', 128, Request);

template <typename AnyBatch>
int read(int fd, unsigned long call, uint32_t group, uint64_t firstIno, uint32_t count, AnyBatch& out) {
  constexpr uint32_t kOnlyThisGroup = 1;  // XFS_BULK_IREQ_AGNO
  out.request = {firstIno, kOnlyThisGroup, std::min(count, AnyBatch::kCapacity), 0, group, {}};
  return errorOf([&] { return ioctl(fd, call, &out); });
}

}  // namespace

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

int readInode(int fd, uint64_t firstIno, OneInode& out) {
  out.request = {firstIno, 0, 1, 0, 0, {}};
  return errorOf([&] { return ioctl(fd, kBulkstat, &out); });
}

}  // namespace sys::xfs
