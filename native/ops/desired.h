#pragma once

#include <algorithm>
#include <atomic>
#include <optional>
#include <ratio>
#include <string>
#include <vector>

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

// A private entry is one that gives others no access.
inline bool isPrivate(const sys::Stat& stat) {
  return (stat.mode & S_IRWXO) == 0;
}

// The pods that run on the tree, or have run since its walk was due. kubelet would have walked before they
// started, so what they have done to their own entries must stay.
struct Pods {
  static constexpr uint64_t kNotYet = UINT64_MAX;

  // An empty list stands for every owner.
  std::vector<uint32_t> users;
  // Of those, the users of the pods that start ahead of this walk.
  std::vector<uint32_t> usersAhead;
  std::atomic<uint64_t> sinceNs = kNotYet;
  std::atomic<bool> areRunning = false;

  [[nodiscard]] bool own(const sys::Stat& stat) const { return isAmong(users, stat.uid); }
  // A stat by name has no times and so looks unchanged. Pin an entry that the pods own before writing it.
  [[nodiscard]] bool haveChanged(const sys::Stat& stat) const {
    // Some filesystems keep whole seconds only.
    const uint64_t slack = stat.changedNs % std::nano::den == 0 ? std::nano::den : 0;
    return own(stat) && stat.changedNs + slack > sinceNs;
  }
  // A pod may have looked at such an entry, found it private, and come to rely on that.
  [[nodiscard]] bool keepPrivate(const sys::Stat& stat) const {
    return isAmong(usersAhead, stat.uid) && isPrivate(stat) && stat.uid != 0;
  }

 private:
  static bool isAmong(const std::vector<uint32_t>& list, uint32_t uid) {
    return list.empty() || std::ranges::find(list, uid) != list.end();
  }
};

struct DesiredState {
  std::optional<uint32_t> owner;
  std::optional<uint32_t> replacesOwner;  // If set, only this user's entries get `owner`.
  std::optional<uint32_t> group;
  std::optional<uint32_t> replacesGroup;  // Likewise.
  uint32_t fileBits = 0;                  // Added to the mode of anything but a directory or symlink.
  uint32_t directoryBits = 0;
  // Private entries keep their mode, unless they end up owned by root: no pod could use those.
  bool keepsPrivate = false;
  // Private entries that end up owned by this user get only the owner's bits.
  std::optional<uint32_t> privateOwner;
  // Entries that have the right owner and group keep their mode.
  bool onlyWrongIds = false;
  const Pods* pods = nullptr;
  // Set for a repeated pass, which leaves alone what was created after this time.
  std::optional<uint64_t> bornBeforeNs;
  std::string label;  // Canonical; empty when not asked for.
  std::optional<DesiredProject> project;
  // Whether every name of an inode must be found in the tree before it is changed.
  bool guardLinks = true;
  // Whether a file below the root may be a mount point, which only a stat would show.
  bool hasMountsBelow = true;
  // Go on with the modes where chown is refused, as kubelet does.
  bool bestEffort = false;

  [[nodiscard]] bool asksOwnership() const { return owner || group || directoryBits != 0; }
  // Whether a pod may change this entry at any moment, so that its times decide what it gets.
  [[nodiscard]] bool isPods(const sys::Stat& stat) const { return pods != nullptr && pods->own(stat); }

  // The one rule for an entry.
  [[nodiscard]] Ownership ownershipOf(const sys::Stat& stat) const {
    if (pods != nullptr && pods->haveChanged(stat)) return Ownership::of(stat);
    Ownership want = idsOf(stat);
    if (stat.isSymlink() || (onlyWrongIds && want == Ownership::of(stat))) return want;
    want.mode |= bitsFor(stat) & allowedBits(stat, want.uid);
    if (!stat.isDirectory() && want.uid != stat.uid) want.mode &= ~kSetIdBits;
    return want;
  }

  // Whether the entry ends with less than kubelet's walk would give it.
  [[nodiscard]] bool spares(const sys::Stat& stat) const {
    if (pods == nullptr && !keepsPrivate) return false;
    const Ownership want = ownershipOf(stat);
    return want.gid != idsOf(stat).gid || (!stat.isSymlink() && (bitsFor(stat) & ~want.mode) != 0);
  }

  // Whether a pod should wait for this entry to get its owner and group. A pod can use its own private
  // entries whatever their group is.
  [[nodiscard]] bool isMismatched(const sys::Stat& stat) const {
    const Ownership want = ownershipOf(stat);
    return want.uid != stat.uid || (want.gid != stat.gid && (pods == nullptr || !pods->keepPrivate(stat)));
  }

  // The root gets its bits even if it is private, since kubelet's root test looks at them.
  [[nodiscard]] DesiredState ofRoot() const {
    DesiredState root = *this;
    root.keepsPrivate = root.onlyWrongIds = false;
    root.privateOwner.reset();
    return root;
  }

 private:
  [[nodiscard]] Ownership idsOf(const sys::Stat& stat) const {
    const bool getsOwner = owner && replacesOwner.value_or(stat.uid) == stat.uid;
    const bool getsGroup = group && replacesGroup.value_or(stat.gid) == stat.gid;
    return {getsOwner ? *owner : stat.uid, getsGroup ? *group : stat.gid, stat.permissions()};
  }
  [[nodiscard]] uint32_t bitsFor(const sys::Stat& stat) const {
    return stat.isDirectory() ? directoryBits : fileBits;
  }
  [[nodiscard]] uint32_t allowedBits(const sys::Stat& stat, uint32_t newOwner) const {
    if (!isPrivate(stat)) return ALLPERMS;
    if (keepsPrivate && newOwner != 0) return 0;
    if (pods != nullptr && pods->areRunning && pods->keepPrivate(stat)) return 0;
    return privateOwner == newOwner ? S_IRWXU : ALLPERMS;
  }
};

}  // namespace ops
