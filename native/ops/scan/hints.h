// Judges an inode by what a scan has read of it. That has no times, may be a moment old, and is not mapped as
// the mount would show it. So a hint can only tell that an inode needs nothing, or that it might.
#pragma once

#include "ops/desired.h"

namespace ops {

class Hints {
 public:
  // Takes the root as the mount shows it, and as the scan has read it.
  Hints(const DesiredState& desired, const sys::Stat& root, const sys::Stat& rootOnDisk, bool isIdMapped)
      : desired_(desired),
        sparingNothing_(desired.sparingNothing()),
        root_(root),
        rootOnDisk_(rootOnDisk),
        isMapped_(isIdMapped || root.uid != rootOnDisk.uid || root.gid != rootOnDisk.gid) {}

  [[nodiscard]] bool mightNeedWork(const sys::Stat& onDisk) const {
    const sys::Stat stat = shown(onDisk);
    const bool isKnown = stat.uid != kUnknownId && stat.gid != kUnknownId;
    return (isKnown ? desired_ : sparingNothing_).ownershipOf(stat) != Ownership::of(stat);
  }

  // Only for an inode that needs no work.
  [[nodiscard]] bool isSpared(const sys::Stat& onDisk) const { return desired_.spares(shown(onDisk)); }

 private:
  static constexpr uint32_t kUnknownId = sys::kKeepId;

  // Whatever the mapping is, it shows the root's IDs on every inode as it does on the root.
  [[nodiscard]] sys::Stat shown(sys::Stat stat) const {
    if (!isMapped_) return stat;
    stat.uid = stat.uid == rootOnDisk_.uid ? root_.uid : kUnknownId;
    stat.gid = stat.gid == rootOnDisk_.gid ? root_.gid : kUnknownId;
    return stat;
  }

  const DesiredState& desired_;
  // The rules that spare an entry depend on its owner and group.
  DesiredState sparingNothing_;
  sys::Stat root_;
  sys::Stat rootOnDisk_;
  bool isMapped_;
};

}  // namespace ops
