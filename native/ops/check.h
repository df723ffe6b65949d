#pragma once

#include "ops/outcomes.h"

namespace ops {

struct Difference {
  std::string path;
  Ownership have;
  Ownership want;
  std::optional<std::string> wrongLabel;  // Empty where the entry has none.
};

// Lists the inodes that differ from the wishes, the root included. Writes nothing.
void check(walk::Tree& tree, const Wishes& wishes, bool rootOnly, Findings& findings,
           walk::Tally<Difference>& differences);

}  // namespace ops
