#pragma once

#include "ops/write/outcomes.h"
#include "ops/write/write_gate.h"

namespace ops {

// Two steps, since the caller decides between them whether the root has earned its new state.
void prepareBelowRoot(walk::Tree& tree, const DesiredState& desired, Problems& problems, WriteGate& gate);
void prepareRoot(walk::Tree& tree, const DesiredState& ofTree, Problems& problems, WriteGate& gate);
// Gives the root its new group and takes that back, to learn without a walk whether the storage refuses or
// ignores such a change. A root that is to keep its group is not touched.
void probeGroup(walk::Tree& tree, const DesiredState& ofTree, WriteGate& gate);

}  // namespace ops
