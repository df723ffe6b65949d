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
  // For a walk that an earlier job left owing, the time since then. Pods of any user may have run unseen.
  uint64_t unseenFromNs = 0;
  uint64_t unseenUntilNs = 0;

  [[nodiscard]] bool mayOwn(const sys::Stat& stat) const {
    return unseenUntilNs != 0 || isAmong(users, stat.uid);
  }
  // A stat by name has no times and so looks unchanged. Pin an entry that the pods own before writing it.
  [[nodiscard]] bool haveChanged(const sys::Stat& stat) const {
    if (stat.bornNs > unseenFromNs && stat.bornNs <= unseenUntilNs) return true;
    return isAmong(users, stat.uid) && isSinceStart(stat.changedNs) && !mayBeOnlyRelabelled(stat);
  }
  // The birth time is read only through a pinned descriptor, and matters only after a recent change.
  [[nodiscard]] bool goesByBirth(const sys::Stat& stat) const {
    return isSinceStart(stat.changedNs) || (unseenUntilNs != 0 && stat.changedNs > unseenFromNs);
  }
  // The runtime's relabel moves every ctime. Where every owner counts, a sweep would then do nothing at all.
  // So it spares such an entry only if that has no label.
  [[nodiscard]] bool mayBeOnlyRelabelled(const sys::Stat& stat) const {
    return users.empty() && !isPrivate(stat) && stat.bornNs != 0 && !isSinceStart(stat.bornNs) &&
           isSinceStart(stat.changedNs);
  }
  // A pod may have looked at such an entry, found it private, and come to rely on that.
  [[nodiscard]] bool keepPrivate(const sys::Stat& stat) const {
    return isAmong(usersAhead, stat.uid) && isPrivate(stat) && stat.uid != 0;
  }

 private:
  [[nodiscard]] bool isSinceStart(uint64_t timeNs) const {
    // Some filesystems keep whole seconds only.
    return timeNs + (timeNs % std::nano::den == 0 ? std::nano::den : 0) > sinceNs;
  }
  static bool isAmong(const std::vector<uint32_t>& list, uint32_t uid) {
    return list.empty() || std::ranges::find(list, uid) != list.end();
  }
};

// The user of one container.
struct User {
  // Absent where it is not known. The user may then be root, and counts as every other owner.
  std::optional<uint32_t> uid;
  std::vector<uint32_t> groups;  // Sorted.

  [[nodiscard]] bool countsAs(uint32_t owner) const { return uid ? *uid == owner : owner != 0; }
  // What the kernel lets this user do with an entry that has no ACL, as R_OK, W_OK and X_OK.
  [[nodiscard]] uint32_t accessTo(const Ownership& entry) const {
    if (uid == 0U) return S_IRWXO;
    const unsigned shift = uid == entry.uid ? 6 : std::ranges::binary_search(groups, entry.gid) ? 3 : 0;
    return (entry.mode >> shift) & S_IRWXO;
  }
};

// The values of the setting `modes`. kTakeOver is for a user who has taken over another's files: it is
// kKeepPrivate, except that the user's private entries get the owner's bits.
enum class Modes : uint8_t { kKeep, kKubelet, kKubeletReadOnly, kKeepPrivate, kTakeOver, kNeeded };

struct DesiredState {
  std::optional<uint32_t> owner;
  std::optional<uint32_t> replacesOwner;  // If set, only this user's entries get `owner`.
  std::optional<uint32_t> group;
  std::optional<uint32_t> replacesGroup;  // Likewise.
  Modes modes = Modes::kKeep;
  // Those for whom the tree is prepared, and those of the other pods that have it.
  std::vector<User> users;
  std::vector<User> otherUsers;
  // An entry that has one of these groups, and needs no other owner, stays as it is.
  std::vector<uint32_t> keptGroups;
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

  [[nodiscard]] bool asksOwnership() const { return owner || group || modes != Modes::kKeep; }
  // Whether a pod may change this entry at any moment, so that its times decide what it gets.
  [[nodiscard]] bool isPods(const sys::Stat& stat) const { return pods != nullptr && pods->mayOwn(stat); }

  // The one rule for an entry. docs/modes.md has it as a table.
  [[nodiscard]] Ownership ownershipOf(const sys::Stat& stat) const {
    const Ownership have = Ownership::of(stat);
    Ownership want = idsOf(stat);
    if (pods != nullptr && pods->haveChanged(stat)) return have;
    if (want.uid == have.uid && std::ranges::find(keptGroups, have.gid) != keptGroups.end()) return have;
    if (modes == Modes::kNeeded && !isNeeded(stat)) {
      want.gid = have.gid;
    } else {
      want.mode |= bitsFor(stat) & allowedBits(stat, want.uid);
    }
    if (!stat.isDirectory() && want.uid != have.uid) want.mode &= ~kSetIdBits;
    const auto losesAccess = [&](const User& user) {
      return (user.accessTo(have) & ~user.accessTo(want)) != 0;
    };
    return isShielded(stat) || std::ranges::any_of(otherUsers, losesAccess) ? have : want;
  }

