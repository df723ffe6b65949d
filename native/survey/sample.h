// Reads as much of a tree as fits in a given time, on one thread, and estimates the rest. Writes nothing.
#pragma once

#include <chrono>
#include <cstdint>

#include "survey/census.h"
#include "survey/risks.h"

namespace survey {

struct Sample {
  // Whether every entry was read. If not, the totals are extrapolated.
  bool complete = false;
  double entries = 0;  // The root included.
  double directories = 0;
  // Each of these costs a cold disk a read. XFS keeps a small directory in its inode.
  double directoriesWithBlocks = 0;

  uint64_t listed = 0;
  double listSeconds = 0;
  uint64_t statted = 0;
  double statSeconds = 0;
  uint64_t unreadable = 0;
  // Medians, for an entry that was just read: from the kernel's cache, and from the server if there is one.
  double cachedStatSeconds = 0;
  double freshStatSeconds = 0;

  Risks risks;
  // Without the root, and without lost+found, which no pod needs.
  std::vector<EntryClass> classes;
};

Sample sampleTree(int root, std::chrono::duration<double> budget);

}  // namespace survey
