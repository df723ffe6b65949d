// Mends all the directories of an XFS with the fewest reads. To open a directory, or even to pin it by its
// handle, makes the kernel read its entries. So each is pinned by its name in its parent instead. One that
// has two links has no subdirectory, and is never opened.
#pragma once

#include "ops/scan/mender.h"

namespace ops {

// Called on many threads at once, before a directory's inode is read. It may throw a Doubt.
using BeforeDirectory = std::function<void(uint64_t ino, unsigned lane)>;

// Returns how many directories there are below the root. Throws a Doubt if one could not be mended, or if one
// gained or lost a name meanwhile: its new entries may have the old group, and the scan may have passed them.
uint64_t mendDirectories(walk::Tree& tree, Mender& mender, const BeforeDirectory& before);

}  // namespace ops
