#pragma once

#include "ops/outcomes.h"

namespace ops {

struct Difference {
  std::string path;
  Ownership have;
  Ownership want;
  std::optional<std::string> wrongLabel;  // Empty where the entry has none.
};

// Lists the inodes that differ from the desired state, the root included. Writes nothing.
void check(walk::Tree& tree, const DesiredState& desired, bool rootOnly, Problems& problems,
           walk::CountedList<Difference>& differences);

}  // namespace ops
