#pragma once

#include "walk/tree.h"

namespace ops {

struct Usage {
  uint64_t bytes = 0;
  uint64_t inodes = 0;
};

// Counts as `du -x` does: allocated blocks, the root included, each inode once.
// Subvolumes are left out, and listed with the mounts.
Usage measure(walk::Tree& tree);

}  // namespace ops
