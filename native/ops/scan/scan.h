// Does a walk's work on a whole XFS or ext4 filesystem from its inodes, read in disk order. That takes a few
// long reads where a walk takes many short ones, and lists no directory.
//
// A scan knows no names. So it either gives the result that the walk would, or gives up and says why, and the
// caller then walks. What it has mended by then stays mended. On ext4 it leaves the tree set up to read ahead
// of that walk.
#pragma once

#include "ops/usage.h"
#include "ops/write/outcomes.h"
#include "ops/write/write_gate.h"
#include "sys/scan/source.h"

namespace ops {

struct ScanState {
  // Without it, there is no scan.
  std::optional<sys::ScannedMount> mount;
  // Names below the root, so far. They join the tree's counters only if no walk has to follow.
  std::atomic<uint64_t> names = 0;
  bool wasScanned = false;
  // One of the reasons in src/platform/schema/scan.ts.
  const char* whyNot = nullptr;
};

// These two return whether the walk can be spared, as it also can once the tree is told to stop.
bool prepareByScan(walk::Tree& tree, const DesiredState& desired, Problems& problems, WriteGate& gate,
                   ScanState& state);
bool scanFindsNoDifference(walk::Tree& tree, const DesiredState& desired, ScanState& state);

// What `measure` would return, or nothing if that is needed.
std::optional<Usage> measureByScan(walk::Tree& tree, ScanState& state);

// Tries each call that a scan makes on the root alone, and sets `whyNot` if one fails. It writes nothing.
void probeScan(walk::Tree& tree, ScanState& state);

}  // namespace ops
