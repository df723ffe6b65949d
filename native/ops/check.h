#pragma once

#include "ops/write/outcomes.h"

namespace ops {

struct Difference {
  std::string path;
  Ownership have;
  Ownership want;
  std::optional<std::string> wrongLabel;  // Empty where the entry has none.
};

struct Differences : walk::CountedList<Difference> {
  // Inodes, each of which may count in several.
  std::atomic<uint64_t> inOwner = 0;
  std::atomic<uint64_t> inGroup = 0;
  std::atomic<uint64_t> inMode = 0;
  std::atomic<uint64_t> inLabel = 0;
};

// Lists the inodes that differ from the desired state, the root included. Writes nothing.
void check(walk::Tree& tree, const DesiredState& desired, bool rootOnly, Problems& problems,
           Differences& differences);

}  // namespace ops
