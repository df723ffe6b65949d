#pragma once

#include <atomic>
#include <optional>
#include <ratio>
#include <string>

#include "sys/inode.h"
#include "sys/quota/project.h"

namespace ops {

inline constexpr uint32_t kSetIdBits = S_ISUID | S_ISGID;

struct DesiredProject {
  uint32_t id = 0;
  uint32_t replaces = 0;

  [[nodiscard]] bool isForeign(const sys::Project& have) const {
    return have.id != 0 && have.id != id && have.id != replaces;
  }
  [[nodiscard]] sys::Project of(const sys::Stat& stat) const { return {id, id != 0 && stat.isDirectory()}; }
};

// An entry's owner, group and permission bits.
struct Ownership {
  uint32_t uid;
  uint32_t gid;
  uint32_t mode;

  static Ownership of(const sys::Stat& stat) { return {stat.uid, stat.gid, stat.permissions()}; }
  bool operator==(const Ownership&) const = default;
};

// The entries below the root that keep their mode. A private entry is one that gives others no access.
struct KeptModes {
  // Private entries, unless root owns them: no pod could use those.
  bool whenPrivate = false;
  // Private entries of this user keep all but the owner's bits, which must give what kubelet's would.
  std::optional<uint32_t> whenPrivateTo;
  // A walk that ended at this time left some entries behind, and only those are mended. An entry with the
  // wrong group may also be a pod's own work, so a private one is widened only if it is root's, and older.
  std::optional<uint64_t> leftoversFromNs;
  // Entries that changed after the pod started, as it may have made them private. 0 until it has started.
  const std::atomic<uint64_t>* changedAfterNs = nullptr;

  [[nodiscard]] bool isSweep() const { return changedAfterNs != nullptr; }
  [[nodiscard]] bool needTimes() const { return leftoversFromNs || isSweep(); }

  // Times that were not read count as old, so pin an entry before its mode is changed.
  [[nodiscard]] bool cover(const sys::Stat& stat, bool hasWantedIds) const {
    if (isPrivate(stat) && whenPrivate && stat.uid != 0) return true;
    if (leftoversFromNs) {
      const bool isNew = isAfter(stat.bornNs != 0 ? stat.bornNs : stat.modifiedNs, *leftoversFromNs);
      if (hasWantedIds || (isPrivate(stat) && (stat.uid != 0 || isNew))) return true;
    }
    const uint64_t podStart = isSweep() ? changedAfterNs->load() : 0;
    return podStart != 0 && isAfter(stat.changedNs, podStart);
  }

  // Those of `bits` that an entry gets if it is not covered.
  [[nodiscard]] uint32_t allow(const sys::Stat& stat, uint32_t bits) const {
    return isPrivate(stat) && whenPrivateTo == stat.uid ? bits & S_IRWXU : bits;
  }

 private:
  static bool isPrivate(const sys::Stat& stat) { return (stat.mode & S_IRWXO) == 0; }

  // Some filesystems keep whole seconds only.
  static bool isAfter(uint64_t stampNs, uint64_t momentNs) {
    return stampNs + (stampNs % std::nano::den == 0 ? std::nano::den : 0) > momentNs;
  }
};

struct DesiredState {
  std::optional<uint32_t> owner;
  std::optional<uint32_t> group;
  uint32_t fileBits = 0;  // Added to the mode of anything but a directory or symlink.
  uint32_t directoryBits = 0;
  KeptModes keptModes;
  std::string label;  // Canonical; empty when not asked for.
  std::optional<DesiredProject> project;
  // Whether every name of an inode must be found in the tree before it is changed.
  bool guardLinks = true;
  // Whether a file below the root may be a mount point, which only a stat would show.
  bool hasMountsBelow = true;
  // Go on with the modes where chown is refused, as kubelet does.
  bool bestEffort = false;

  [[nodiscard]] bool asksOwnership() const { return owner || group || directoryBits != 0; }

  [[nodiscard]] Ownership ownershipOf(const sys::Stat& stat) const {
    Ownership want{owner.value_or(stat.uid), group.value_or(stat.gid), stat.permissions()};
    if (stat.isSymlink()) return want;
    if (!keptModes.cover(stat, want == Ownership::of(stat)))
      want.mode |= keptModes.allow(stat, stat.isDirectory() ? directoryBits : fileBits);
    if (!stat.isDirectory() && want.uid != stat.uid) want.mode &= ~kSetIdBits;
    return want;
  }

  // The root always gets its bits: they are what kubelet's root test looks at.
  [[nodiscard]] DesiredState ofRoot() const {
    DesiredState root = *this;
    root.keptModes = {};
    return root;
  }
};

}  // namespace ops