  // Under kNeeded, whether a program may rely on this entry being private. All that lies below it stays too.
  [[nodiscard]] bool isShielded(const sys::Stat& stat) const {
    if (modes != Modes::kNeeded || !isPrivate(stat) || isOwn(idsOf(stat).uid)) return false;
    const auto mayBeOwner = [&](const User& user) { return user.uid.value_or(stat.uid) == stat.uid; };
    if (stat.uid == 0 && std::ranges::any_of(users, mayBeOwner)) return true;
    // A container that starts as root often goes on as another user, as PostgreSQL's image and sshd do.
    const auto mayRely = [&](const User& user) {
      return mayBeOwner(user) || (user.uid == 0U && stat.isDirectory());
    };
    return isNeeded(stat) &&
           (std::ranges::any_of(users, mayRely) || std::ranges::any_of(otherUsers, mayRely));
  }

  // Whether a rule for private entries or for running pods leaves the entry with less than kubelet would.
  [[nodiscard]] bool spares(const sys::Stat& stat) const {
    if (pods == nullptr && modes != Modes::kKeepPrivate) return false;
    const Ownership want = ownershipOf(stat);
    return want.gid != idsOf(stat).gid || (bitsFor(stat) & ~want.mode) != 0;
  }

  // Whether a pod should wait for this entry to get its owner and group. A pod can use its own private
  // entries whatever their group is.
  [[nodiscard]] bool isMismatched(const sys::Stat& stat) const {
    const Ownership want = ownershipOf(stat);
    return want.uid != stat.uid || (want.gid != stat.gid && (pods == nullptr || !pods->keepPrivate(stat)));
  }

  // The same owner, group and bits for every entry, whoever owns it.
  [[nodiscard]] DesiredState sparingNothing() const {
    DesiredState all;
    all.owner = owner;
    all.group = group;
    all.modes = modes == Modes::kKeep || modes == Modes::kKubeletReadOnly ? modes : Modes::kKubelet;
    return all;
  }

  // The root gets its bits even if it is private, since kubelet's root test looks at them. Under kNeeded it
  // is an entry like any other, except that one which is open to all gets the group for new files to inherit.
  [[nodiscard]] DesiredState ofRoot(const sys::Stat& stat) const {
    DesiredState root = *this;
    if (modes != Modes::kNeeded) {
      root.modes = sparingNothing().modes;
      root.keptGroups.clear();
    } else if ((stat.mode & S_IRWXO) == S_IRWXO) {
      root.users.clear();
    }
    return root;
  }

 private:
  [[nodiscard]] Ownership idsOf(const sys::Stat& stat) const {
    const bool getsOwner = owner && replacesOwner.value_or(stat.uid) == stat.uid;
    const bool getsGroup = group && replacesGroup.value_or(stat.gid) == stat.gid;
    return {getsOwner ? *owner : stat.uid, getsGroup ? *group : stat.gid, stat.permissions()};
  }

  [[nodiscard]] bool countsAsUser(uint32_t uid) const {
    return std::ranges::any_of(users, [&](const User& user) { return user.countsAs(uid); });
  }
  [[nodiscard]] bool isOwn(uint32_t uid) const { return uid != 0 && countsAsUser(uid); }

  // Whether the pod cannot use the entry with the group and mode that it has. With no user, it cannot.
  [[nodiscard]] bool isNeeded(const sys::Stat& stat) const {
    if (isOwn(idsOf(stat).uid)) return false;
    // This is how root shares a key, and PostgreSQL refuses one that its group may write.
    const bool isSharedSecret = stat.uid == 0 && stat.isRegular() && isPrivate(stat);
    const uint32_t use = stat.isDirectory() ? S_IRWXO : isSharedSecret ? S_IROTH : S_IROTH | S_IWOTH;
    const auto isDenied = [&](const User& user) { return (use & ~user.accessTo(Ownership::of(stat))) != 0; };
    return users.empty() || std::ranges::any_of(users, isDenied);
  }

  [[nodiscard]] uint32_t bitsFor(const sys::Stat& stat) const {
    if (modes == Modes::kKeep || stat.isSymlink()) return 0;
    if (modes == Modes::kKubeletReadOnly) return stat.isDirectory() ? 02550 : 0440;
    // Whoever ran a file as one of the others must still be able to as a member of its new group.
    const uint32_t execute = modes == Modes::kNeeded && (stat.mode & S_IXOTH) != 0 ? S_IXGRP : 0;
    return stat.isDirectory() ? 02770 : 0660 | execute;
  }

  [[nodiscard]] uint32_t allowedBits(const sys::Stat& stat, uint32_t newOwner) const {
    if (!isPrivate(stat)) return ALLPERMS;
    if (pods != nullptr && pods->areRunning && pods->keepPrivate(stat) && newOwner == stat.uid) return 0;
    if (modes == Modes::kKeepPrivate && countsAsUser(newOwner)) return 0;
    return modes == Modes::kTakeOver && countsAsUser(newOwner) ? S_IRWXU : ALLPERMS;
  }
};

}  // namespace ops
