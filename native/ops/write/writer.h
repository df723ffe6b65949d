// Writes what one inode needs.
#pragma once

#include "ops/inspect.h"
#include "ops/write/write_gate.h"

namespace ops {

class Writer {
 public:
  Writer(walk::Tree& tree, const DesiredState& desired, Problems& problems, WriteGate& gate);

  // Whether these changes would be unsafe by name, where another inode may be swapped in.
  [[nodiscard]] bool needsPin(const sys::Stat& stat) const;
  // The label may go by a cheaper way to the same inode than the rest. Returns whether it counted a change.
  bool write(const walk::Entry& entry, sys::Target target, sys::Target labelTarget, const sys::Stat& stat,
             const Needs& needs);
  // Counts an entry that is left with less than kubelet would give it. `write` does this by itself.
  void noteIfSpared(const sys::Stat& stat);
  // Writes the label by name. Returns whether that worked, and records no failure.
  bool tryLabel(const walk::Entry& entry);

 private:
  bool writeOwnershipBesidePod(const walk::Entry& entry, sys::Target target);
  bool writeOwnership(const walk::Entry& entry, sys::Target target, const sys::Stat& stat);

  walk::Tree& tree_;
  const DesiredState& desired_;
  Problems& problems_;
  WriteGate& gate_;
  Outcomes outcomes_;
  std::string labelWithNul_;
};

}  // namespace ops
