// Compares one inode with the desired state. It only reads.
#pragma once

#include "ops/write/outcomes.h"
#include "sys/fd.h"

namespace ops {

struct Needs {
  bool ownership = false;
  bool label = false;
  bool project = false;
  // What the project ID is read and written through, where the target is not open already.
  sys::Fd opened;

  [[nodiscard]] bool any() const { return ownership || label || project; }
};

// Under Modes::kNeeded an entry with an ACL stays as it is. Its mode does not show who can use it, and a new
// group would get the ACL's entry for the old one, which may give less than the pod had.
bool isLeftToAcl(const DesiredState& desired, sys::Target target);
// Returns EOPNOTSUPP if the storage has accepted a chown to this group and ignored it.
int verifyGroup(sys::Target target, uint32_t group);

class Inspector {
 public:
  Inspector(walk::Tree& tree, const DesiredState& desired, Problems& problems)
      : tree_(tree), desired_(desired), problems_(problems) {}

  // A project ID needs a target that is pinned or open, if it is a regular file.
  Needs needsOf(const walk::Entry& entry, sys::Target target, const sys::Stat& stat);
  bool needsLabel(const walk::Entry& entry, sys::Target target);
  // The label that this thread last read; empty if there was none.
  static const std::string& lastLabel();

  // Pins the entry, and replaces `stat` with that of the pinned inode. False, and recorded, if the
  // name now leads elsewhere.
  bool pin(const walk::Entry& entry, sys::Fd& pinned, sys::Stat& stat);

 private:
  bool needsProject(const walk::Entry& entry, sys::Target target, const sys::Stat& stat, sys::Fd& opened);

  walk::Tree& tree_;
  const DesiredState& desired_;
  Problems& problems_;
};

}  // namespace ops
