// Serving a tree to another group and user with no walk. Each call may block, and throws sys::Error.
#pragma once

#include <string>
#include <vector>

#include "sys/mounts/idmap.h"

namespace ops {

// Replaces the mount at `path`, whose root is `rootFd`, by one that swaps the IDs. Returns the new root,
// open. After an error the old mount is in place.
sys::Fd replaceWithMappedMount(int rootFd, const std::string& path, sys::IdSwap users, sys::IdSwap groups);

// Throws what this process lacks to do that on any filesystem. Changes nothing.
void probeMapping();

// The owners of a few hundred entries below the root, spread over its directories.
std::vector<uint32_t> sampleOwners(int rootFd);

}  // namespace ops
