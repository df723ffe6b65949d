// XFS gives out its inodes itself, through the bulkstat call.
#pragma once

#include <memory>

#include "sys/scan/source.h"

namespace sys {

// `rootFd` must stay open. Throws a Doubt.
std::unique_ptr<InodeSource> openXfsSource(int rootFd, uint64_t device, const ScannedMount& mount);

}  // namespace sys
