// XFS gives out its inodes itself, through the bulkstat call.
#pragma once

#include <memory>

#include "sys/scan/source.h"
#include "sys/stop.h"

namespace sys {

class XfsSource : public InodeSource {
 public:
  // Whether the inodes seem to be in memory already. It reads a sample of them.
  virtual bool isCached() = 0;
  // As `readNext`, for the part that holds this inode. It appends nothing if another call has had that part,
  // but still returns only once the part has been read.
  virtual void readAround(uint64_t ino, std::vector<ScannedInode>& out) = 0;
};

// It need not give the inodes that are made after its first read, nor any after a stop. Throws a Doubt.
std::unique_ptr<XfsSource> openXfsSource(int rootFd, uint64_t device, const ScannedMount& mount,
                                         const Stop& stop);

}  // namespace sys
