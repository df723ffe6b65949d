// Answers for a whole XFS filesystem from its inodes alone, read in disk order: a third of a walk's device
// reads, and no directory. A scan knows no names, so it never writes or reports an entry. It gives the answer
// that a walk would, or gives up at the first inode that needs one.
//
// The caller vouches that the tree is all of its filesystem, with no mount below it and no mapped IDs.
#pragma once

#include "ops/desired.h"
#include "ops/usage.h"

namespace ops {

struct ScanState {
  // The kernel memory that all the scans of this process may hold at once. With none, there is no scan.
  uint64_t memoryBytes = 0;
  // Names below the root, so far. They join the tree's counters only if no walk has to follow.
  std::atomic<uint64_t> names = 0;
  // An inode has a wrong group or owner, and the walk has yet to reach it.
  std::atomic<bool> metMismatch = false;
};

// Whether a walk can be spared: all below the root is as desired, or the tree was told to stop.
bool scanFindsNoWork(walk::Tree& tree, const DesiredState& desired, ScanState& state);

// What `measure` would return, or nothing if that is needed.
std::optional<Usage> measureByScan(walk::Tree& tree, ScanState& state);

}  // namespace ops
