#pragma once

#include <optional>
#include <string>

#include "sys/inode.h"
#include "sys/project.h"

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

struct DesiredState {
  std::optional<uint32_t> owner;
  std::optional<uint32_t> group;
  uint32_t fileBits = 0;  // Added to the mode of anything but a directory or symlink.
  uint32_t directoryBits = 0;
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
    if (stat.isDirectory()) {
      want.mode |= directoryBits;
    } else if (!stat.isSymlink()) {
      want.mode |= fileBits;
      if (want.uid != stat.uid) want.mode &= ~kSetIdBits;
    }
    return want;
  }
};

}  // namespace ops
