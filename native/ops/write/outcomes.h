// Records how each write went, and notices when one kind of write fails everywhere.
#pragma once

#include <array>
#include <atomic>

#include "ops/desired.h"
#include "walk/tree.h"

namespace ops {

enum class Write : uint8_t { kChown, kChmod, kLabel, kProject };

// What preparing found, beside the walk's own counters.
struct Problems {
  walk::CountedList<std::string> droppedSetId;
  // Entries with a wrong group, owner or label, which a pod may be unable to use.
  std::atomic<uint64_t> mismatched = 0;
  // Entries that a rule for private entries or for pods left with less than kubelet would give them.
  std::atomic<uint64_t> leftAlone = 0;
  // Mismatched entries that a repeated pass found, although they are older than the first pass.
  std::atomic<uint64_t> missedBefore = 0;
  std::atomic<uint64_t> untaggable = 0;
  std::atomic<uint64_t> foreign = 0;
  std::atomic<bool> labelsUnsupported = false;
};

class Outcomes {
 public:
  Outcomes(walk::Tree& tree, const DesiredState& desired, Problems& problems)
      : tree_(tree), desired_(desired), problems_(problems) {}

  // Takes the errno of a write, and returns whether it succeeded.
  bool record(Write write, int error, const walk::Entry& entry, const sys::Stat& stat);
  // Whether this kind of write has been given up, while the walk goes on for the others.
  [[nodiscard]] bool isGivenUp(Write write) const { return history_.at(static_cast<size_t>(write)).givenUp; }
  [[nodiscard]] bool hasSucceeded(Write write) const {
    return history_.at(static_cast<size_t>(write)).everSucceeded;
  }

 private:
  struct History {
    std::atomic<bool> everSucceeded = false;
    std::atomic<bool> givenUp = false;
    std::atomic<unsigned> failures = 0;
    std::atomic<unsigned> rejections = 0;
  };

  [[nodiscard]] bool isStillThere(const walk::Entry& entry, const sys::Stat& stat) const;
  bool failsEverywhere(Write write, int error, const walk::Entry& entry, const sys::Stat& stat);
  [[nodiscard]] bool hasOtherWork() const;

  walk::Tree& tree_;
  const DesiredState& desired_;
  Problems& problems_;
  std::array<History, 4> history_;
};

}  // namespace ops
