// Mends an inode that a scan has found: pins it by its file handle, reads it again through the kernel, and
// hands it to the walk's own writer. Whatever would have to be reported under a name is left to the walk.
#pragma once

#include "ops/write/writer.h"
#include "sys/scan/source.h"

namespace ops {

// Throws a Doubt, unless the inode has been deleted since it was read.
sys::Fd pinScanned(sys::InodeSource& source, int rootFd, const sys::ScannedInode& inode);

class Mender {
 public:
  Mender(walk::Tree& tree, sys::InodeSource& source, const DesiredState& desired, Problems& problems,
         WriteGate& gate);

  // Both are called on many threads at once, and throw a Doubt where the walk must take over, or would be
  // faster.
  void mend(const sys::ScannedInode& inode, unsigned lane);
  void mendPinned(const sys::Fd& pinned, const sys::Stat& stat, unsigned lane);

 private:
  void payForPathOf(const sys::Fd& directory);
  [[nodiscard]] bool mayHaveNewEntries(const sys::Fd& directory) const;

  walk::Tree& tree_;
  sys::InodeSource& source_;
  const DesiredState& desired_;
  uint64_t startedNs_;
  std::atomic<int64_t> listedBytesLeft_;

  // The writer reports to a tree of its own, so that a failure ends the scan but not the job.
  sys::Stop ownStop_;
  walk::Counters ownCounters_;
  walk::Tree ownTree_;
  Inspector inspector_;
  Writer writer_;
};

}  // namespace ops
